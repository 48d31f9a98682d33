// Renders openapi.json: each route with its fields, and a form that sends it.
import { byId, element, setNote } from "./dom.js";
import { chunks, get, send } from "./server.js";

const LIMITS = { minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<" };
// Beyond this, JSON.parse has rounded the number.
const LARGEST_SHOWN_LIMIT = Number.MAX_SAFE_INTEGER;
const DEEPEST_FIELDS = 3;

const openapi = await get("openapi.json").catch((error) => setNote(byId("reference"), error.message, true));

const resolve = (schema) => (schema.$ref ? openapi.components.schemas[schema.$ref.split("/").pop()] : schema);
const variants = (schema) => (schema.anyOf ?? schema.oneOf ?? [schema]).map(resolve).filter(({ type }) => type !== "null");

/** Text in which `backticks` mark code. */
const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));

function typeName(schema) {
  const names = variants(schema).map((variant) => {
    const values = variant.enum ?? ("const" in variant && [variant.const]);
    if (values) return values.map((value) => JSON.stringify(value)).join(" or ");
    if (variant.items) return `list of ${typeName(variant.items)}`;
    const limits = Object.keys(LIMITS).filter((limit) => Math.abs(variant[limit]) <= LARGEST_SHOWN_LIMIT);
    return [variant.type ?? "any", ...limits.map((limit) => `${LIMITS[limit]} ${variant[limit]}`)].join(", ");
  });
  return names.join(" or ") || "null";
}

function objectIn(schema) {
  return variants(schema).map((variant) => (variant.items ? objectIn(variant.items) : variant)).find((found) => found?.properties);
}

function fieldList(schema, depth = 1) {
  const { properties, required = [] } = objectIn(schema) ?? {};
  if (!properties || depth > DEEPEST_FIELDS) return null;
  const requiredFirst = ([a], [b]) => required.includes(b) - required.includes(a);
  const rows = Object.entries(properties).sort(requiredFirst).map(([name, field]) => {
    const fallback = field.default == null ? "" : `; default ${JSON.stringify(field.default)}`;
    const type = element("div.quiet", {}, typeName(field), required.includes(name) ? "; required" : fallback);
    const meaning = element("dd", {}, ...prose(field.description), type);
    return element("div.field", {}, element("dt", {}, element("code", {}, name)), meaning, fieldList(field, depth + 1));
  });
  return element("dl", {}, ...rows);
}

function fieldSection(title, content = {}) {
  const list = fieldList(Object.values(content)[0]?.schema ?? {});
  return list ? [element("h4.heading", {}, title), list] : [];
}

/** The controls for a request's body, and a function that reads the body from them. */
function bodyEditor(content = {}) {
  const json = content["application/json"];
  if (json) {
    const example = json.example ?? resolve(json.schema).examples?.[0] ?? {};
    const text = element("textarea", { value: JSON.stringify(example, null, 2), rows: 7, spellcheck: false });
    return [element("label", {}, "Body", text), () => text.value];
  }
  if (!content["multipart/form-data"]) return [null, () => undefined];
  const files = element("input", { type: "file", name: "files", multiple: true, required: true });
  return [element("label", {}, "Files", files), () => new FormData(files.form)];
}

function trial(method, path, operation) {
  const parameters = [...path.matchAll(/{(\w+)}/g)].map(([, name]) => [name, element("input", { required: true })]);
  const [editor, readBody] = bodyEditor(operation.requestBody?.content);
  const [status, answer] = [element("span", { role: "status" }), element("pre", { tabIndex: 0 })];
  const button = element("button.primary", {}, "Send");
  const onsubmit = async (event) => {
    event.preventDefault();
    const filled = parameters.reduce((url, [name, input]) => url.replace(`{${name}}`, encodeURIComponent(input.value)), path);
    answer.replaceChildren();
    button.disabled = true;
    try {
      const response = await send(method.toUpperCase(), `.${filled}`, readBody());
      setNote(status, `${response.status} ${response.statusText}`, !response.ok);
      for await (const chunk of chunks(response)) answer.append(chunk);
    } catch (error) {
      setNote(status, error.message, true);
    }
    button.disabled = false;
  };
  const inputs = parameters.map(([name, input]) => element("label", {}, name, input));
  return element("form", { onsubmit }, ...inputs, editor, element("div.actions", {}, button, status), answer);
}

function route({ method, path, operation }) {
  const title = [element(`span.method.${method}`, {}, method.toUpperCase()), " ", element("code", {}, path), " "];
  const [, success] = Object.entries(operation.responses).find(([status]) => status.startsWith("2")) ?? [];
  const body = element(
    "div.operation",
    {},
    operation.description && element("p", {}, ...prose(operation.description)),
    trial(method, path, operation),
    ...fieldSection("Request", operation.requestBody?.content),
    ...fieldSection("Response", success?.content),
  );
  return element("details.card", {}, element("summary", {}, ...title, element("span.quiet", {}, operation.summary)), body);
}

if (openapi) {
  const routes = Object.entries(openapi.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => ({ method, path, operation })),
  );
  const groups = Map.groupBy(routes, ({ operation }) => operation.tags?.[0] ?? "Routes");
  byId("reference").append(
    element("h2", {}, "API reference"),
    element("p", {}, ...prose(openapi.info.description ?? openapi.info.summary)),
    ...[...groups].flatMap(([tag, members]) => [element("h3.heading", {}, tag), ...members.map(route)]),
  );
}
