// Turns the text in the Fit page's fields into the options of a request.

const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const NAME = /^[\p{L}_][\p{L}\p{M}\d_.]*$/u;

/** Split "a = 1, b = 2" into lists of tokens, such as `["a", "=", "1"]`. */
const statements = (text) =>
  text
    .replaceAll("−", "-")
    .split(/[,;]/)
    .filter((part) => part.trim())
    .map((part) => part.split(/([<>]=?|=)/).map((token) => token.trim()));

function mistake(title, tokens, form) {
  const comma = NUMBER.test(tokens[0]) && tokens.length === 1 ? " A decimal number takes a point." : "";
  return new Error(`${title}: “${tokens.join(" ")}” is not of the form ${form}.${comma}`);
}

function readValues(text, title) {
  const values = new Map();
  for (const tokens of statements(text)) {
    const [left, sign, value] = tokens;
    const [, name = left, label] = left.match(/^(.+?)\[['"]?(.+?)['"]?\]$/) ?? [];
    const isValid = tokens.length === 3 && sign === "=" && NAME.test(name) && NUMBER.test(value);
    if (!isValid) throw mistake(title, tokens, "a = 1.5");
    values.set(name, label ? { ...values.get(name), [label]: Number(value) } : Number(value));
  }
  return values.size ? Object.fromEntries(values) : undefined;
}

function readBounds(text) {
  const bounds = new Map();
  for (const tokens of statements(text)) {
    for (let k = 0; k === 0 || k + 1 < tokens.length; k += 2) {
      const [left, sign = "", right] = tokens.slice(k, k + 3);
      const isNameFirst = NAME.test(left);
      const [name, limit] = isNameFirst ? [left, right] : [right, left];
      if (!/[<>]/.test(sign) || !NAME.test(name) || !NUMBER.test(limit)) throw mistake("Bounds", tokens, "0 < a < 1");
      const isHigh = sign.startsWith("<") === isNameFirst;
      bounds.set(name, (bounds.get(name) ?? [null, null]).with(Number(isHigh), Number(limit)));
    }
  }
  return bounds.size ? Object.fromEntries(bounds) : undefined;
}

function readJson(text, title) {
  try {
    const options = JSON.parse(text.trim() || "{}");
    if (options?.constructor === Object) return options;
  } catch {
    // The message below covers bad JSON too.
  }
  throw new Error(`${title}: write a JSON object, with its names in double quotes.`);
}

/** Return the options that the user has set. Without a `route`, they are only those for reading the file. */
export function readOptions(values, route) {
  const sigma = values.sigma.trim();
  const options = {
    sheet: values.sheet,
    header: values.header ? values.header === "true" : undefined,
    ...(route && {
      decimal: values.decimal,
      na: values.na.trim() ? values.na.trim().split(/\s+/) : undefined,
      start: readValues(values.start, "Starting values"),
      fixed: readValues(values.fixed, "Fixed values"),
      bounds: readBounds(values.bounds),
      sigma: NUMBER.test(sigma) ? Number(sigma) : sigma,
      intervals: route === "fit" ? values.intervals : undefined,
    }),
    ...readJson(values.further, "Further options"),
    ...(route === "sample" && readJson(values.sampler, "Options of the sampler")),
  };
  return Object.fromEntries(Object.entries(options).filter(([, value]) => value !== undefined && value !== ""));
}
