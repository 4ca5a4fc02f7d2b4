// Three turns with a tool, whole and streamed, on the default provider. Prints what each turn did.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const DEGREES = { Oslo: 14, Rome: 23, Cairo: 35 };
let lastInput;
function watchedFetch(url, request) {
  lastInput = JSON.parse(request.body).input;
  return fetch(url, request);
}
const baseURL = "http://127.0.0.1:8000/v1";
const model = createOpenAI({ baseURL, apiKey: "dummy", fetch: watchedFetch })("any");
const get_weather = tool({
  description: "The weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `${city} has ${DEGREES[city]} degrees`,
});
const options = { model, tools: { get_weather }, stopWhen: stepCountIs(3), temperature: 0 };

async function converse(ask) {
  const messages = [];
  const turns = [];
  for (const city of Object.keys(DEGREES)) {
    messages.push({ role: "user", content: `What is the weather in ${city}?` });
    const result = await ask({ ...options, messages, maxOutputTokens: 100, maxRetries: 0 });
    const calls = (await result.steps).flatMap((step) => step.toolCalls);
    turns.push({
      text: await result.text,
      cities: calls.map((call) => call.input.city),
      references: lastInput.filter((item) => item.type === "item_reference").length,
    });
    // Version 7 has `responseMessages`, and version 6 has them in `response`.
    messages.push(...((await result.responseMessages) ?? (await result.response).messages));
  }
  return turns;
}

const whole = await converse(generateText);
const streamed = await converse(streamText);
console.log(JSON.stringify({ whole, streamed }));
