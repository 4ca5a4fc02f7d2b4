// What the page says about a message, in plain words: its ending, its error, its detections and its speed.

import SENTENCES from "./sentences.js";
import { labelOfParam } from "./settings.js";

/** Over a shorter time, the tokens came in one burst, and a rate would mean nothing. */
const SHORTEST_TIMED_MS = 50;
const ACTIONS = { redact: "redacted", block: "blocked" };
const PLACES = { reasoning: "the reasoning", arguments: "a call's arguments", name: "a name" };

function spelled(value) {
  if (Array.isArray(value)) return value.map(spelled).join(", ");
  return value?.keyword ? `${value.keyword} at ${value.path || "the top"}` : JSON.stringify(value);
}

export function asSentence(text) {
  const capitalized = text.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase());
  return /[.?!]$/.test(text) ? capitalized : `${capitalized}.`;
}

/** The server names request fields and types. The page's user knows only the settings' labels. */
function errorSentence({ message, param, code, status }) {
  if (code === "context_length_exceeded") return `${asSentence(message)} Shorten the message, or start a new chat.`;
  const label = labelOfParam(param);
  if (!label || status >= 500) return asSentence(message);
  const problem = message
    .replace(new RegExp(`^${param}\\S*: `), "")
    .replace(/`(\w+)(?: \| null)?`/g, (_, type) => ({ int: "a whole number", float: "a number", str: "text" })[type] ?? type)
    .replace("<=", "of at most")
    .replace(">=", "of at least");
  return `The ${label} setting was refused. ${asSentence(problem)}`;
}

function blockedSentences({ question, earlier, settings }, messages) {
  const excerpt = ({ content }) => (content.length > 60 ? `${content.slice(0, 60).toWellFormed()}…` : content);
  const causes = [
    question && "A detector blocked your message.",
    ...earlier.map((place) => `A detector blocked an earlier message, which is sent again each time: “${excerpt(messages[place])}”.`),
    settings && "A detector blocked the system message or another setting.",
  ].filter(Boolean);
  return causes.length ? [...causes, "The model saw nothing."] : [];
}

export function endingSentences(reply, messages) {
  if (reply.error) return errorSentence(reply.error);
  const { cause, matched, empty_because, ...details } = reply.ending;
  const said = Object.entries({ [cause]: matched, [empty_because]: null, ...details })
    .filter(([key]) => Object.hasOwn(SENTENCES, key))
    .map(([key, value]) => SENTENCES[key].replace("{}", () => spelled(value)));
  if (reply.finishReason === "tool_calls") said[0] = "The model asks for the results of its tool calls.";
  const blocked = blockedSentences(reply.blockedBy, messages);
  return (blocked.length ? blocked : said).join(" ");
}

/** One line for each kind of detection, such as "pii: email redacted". */
export function detectionLabels({ found = [], screened, inSettings = [] }) {
  const label = ({ detector_id, detection, action }, place) => (
    `${detector_id}: ${detection} ${ACTIONS[action] ?? "found"}${place ? ` in ${place}` : ""}`
  );
  return new Set([
    ...[...found, ...screened].map((each) => label(each, PLACES[each.field])),
    ...inSettings.map((each) => label(each, each.field ? "the settings" : "the system message")),
  ]);
}

export function factsOf({ finishReason, usage, reasoning, firstTokenMs, lastTokenMs }) {
  const facts = finishReason ? [`finish_reason ${finishReason}`] : [];
  if (!usage) return facts;
  const thought = usage.completion_tokens_details?.reasoning_tokens ?? 0;
  facts.push(`${usage.prompt_tokens} tokens in, ${usage.completion_tokens} out${thought ? ` (${thought} reasoning)` : ""}`);
  if (firstTokenMs === undefined) return facts;
  facts.push(`first token in ${Math.round(firstTokenMs)} ms`);
  // The rate is of the tokens after the first. Reasoning that was not shown came before it.
  const timed = usage.completion_tokens - 1 - (reasoning ? 0 : thought);
  const elapsed = lastTokenMs - firstTokenMs;
  if (timed > 0 && elapsed >= SHORTEST_TIMED_MS) facts.push(`${Number(((1000 * timed) / elapsed).toPrecision(3))} tokens/s`);
  return facts;
}
