// Highlighting what detectors found.

import { element } from "./dom.js";

const PLACEHOLDER = "[REDACTED]";

/** Where detections lie in a text, as a map from start to words. Their own offsets count code points. */
function placesOf(source, detections) {
  const starts = [0];
  for (const character of source) starts.push(starts.at(-1) + character.length);
  const spans = detections.filter(({ start, end }) => start < end && end < starts.length);
  return new Map(spans.map(({ start, end }) => [starts[start], source.slice(starts[start], starts[end])]));
}

/**
 * Marks the detections in a node that shows `source`, as it is or as Markdown. The nth match of the flagged
 * words in the node is taken for their nth match in the source.
 */
export function mark(node, source, { found, screened }) {
  if (!found.length && !screened.length) return;
  // Output offsets are from before redaction, so they hold only for a result that quotes its text.
  const places = placesOf(source, [...screened, ...found.filter(({ text }) => text)]);
  const words = new Set(places.values());
  if (found.some(({ action }) => action === "redact")) words.add(PLACEHOLDER);
  if (!words.size) return;
  const escaped = [...words].sort((a, b) => b.length - a.length).map((word) => word.replace(/\W/g, "\\$&"));
  const pattern = new RegExp(`(${escaped.join("|")})`, "g");
  const isFlagged = [...source.matchAll(pattern)].map((match) => places.has(match.index) || match[0] === PLACEHOLDER);

  const walker = document.createTreeWalker(node, NodeFilter.SHOW_TEXT);
  const texts = [];
  while (walker.nextNode()) texts.push(walker.currentNode);
  let matches = 0;
  for (const text of texts) {
    const parts = text.data.split(pattern); // The odd ones are the matches.
    text.replaceWith(...parts.map((part, index) => (index % 2 && isFlagged[matches++] ? element("mark", {}, part) : part)));
  }
}
