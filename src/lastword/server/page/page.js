// Whatever comes from the server enters the page as a text node, never as markup.

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
const CHAT = new URL("v1/chat/completions", location.href);

let history = [];
let unanswered = []; // The last reply's calls. The next messages are their results.
let running = null;

function add(parent, tag, className, text = "") {
  const node = Object.assign(document.createElement(tag), { className, textContent: text });
  parent.append(node);
  return node;
}

// The request

function json(field, name) {
  try {
    return field.value.trim() ? JSON.parse(field.value) : undefined;
  } catch (error) {
    throw new Error(`${name}: ${error.message}`);
  }
}

function requestFor(messages) {
  const number = (field) => (field.value === "" ? undefined : Number(field.value));
  const stops = ui.stops.value.split("\n").filter(Boolean).map((s) => s.replaceAll("\\n", "\n"));
  const names = ui.detectors.value.split(/[\s,]+/).filter(Boolean);
  const detectors = Object.fromEntries(names.map((name) => [name, { action: ui.action.value }]));
  const schema = json(ui.schema, "The schema is not JSON");
  const tools = json(ui.tools, "The tools are not JSON");
  return {
    model: ui.model.value,
    messages: ui.system.value ? [{ role: "system", content: ui.system.value }, ...messages] : messages,
    stop: stops.length ? stops : undefined,
    max_tokens: number(ui.limit),
    temperature: number(ui.temperature),
    chat_template_kwargs: ui.thinking.value ? { enable_thinking: ui.thinking.value === "on" } : undefined,
    thinking_token_budget: number(ui.budget),
    response_format: schema && { type: "json_schema", json_schema: { name: "answer", schema } },
    tools: tools && [tools].flat().map((tool) => (tool.function ? tool : { type: "function", function: tool })),
    detectors: names.length ? { input: detectors, output: detectors } : undefined,
    stream: true,
    stream_options: { include_usage: true },
  };
}

function curlFor(request) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = ui.key.value ? ' -H "Authorization: Bearer $API_KEY"' : "";
  const body = quoted(JSON.stringify(request));
  return `curl -N ${quoted(CHAT.href)} -H 'Content-Type: application/json'${key} -d ${body}`;
}

async function call(url, options = {}) {
  const key = ui.key.value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(url, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    ui.toggle.ariaExpanded = "true";
    ui.key.focus();
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `HTTP ${response.status}`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

// The conversation

/** Offsets count code points, and hold only if nothing was redacted, when a result has its text. */
function mark(node, detections) {
  const characters = [...node.textContent];
  const parts = [];
  let at = 0;
  for (const found of detections.toSorted((a, b) => a.start - b.start)) {
    if (found.start >= at && characters.slice(found.start, found.end).join("") === found.text) {
      const marked = Object.assign(document.createElement("mark"), { textContent: found.text });
      marked.title = found.detection;
      parts.push(characters.slice(at, found.start).join(""), marked);
      at = found.end;
    }
  }
  node.replaceChildren(...parts, characters.slice(at).join(""));
}

class Turn {
  constructor(role, text) {
    this.node = add(ui.log, "article", role);
    this.reasoning = add(this.node, "div", "reasoning");
    this.text = add(this.node, "div", "text", text);
    this.callList = add(this.node, "div", "calls");
    this.footer = add(this.node, "footer", "");
    this.calls = [];
    this.detections = [];
  }

  write(delta) {
    if (delta.reasoning) this.reasoning.append(delta.reasoning);
    if (delta.content || delta.refusal) this.text.append(delta.content || delta.refusal);
    for (const { index, id, function: part } of delta.tool_calls ?? []) {
      this.calls[index] ??= { id, name: part.name, text: "", node: add(this.callList, "div", "call", `${part.name} `) };
      this.calls[index].text += part.arguments;
      this.calls[index].node.append(part.arguments);
    }
  }

  flag(results) {
    this.detections.push(...results);
    for (const found of results) add(this.footer, "span", "detection", `${found.detector_id}: ${found.detection}`);
  }

  markAll() {
    mark(this.text, this.detections.filter((found) => !found.field));
    mark(this.reasoning, this.detections.filter((found) => found.field?.startsWith("reasoning")));
  }

  end({ cause, ...detail }, facts, command) {
    this.markAll();
    const details = Object.entries(detail).map(([name, value]) => ` · ${name} ${JSON.stringify(value)}`);
    add(this.footer, "span", `ending ${cause}`, cause + details.join(""));
    for (const fact of facts) add(this.footer, "span", "fact", fact);
    const copy = add(this.footer, "button", "", "Copy as curl");
    copy.onclick = async () => {
      try {
        await navigator.clipboard.writeText(command);
        copy.textContent = "Copied";
        setTimeout(() => (copy.textContent = "Copy as curl"), 1500);
      } catch {
        // A browser has no clipboard for a page on plain HTTP beyond loopback.
        copy.replaceWith(add(this.footer, "code", "command", command));
      }
    };
  }

  message(withCalls) {
    const calls = this.calls.map(({ id, name, text }) => ({ id, type: "function", function: { name, arguments: text } }));
    return { role: "assistant", content: this.text.textContent, tool_calls: withCalls ? calls : undefined };
  }
}

/** Keeps the newest text in view, unless the reader has scrolled away from it. */
let following = true;
let frame = 0;
ui.log.onscroll = () => (following = ui.log.scrollHeight - ui.log.scrollTop - ui.log.clientHeight < 80);
function follow() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => following && ui.log.scrollTo(0, ui.log.scrollHeight));
}

