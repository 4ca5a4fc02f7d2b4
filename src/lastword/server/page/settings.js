// The settings panel: what the server offers, what is saved, and the request fields that it stands for.

import { list, parseExactly } from "./api.js";
import { Mistake, Saved, element, ui } from "./dom.js";

/** The key is not among them. */
const SAVED_FIELDS = ["modelName", "stops", "limit", "temperature", "thinking", "budget", "action", "schema", "tools", "system"];
const FIELD_OF_PARAM = {
  model: ui.model,
  stop: ui.stops,
  max_tokens: ui.limit,
  temperature: ui.temperature,
  thinking_token_budget: ui.budget,
  response_format: ui.schema,
  tools: ui.tools,
};
/** The value of the option that stands for a model which is not in the list. */
const TYPED_NAME = "";

const saved = new Saved("localStorage", "settings");
/** What the user picked from the server's lists. It outlasts a time when they cannot be fetched. */
const picked = { model: null, detectors: [] };
let hasDetectorList = false;
let hasModelList = false;

const labelOf = (field) => field.labels[0].firstChild.textContent.trim();

/** The label of the setting behind a request field that the server names in an error. */
export const labelOfParam = (param) => Object.hasOwn(FIELD_OF_PARAM, param) && labelOf(FIELD_OF_PARAM[param]);

export function restore() {
  const { fields = {}, ...rest } = saved.read() ?? {};
  for (const name of SAVED_FIELDS) ui[name].value = fields[name] ?? ui[name].value;
  Object.assign(picked, rest);
  showModels([]);
  ui.settings.oninput = ({ target }) => {
    target.ariaInvalid = null;
    if (target === ui.model || target === ui.modelName) picked.model = ui.model.value;
    if (ui.detectors.contains(target)) picked.detectors = tickedBoxes().map((box) => box.value);
    showDependents();
    saved.write({ ...picked, fields: Object.fromEntries(SAVED_FIELDS.map((name) => [name, ui[name].value])) });
  };
}

// What the server offers

const tickedBoxes = () => [...ui.detectors.querySelectorAll(":checked")];
const hasTypedName = () => picked.model === TYPED_NAME && Boolean(ui.modelName.value.trim());

function showDependents() {
  ui.modelName.parentElement.hidden = ui.model.value !== TYPED_NAME;
  ui.action.disabled = !tickedBoxes().length;
  ui.actionHint.hidden = !ui.action.disabled;
}

function showModels(names) {
  ui.model.replaceChildren(...names.map((name) => new Option(name, name)), new Option("Type a name…", TYPED_NAME));
  hasModelList = names.length > 0;
  if (hasTypedName() || names.includes(picked.model)) ui.model.value = picked.model;
  showDependents();
}

function showDetectors(detectors) {
  const boxes = detectors.filter(({ sides }) => sides.length).map(({ id, sides }) => {
    const box = element("input", { type: "checkbox", value: id, checked: picked.detectors.includes(id) });
    box.dataset.sides = sides.join(" ");
    return element("label", {}, box, id);
  });
  ui.detectors.replaceChildren(...boxes);
  hasDetectorList = true;
  showDependents();
}

/** The server lists its detectors by itself, so a 401 here is about our key and not an upstream's. */
export async function checkKey() {
  const isGiven = Boolean(ui.key.value.trim());
  const setStatus = (className, textContent) => Object.assign(ui.keyStatus, { className, textContent });
  try {
    showDetectors(await list("v1/detectors"));
    setStatus(isGiven ? "good" : "", isGiven ? "accepted, and never saved" : "never saved");
  } catch (error) {
    if (error.status !== 401) throw error;
    setStatus("bad", isGiven ? "refused" : "needed");
    const message = isGiven ? "The server refused that API key. Check it, and press Enter." : "This server needs an API key.";
    throw new Mistake(message, ui.key);
  }
}

