// The conversation, as plain records that can be saved. Nothing here touches the page.
//
// Every message has `role`, `content` and `screened`: what input detectors found in it when it was last
// sent. A tool's result also has its `call`, and reply.js adds a reply's own keys. An *exchange* is a user
// message and all that follows it, up to the next one. A message that is `leftOut` stays on the page and
// is never sent again. What is sent is always valid history: each call that has a successor has its result.

import { parseExactly } from "./api.js";

const SKIPPED = "The user skipped this call.";

export const userMessage = (content) => ({ role: "user", content, screened: [] });

export function toolResult({ id, name }, text = "") {
  return { role: "tool", call: { id, name }, content: text.trim() ? text : SKIPPED, screened: [] };
}

/** A call that was cut off must not be run, so it gets no result and is not sent back. */
const finishedCalls = (message) => (message.finishReason === "tool_calls" ? message.calls : []);

function wireForm(message) {
  const { role, content } = message;
  if (role === "user") return { role, content };
  if (role === "tool") return { role, tool_call_id: message.call.id, content };
  const unlessEmpty = (items) => (items.length ? items : undefined);
  const calls = finishedCalls(message).map(({ id, name, text, extra }) => (
    { id, type: "function", function: { name, arguments: text }, extra_content: extra }
  ));
  return {
    role,
    content,
    reasoning_content: unlessEmpty(message.reasoning),
    thinking_blocks: unlessEmpty(message.thinkingBlocks),
    reasoning_details: unlessEmpty(message.reasoningDetails),
    tool_calls: unlessEmpty(calls),
  };
}

export class Conversation {
  constructor(messages = []) {
    this.messages = messages;
  }

  /** The calls that wait for results. */
  get openCalls() {
    const last = this.messages.findLast((message) => !message.leftOut);
    return last ? finishedCalls(last) : [];
  }

  /** The messages that were sent for a reply. */
  sentFor(reply) {
    const place = this.messages.indexOf(reply);
    // `leftOut` is the number of messages that there were when it was left out.
    return this.messages.slice(0, place).filter(({ leftOut }) => !leftOut || leftOut > place);
  }

  bodyFor(reply) {
    const { model, system, fields } = reply.settings;
    const messages = this.sentFor(reply).map(wireForm);
    if (system) messages.unshift({ role: "system", content: system });
    return JSON.stringify({ model, messages, ...parseExactly(fields) });
  }

  leaveOut(messages) {
    for (const message of messages) message.leftOut ??= this.messages.length;
  }

  exchangeOf(message) {
    const place = this.messages.indexOf(message);
    const start = this.messages.findLastIndex(({ role }, index) => role === "user" && index <= place);
    const end = this.messages.findIndex(({ role }, index) => role === "user" && index > place);
    return this.messages.slice(start, end < 0 ? undefined : end);
  }

  /** The messages that a reply was asked for with: those since the reply before it. */
  questionOf(reply) {
    const place = this.messages.indexOf(reply);
    const previous = this.messages.findLastIndex(({ role }, index) => role === "assistant" && index < place);
    return this.messages.slice(previous + 1, place);
  }

  /** Gives each input detection to its message. Those in the settings stay with the reply. */
  screen(reply, groups) {
    const sent = this.sentFor(reply);
    for (const message of sent) message.screened = [];
    reply.inSettings = [];
    for (const { message_index, results } of groups) {
      const message = sent[message_index - (reply.settings.system ? 1 : 0)];
      for (const found of results) {
        const isInMessage = message && [undefined, "reasoning", "arguments", "name"].includes(found.field);
        (isInMessage ? message.screened : reply.inSettings).push(found);
      }
    }
  }

  /** Notes what blocked a reply's input, and leaves out a question that has had no answer. */
  settle(reply) {
    const question = this.questionOf(reply);
    const { cause } = reply.ending;
    const blocks = (found) => cause === "guardrail" && found.action === "block";
    const blockers = this.sentFor(reply).filter(({ screened }) => screened.some(blocks));
    reply.blockedBy = {
      question: blockers.some((message) => question.includes(message)),
      earlier: blockers.filter((message) => !question.includes(message)).map((message) => this.messages.indexOf(message)),
      settings: reply.inSettings.some(blocks),
    };
    const saysNothing = !reply.content && !finishedCalls(reply).length;
    if (cause === "error" || (saysNothing && ["guardrail", "cancelled"].includes(cause))) this.leaveOut([...question, reply]);
  }
}
