// One message on the page. A view is drawn from its record alone, so a reload shows the same.

import { curlFor } from "./api.js";
import { button, element } from "./dom.js";
import { GrowingMarkdown, rendered } from "./markdown.js";
import { mark } from "./marks.js";
import { detectionLabels, endingSentences, factsOf } from "./notes.js";

const part = (className, ...children) => element("div", { className }, ...children);
const span = (className, text) => element("span", { className }, text);

/** A part of a message, with the detections in it marked. */
function marked(node, message, field, source) {
  const own = (detections = []) => detections.filter((found) => found.field === field);
  mark(node, source, { found: own(message.found), screened: own(message.screened) });
  return node;
}

function curlButton(bodyOf) {
  const copy = button("Copy as curl", async () => {
    const command = curlFor(bodyOf());
    try {
      await navigator.clipboard.writeText(command);
      copy.textContent = "Copied";
      setTimeout(() => (copy.textContent = "Copy as curl"), 1500);
    } catch {
      // A browser has no clipboard for a page on plain HTTP beyond loopback.
      copy.replaceWith(element("code", { className: "command" }, command));
    }
  });
  return copy;
}

function badges(message) {
  const labels = [...detectionLabels(message)].map((label) => span("detection", label));
  return message.leftOut && message.role !== "assistant" ? [...labels, span("unsent", "left out of the conversation")] : labels;
}

export function questionView(message) {
  const text = marked(part("text exact", message.content), message, undefined, message.content);
  const heading = message.call ? [part("author", `Result of ${message.call.name}`)] : [];
  return element("article", { className: message.role }, ...heading, text, element("footer", {}, ...badges(message)));
}

/** `retry` sends the reply's question again, without the earlier messages that blocked it. */
export function replyView(reply, conversation, retry) {
  const textView = (isExact) => {
    const node = isExact ? part("text exact", reply.content) : part("text", rendered(reply.content));
    return marked(node, reply, undefined, reply.content);
  };
  const toggle = button("Exact text", () => {
    reply.isExact = toggle.ariaPressed !== "true";
    toggle.ariaPressed = String(reply.isExact);
    article.querySelector(".text").replaceWith(textView(reply.isExact));
  });
  const isExact = reply.isExact ?? reply.settings.hasSchema;
  toggle.ariaPressed = String(isExact);

  const { cause } = reply.ending;
  const actions = [...(reply.content ? [toggle] : []), curlButton(() => conversation.bodyFor(reply))];
  const article = element(
    "article",
    { className: "assistant" },
    part("author", reply.model),
    marked(part("reasoning", reply.reasoning), reply, "reasoning", reply.reasoning),
    textView(isExact),
    ...reply.calls.map(({ name, text }) => part("call", `${name} ${text}`)),
    element("p", { className: "outcome" }, span(`ending ${cause}`, cause), " ", span("sentence", endingSentences(reply, conversation.messages))),
    ...reply.warnings.map((warning) => element("p", { className: "warning" }, `Warning: ${warning}`)),
    element("footer", {}, ...badges(reply), ...factsOf(reply).map((fact) => span("fact", fact)), ...actions),
  );
  const { question, earlier, settings } = reply.blockedBy;
  if (earlier.length && !question && !settings && reply === conversation.messages.at(-1)) {
    const label = `Leave ${earlier.length > 1 ? "those messages" : "that message"} out and send again`;
    article.querySelector(".outcome").after(Object.assign(button(label, retry), { className: "retry" }));
  }
  return article;
}

/** A reply while it streams. Each update adds only what is new. */
export class LiveReply {
  #author = part("author");
  #reasoning = part("reasoning");
  #calls = part("calls");
  #waiting = element("p", { className: "waiting", role: "status" }, "Waiting for the model…");
  #shown = new Map();

  constructor(reply) {
    this.reply = reply;
    this.text = part(reply.settings.hasSchema ? "text exact" : "text");
    this.markdown = reply.settings.hasSchema ? null : new GrowingMarkdown(this.text);
    this.node = element("article", { className: "assistant" }, this.#author, this.#reasoning, this.text, this.#calls, this.#waiting);
    this.update();
  }

  update() {
    const { model, reasoning, content, calls, firstTokenMs } = this.reply;
    if (firstTokenMs !== undefined) this.#waiting.remove();
    this.#author.textContent = model;
    this.#grow(this.#reasoning, reasoning);
    if (this.markdown) this.markdown.update(content);
    else this.#grow(this.text, content);
    for (const [index, { name, text }] of calls.entries()) {
      this.#grow(this.#calls.children[index] ?? this.#calls.appendChild(part("call", `${name} `)), text);
    }
  }

  #grow(node, text) {
    const news = text.slice(this.#shown.get(node) ?? 0);
    if (news) node.append(news);
    this.#shown.set(node, text.length);
  }
}
