// The page's controls: sending, stopping, scrolling, and keeping the log in step with the conversation.

import { Conversation, toolResult, userMessage } from "./conversation.js";
import { Mistake, Saved, element, ui } from "./dom.js";
import { LiveReply, questionView, replyView } from "./message.js";
import { asSentence } from "./notes.js";
import { emptyReply, receive } from "./reply.js";
import * as settings from "./settings.js";

const saved = new Saved("sessionStorage", "conversation");
let conversation = new Conversation();
/** Aborts the request that is under way, if there is one. */
let running = null;
/** The view of the reply that is streaming. */
let live = null;

// Scrolling. The newest text stays in view until the reader scrolls up. Distance from the end cannot
// tell that, since a fast stream moves the end by itself.

let isFollowing = true;
let lastTop = 0;
let frame = 0;

ui.scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = ui.scroller;
  if (scrollHeight - scrollTop - clientHeight < 8) isFollowing = true;
  else if (scrollTop < lastTop) isFollowing = false;
  lastTop = scrollTop;
};

function follow() {
  if (!isFollowing) return;
  ui.scroller.scrollTop = ui.scroller.scrollHeight;
  lastTop = ui.scroller.scrollTop;
}

function drawOnNextFrame() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    live?.update();
    follow();
  });
}

// The log

/** Each message's node, and the state that it was drawn from. */
const drawn = new WeakMap();

function nodeOf(message) {
  if (message === live?.reply) return live.node;
  const canRetry = message.blockedBy?.earlier.length && message === conversation.messages.at(-1);
  const state = JSON.stringify([message.leftOut, message.screened, Boolean(canRetry)]);
  if (drawn.get(message)?.state !== state) {
    const isReply = message.role === "assistant";
    const node = isReply ? replyView(message, conversation, reporting(() => retry(message))) : questionView(message);
    node.classList.toggle("left-out", Boolean(message.leftOut));
    drawn.set(message, { state, node });
  }
  return drawn.get(message).node;
}

function drawResultFields() {
  const calls = running ? [] : conversation.openCalls;
  ui.results.hidden = !calls.length;
  ui.resultFields.replaceChildren(...calls.map((call) => {
    const field = element("textarea", { rows: 2, spellcheck: false, value: call.draft ?? "", onkeydown: submitOnEnter });
    field.oninput = () => (call.draft = field.value);
    return element("label", {}, `Result of ${call.name} `, element("small", {}, call.text), field);
  }));
}

function draw() {
  const hadFocus = document.activeElement.matches("main button, #results *");
  conversation.messages.map(nodeOf).forEach((node, place) => {
    const shown = ui.log.children[place];
    if (!shown) ui.log.append(node);
    else if (shown !== node) shown.replaceWith(node);
  });
  drawResultFields();
  // Send keeps its place, so the second click of a double click cannot land on Stop.
  ui.send.disabled = Boolean(running);
  ui.stop.hidden = !running;
  ui.log.ariaBusy = String(Boolean(running));
  if (hadFocus) ui.message.focus();
  follow();
}

function save() {
  if (saved.write({ messages: conversation.messages, draft: ui.message.value })) return;
  saved.write(null);
  ui.problem.textContent = "The browser has no room for this conversation, so a reload would lose it.";
}

function restore() {
  const { messages = [], draft = "" } = saved.read() ?? {};
  conversation = new Conversation(messages);
  ui.message.value = draft;
  const last = messages.at(-1);
  if (last?.role === "assistant" && !last.blockedBy) { // The page was left while it streamed.
    last.ending ??= { cause: "cancelled" };
    settle(last);
  }
  draw();
}

// Asking

/** A message that has had no answer goes back where it was typed. */
function settle(reply) {
  conversation.settle(reply);
  const typed = conversation.questionOf(reply).find(({ role }) => role === "user");
  if (typed?.leftOut) ui.message.value ||= typed.content;
}

/** `makeQuestion` gives the new messages. It runs only once the settings are known to be sound. */
async function ask(makeQuestion) {
  if (running) return;
  const own = conversation;
  const { signal } = (running = new AbortController());
  try {
    draw();
    await settings.connectIfNeeded();
    if (signal.aborted) return;
    const reply = emptyReply(settings.current());
    own.messages.push(...makeQuestion(), reply);
    const body = own.bodyFor(reply);
    const screenings = [];
    [live, isFollowing] = [new LiveReply(reply), true];
    draw();
    await receive(reply, body, signal, (groups) => {
      if (groups.length) {
        screenings.push(...groups);
        own.screen(reply, screenings);
        draw();
      }
      drawOnNextFrame();
    });
    if (reply.finishReason) own.screen(reply, screenings); // This also clears what is no longer flagged.
    if (own === conversation) settle(reply); // Or else "New chat" was pressed meanwhile.
  } finally {
    running = live = null;
    draw();
    save();
  }
  if (own.messages.at(-1).error?.status === 401) await settings.checkKey();
}

/** Calls that are still open are skipped. */
function sendMessage() {
  const content = ui.message.value;
  if (!content.trim()) return undefined;
  return ask(() => {
    ui.message.value = ui.message.value.replace(content, "");
    return [...conversation.openCalls.map((call) => toolResult(call)), userMessage(content)];
  });
}

function sendResults() {
  const calls = conversation.openCalls;
  return calls.length ? ask(() => calls.map((call) => toolResult(call, call.draft))) : undefined;
}

function skipCalls() {
  conversation.messages.push(...conversation.openCalls.map((call) => toolResult(call)));
  draw();
  save();
}

function retry(blocked) {
  const { messages } = conversation;
  const typed = conversation.questionOf(blocked).find(({ role }) => role === "user");
  conversation.leaveOut(blocked.blockedBy.earlier.flatMap((place) => conversation.exchangeOf(messages[place])));
  draw();
  if (!typed) return sendResults();
  ui.message.value ||= typed.content;
  return sendMessage();
}

// The controls

function reporting(action) {
  return async (event) => {
    event?.preventDefault();
    ui.problem.textContent = "";
    try {
      await action();
    } catch (error) {
      ui.problem.textContent = asSentence(error.message);
      if (!(error instanceof Mistake)) return;
      ui.toggle.ariaExpanded = error.field.ariaInvalid = "true";
      error.field.focus();
    }
  };
}

function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

ui.composer.onsubmit = reporting(sendMessage);
ui.results.onsubmit = reporting(sendResults);
ui.skip.onclick = reporting(skipCalls);
ui.message.onkeydown = submitOnEnter;
ui.send.onclick = (event) => event.detail < 2; // The second click of a double click does nothing.
ui.stop.onclick = () => running?.abort();
ui.key.onchange = reporting(settings.connect);
ui.toggle.onclick = () => (ui.toggle.ariaExpanded = String(ui.toggle.ariaExpanded !== "true"));
ui.clear.onclick = reporting(() => {
  running?.abort();
  conversation = new Conversation();
  ui.log.replaceChildren();
  draw();
  save();
  ui.message.focus();
});
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
};
window.onbeforeunload = () => running?.abort(); // Or the reply would end as a broken connection.
window.onfocus = settings.connectQuietly;
document.onvisibilitychange = window.onpagehide = save;
new ResizeObserver(follow).observe(ui.scroller);

settings.restore();
restore();
reporting(settings.connect)();
