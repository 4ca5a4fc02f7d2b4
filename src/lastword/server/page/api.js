// Requests to the server that the page came from.

import { ui } from "./dom.js";

const CHAT = new URL("v1/chat/completions", location.href);

/** `status` is 0 if there was no HTTP reply, and undefined for an error within a stream. */
export class ApiError extends Error {
  constructor({ message, param, code }, status) {
    super(message);
    Object.assign(this, { param, code, status });
  }
}

async function call(url, options = {}) {
  const key = ui.key.value.trim();
  // A header cannot hold other characters, so no key that the server takes has them.
  if (/[^\x20-\xff]/.test(key)) throw new ApiError({ message: "the API key is wrong" }, 401);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(url, { ...options, headers }).catch(() => {
    throw new ApiError({ message: "the page cannot reach the server. Is it still running?" }, 0);
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const error = body?.error?.message ? body.error : { message: `the server answered with status ${response.status}` };
  throw new ApiError(error, response.status);
}

export async function list(path) {
  return (await (await call(path)).json()).data;
}

/** The chunks of a streamed reply, until the stream ends or breaks. */
export async function* chunksOf(body, signal) {
  const response = await call(CHAT, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) return;
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
}

export function curlFor(body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = ui.key.value ? ' -H "Authorization: Bearer $API_KEY"' : "";
  return `curl -N ${quoted(CHAT.href)} -H 'Content-Type: application/json'${key} -d ${quoted(body)}`;
}

/** `JSON.parse`, except that a number is written back digit for digit, however large it is. */
export function parseExactly(text) {
  return JSON.parse(text, (_, value, context) => (typeof value === "number" ? JSON.rawJSON(context.source) : value));
}
