// Markdown as DOM nodes. markdown-it only parses: its HTML renderer is never used, so no string becomes markup.
// HTML in a reply stays text, an image is a link that loads nothing, and a link must be http, https or mailto.

import { element } from "./dom.js";

const parser = window.markdownit({ html: false, linkify: true });
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

const link = (href) => element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" });

/** The parser chooses each tag. Of the attributes, only these few are taken over. */
function opened(token) {
  if (token.type === "link_open") return link(token.attrGet("href"));
  const node = element(token.tag);
  if (token.attrGet("start") !== null) node.start = token.attrGet("start");
  node.style.textAlign = token.attrGet("style")?.replace("text-align:", "") ?? "";
  return node;
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return nodesOf(token.children);
    case "fence":
    case "code_block":
      return element("pre", {}, element("code", {}, token.content));
    case "code_inline":
      return element("code", {}, token.content);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return element(token.tag);
    case "image":
      return Object.assign(link(token.attrGet("src")), { textContent: `Image: ${token.content}` });
    default:
      return token.content;
  }
}

function nodesOf(tokens) {
  const open = [new DocumentFragment()];
  for (const token of tokens.filter(({ hidden }) => !hidden)) {
    if (token.nesting > 0) open.push(open.at(-1).appendChild(opened(token)));
    else if (token.nesting < 0) open.pop();
    else open.at(-1).append(leaf(token));
  }
  return open[0];
}

export const rendered = (text) => nodesOf(parser.parse(text, {}));

/** More text can change the last block, or join it to the one before. Earlier ones are final. */
const OPEN_BLOCKS = 2;

/** Keeps a node up to date with a growing text, and parses only the blocks that are still open. */
export class GrowingMarkdown {
  #read = 0;
  #openText = "";
  #openNodes = [];

  constructor(node) {
    this.node = node;
  }

  update(text) {
    if (text.length === this.#read) return;
    this.#openText += text.slice(this.#read);
    this.#read = text.length;
    const tokens = parser.parse(this.#openText, {});
    const open = tokens.filter(({ level, nesting }) => level === 0 && nesting >= 0).slice(-OPEN_BLOCKS);
    const nodes = nodesOf(tokens);
    for (const node of this.#openNodes) node.remove();
    this.#openNodes = [...nodes.childNodes].slice(-OPEN_BLOCKS);
    this.node.append(nodes);
    const [firstOpenLine] = open[0]?.map ?? [0];
    if (firstOpenLine) this.#openText = this.#openText.split(/\r\n?|\n/).slice(firstOpenLine).join("\n");
  }
}