export async function connect() {
  await checkKey();
  try {
    showModels((await list("v1/models")).map(({ id }) => id));
  } catch (error) {
    throw new Error(`The models cannot be listed: ${error.message}. Send a message to try again, or type a name.`);
  }
}

/** For when the user comes back to the page, perhaps from starting an upstream. */
export async function connectQuietly() {
  if (!hasModelList) await connect().then(() => (ui.problem.textContent = ""), () => {});
}

/** Fetches the lists again if a request would lack something from them. */
export async function connectIfNeeded() {
  if (!hasModelList && !hasTypedName()) await connect();
  else if (!hasDetectorList) await checkKey();
}

// The request

const modelName = () => ui.model.value || ui.modelName.value.trim();

function number(field, shape, words) {
  const text = field.value.trim();
  if (text && !shape.test(text)) throw new Mistake(`${labelOf(field)} must be ${words}, or empty.`, field);
  return text ? Number(text) : undefined;
}

function json(field) {
  try {
    return field.value.trim() ? parseExactly(field.value) : undefined;
  } catch (error) {
    throw new Mistake(`${labelOf(field)}: this is not valid JSON. ${error.message}`, field);
  }
}

const isObject = (value) => value instanceof Object && !Array.isArray(value);

/** From a schema, a `{"name", "schema"}` wrapper, or a whole `response_format`. */
function responseFormat() {
  const given = json(ui.schema);
  if (given === undefined) return undefined;
  if (!isObject(given)) throw new Mistake('JSON schema must be an object, such as {"type": "object"}.', ui.schema);
  const unwrapped = given.response_format ?? given.json_schema ?? given;
  const named = unwrapped.json_schema ?? unwrapped;
  if (named.type === "json_object") return named;
  const { name = "answer", description, strict, schema } = isObject(named.schema) ? named : { schema: named };
  return { type: "json_schema", json_schema: { name, description, strict, schema } };
}

/** From one tool or a list, in the shape of Chat, Responses or Messages. */
function tools() {
  const given = json(ui.tools);
  if (given === undefined) return undefined;
  const declared = [given].flat().map((tool) => {
    const { name, description, strict, input_schema, parameters = input_schema } = tool?.function ?? tool ?? {};
    if (typeof name !== "string") throw new Mistake('Tools: each needs a "name".', ui.tools);
    return { type: "function", function: { name, description, parameters, strict } };
  });
  return declared.length ? declared : undefined;
}

function detectors() {
  const onSide = (side) => {
    const boxes = tickedBoxes().filter((box) => box.dataset.sides.includes(side));
    return Object.fromEntries(boxes.map((box) => [box.value, { action: ui.action.value }]));
  };
  return tickedBoxes().length ? { input: onSide("input"), output: onSide("output") } : undefined;
}

/** The settings as they stand. `fields` is JSON text, so that saving it rounds no number. */
export function current() {
  if (!modelName()) throw new Mistake("Type the name of a model.", ui.modelName);
  const stops = ui.stops.value.split("\n").filter(Boolean).map((stop) => stop.replaceAll("\\n", "\n"));
  const fields = {
    stop: stops.length ? stops : undefined,
    max_tokens: number(ui.limit, /^0*[1-9]\d{0,8}$/, "a whole number from 1 to 999999999"),
    temperature: number(ui.temperature, /^(\d{1,3}\.?\d*|\.\d+)$/, "a number such as 0.7"),
    chat_template_kwargs: ui.thinking.value ? { enable_thinking: ui.thinking.value === "on" } : undefined,
    thinking_token_budget: number(ui.budget, /^\d{1,9}$/, "a whole number from 0 to 999999999"),
    response_format: responseFormat(),
    tools: tools(),
    detectors: detectors(),
    stream: true,
    stream_options: { include_usage: true },
  };
  return { model: modelName(), system: ui.system.value, hasSchema: Boolean(fields.response_format), fields: JSON.stringify(fields) };
}
