// Writes calls for a shell and for Python. They read the key from the environment, so that no page shows it.

import { storedKey } from "./key.js";

const serverUrl = () => new URL(".", location).href.slice(0, -1);

const shellQuote = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

function curlTo(path) {
  const header = storedKey() ? ` -H "Authorization: Bearer $GRADWIRE_API_KEY"` : "";
  return `curl -s${header} ${shellQuote(`${serverUrl()}/v1/${path}`)}`;
}

export const curlCall = (path, json) => `${curlTo(path)} -d ${shellQuote(json)}`;

/** Return the command that fits or samples. `source` is a file's `name`, or a table's `text`. */
export function curlModelCall(route, fields, source) {
  if (source.text) return curlCall(route, JSON.stringify({ ...fields, data: source.text }));
  const head = `${JSON.stringify(fields).slice(0, -1)},"data":{"file":"`;
  const file = shellQuote(`./${source.name}`);
  return `{ printf %s ${shellQuote(head)}; base64 < ${file}; printf '"}}'; } |\n  ${curlTo(route)} -d @-`;
}

function pythonValue(value) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(pythonValue).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  const items = Object.entries(value).map((item) => item.map(pythonValue).join(": "));
  return `{${items.join(", ")}}`;
}

export function pythonModelCall(route, { formula, ...options }, source) {
  const named = Object.entries(options).map(([name, value]) => `${name}=${pythonValue(value)}`);
  const lines = [pythonValue(formula), pythonValue(source.text ?? source.name), ...named];
  return `import gradwire as gw

with gw.connect(${pythonValue(serverUrl())}) as client:
    result = client.${route}(
${lines.map((line) => `        ${line},\n`).join("")}    )
print(result)`;
}
