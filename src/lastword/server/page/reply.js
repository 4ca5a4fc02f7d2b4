// A reply's record, and how the chunks of a stream add up to it.

import { ApiError, chunksOf } from "./api.js";

export function emptyReply(settings) {
  return {
    role: "assistant",
    settings,
    model: settings.model, // Until the server names the one that writes.
    content: "",
    reasoning: "",
    thinkingBlocks: [],
    reasoningDetails: [],
    calls: [],
    found: [], // By output detectors.
    screened: [],
    inSettings: [], // Found by input detectors in the system message, tools, schema or stops.
    warnings: [],
  };
}

/** Returns whether the delta held anything that the model wrote. */
function addDelta(reply, delta) {
  reply.content += delta.content || delta.refusal || "";
  reply.reasoning += delta.reasoning ?? "";
  reply.thinkingBlocks.push(...(delta.thinking_blocks ?? []));
  reply.reasoningDetails.push(...(delta.reasoning_details ?? []));
  for (const { index, id, function: part, extra_content } of delta.tool_calls ?? []) {
    const call = (reply.calls[index] ??= { id, name: part.name, text: "" });
    call.text += part.arguments;
    call.extra ??= extra_content;
  }
  return Boolean(delta.content || delta.refusal || delta.reasoning || delta.tool_calls);
}

function addChunk(reply, chunk, elapsed) {
  reply.model = chunk.model;
  reply.usage = chunk.usage ?? reply.usage;
  for (const { results } of chunk.detections?.output ?? []) reply.found.push(...results);
  for (const { message } of Array.isArray(chunk.warnings) ? chunk.warnings : []) {
    if (message && !reply.warnings.includes(message)) reply.warnings.push(message);
  }
  for (const { delta, finish_reason, ending } of chunk.choices) {
    if (addDelta(reply, delta)) {
      reply.firstTokenMs ??= elapsed;
      reply.lastTokenMs = elapsed;
    }
    if (finish_reason) Object.assign(reply, { finishReason: finish_reason, ending });
  }
}

/** Fills in the reply, and always gives it an ending. `onChunk` is told each chunk's input detections. */
export async function receive(reply, body, signal, onChunk) {
  const began = performance.now();
  try {
    for await (const chunk of chunksOf(body, signal)) {
      addChunk(reply, chunk, performance.now() - began);
      onChunk(chunk.detections?.input ?? []);
    }
    if (!reply.ending) throw new ApiError({ message: "the connection broke before the reply had ended" });
  } catch ({ message, param, code, status }) {
    reply.ending = { cause: signal.aborted ? "cancelled" : "error" };
    if (!signal.aborted) reply.error = { message, param, code, status };
  }
}