function factsOf({ reason, usage, began, first }) {
  const facts = reason ? [`finish_reason ${reason}`] : [];
  if (!usage) return facts;
  const thought = usage.completion_tokens_details?.reasoning_tokens;
  facts.push(`${usage.prompt_tokens} in, ${usage.completion_tokens} out${thought ? ` (${thought} reasoning)` : ""}`);
  if (first) facts.push(`first token in ${Math.round(first - began)} ms`);
  facts.push(`${Math.round((1000 * usage.completion_tokens) / (performance.now() - began))} tokens/s`);
  return facts;
}

/** Streams a reply into the page, and returns it if the conversation can go on from it. */
async function answer(request, question) {
  const turn = new Turn("assistant");
  const seen = { began: performance.now() };
  let ending, blocked;
  try {
    const response = await call(CHAT, { method: "POST", body: JSON.stringify(request), signal: running.signal });
    for await (const chunk of chunksOf(response)) {
      if (chunk.error) throw new Error(chunk.error.message);
      seen.usage = chunk.usage ?? seen.usage;
      for (const { results } of chunk.detections?.output ?? []) turn.flag(results);
      for (const { message_index, results } of chunk.detections?.input ?? []) {
        if (message_index === request.messages.length - 1) question.flag(results);
      }
      for (const { delta, finish_reason, ending: own } of chunk.choices) {
        if (delta.content || delta.reasoning || delta.tool_calls) seen.first ??= performance.now();
        turn.write(delta);
        if (finish_reason) [seen.reason, ending] = [finish_reason, own];
      }
      follow();
    }
    if (!ending) throw new Error("the stream broke off");
    blocked = ending.cause === "guardrail" && !seen.first;
  } catch (error) {
    ending = running.signal.aborted ? { cause: "cancelled" } : { cause: "error", message: error.message };
  }
  question.markAll();
  turn.end(ending, factsOf(seen), curlFor(request));
  follow();
  return blocked || ending.cause === "error" ? null : turn.message(seen.reason === "tool_calls");
}

function show() {
  const hadFocus = [ui.send, ui.stop].includes(document.activeElement);
  ui.send.hidden = Boolean(running);
  ui.stop.hidden = !running;
  ui.log.ariaBusy = String(Boolean(running));
  ui.message.placeholder = unanswered.length ? `The result of ${unanswered[0].function.name}` : "Message";
  if (hadFocus) ui.message.focus();
}

async function submit() {
  const content = ui.message.value;
  if (running || !content.trim()) return;
  const [asked, ...others] = unanswered;
  const message = asked ? { role: "tool", tool_call_id: asked.id, content } : { role: "user", content };
  const request = requestFor([...history, message]);
  const question = new Turn(message.role, content);
  ui.message.value = "";
  following = true;
  follow();
  if (others.length) {
    [history, unanswered] = [[...history, message], others];
    return show();
  }
  running = new AbortController();
  show();
  const reply = await answer(request, question);
  running = null;
  if (question.node.isConnected) { // Or else "New chat" was pressed meanwhile.
    if (reply) [history, unanswered] = [[...history, message, reply], reply.tool_calls ?? []];
    else ui.message.value ||= content;
  }
  show();
}

async function listModels() {
  const { data } = await (await call("v1/models")).json();
  ui.model.replaceChildren(...data.map(({ id }) => new Option(id, id)));
}

const reporting = (action) => async (event) => {
  event?.preventDefault();
  ui.problem.textContent = "";
  await action().catch((error) => (ui.problem.textContent = error.message));
};

ui.composer.onsubmit = reporting(submit);
ui.key.onchange = reporting(listModels);
ui.stop.onclick = () => running?.abort();
ui.toggle.onclick = () => (ui.toggle.ariaExpanded = String(ui.toggle.ariaExpanded !== "true"));
ui.clear.onclick = () => {
  running?.abort();
  [history, unanswered] = [[], []];
  ui.log.replaceChildren();
  show();
  ui.message.focus();
};
ui.message.onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) ui.composer.onsubmit(event);
};
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
reporting(listModels)();
