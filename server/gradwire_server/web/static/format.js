// Formats numbers and names tensors' elements. A number may be a string, which is how the API sends NaN and infinity.

const ERROR_DIGITS = 3;
const MAX_DECIMALS = 8;
const MAX_DIGITS = 17; // enough to tell any two doubles apart

export const formatCount = (number) => number.toLocaleString("en");

export const countOf = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;

export const formatShape = (shape) => `[${shape.map((size) => size ?? "?").join(", ")}]`;

/** Format a number to at most so many significant digits. A whole part below a billion is never rounded. */
export function formatNumber(value, digits = 4) {
  if (value == null) return "";
  const number = Number(value);
  const size = Math.abs(number);
  if (size === 0 || !Number.isFinite(size)) return String(number);
  if (size < 1e-4 || size >= 10 ** Math.max(digits, 9)) return Number(number.toPrecision(digits)).toExponential();
  return String(size >= 10 ** digits ? Math.round(number) : Number(number.toPrecision(digits)));
}

/** Format a value down to the last shown digit of its error. Without a finite error, show `digits` digits. */
export function formatEstimate(value, error, digits = 12) {
  const number = Number(value);
  if (!(error > 0 && Number.isFinite(error) && Number.isFinite(number))) return formatNumber(number, digits);
  const exponent = (x) => Math.floor(Math.log10(Math.abs(x)));
  const decimals = ERROR_DIGITS - 1 - exponent(error);
  const shown = Math.min(Math.max(exponent(number) + 1 + decimals, 1), MAX_DIGITS);
  if (number === 0 && (decimals < 0 || decimals > MAX_DECIMALS)) return "0";
  if (Math.abs(decimals) > MAX_DECIMALS || exponent(number) >= 12) return number.toExponential(shown - 1);
  return decimals < 0
    ? String(Number(number.toPrecision(shown)))
    : number.toFixed(decimals).replace(/^-(?=[0.]*$)/, "");
}

export const formatError = (error) => formatEstimate(error, error);

/** Return how many digits of a value of this type mean something. */
export const digitsOf = (dtype) => (dtype === "float32" ? 7 : 12);

/** Return a tensor's elements in row-major order. */
export const flatten = (tensor) => [tensor].flat(Infinity).map(Number);

/** Return names such as `k`, `w[0]` or `k[drug]` for a tensor's elements, given a report's `groups`. */
export function labelElements(name, tensor, groups = {}) {
  const own = Object.hasOwn(groups, name) ? groups[name] : [];
  const labels = typeof own[0] === "string" ? [own] : own;
  const walk = (part, index) =>
    Array.isArray(part)
      ? part.flatMap((item, k) => walk(item, [...index, labels[index.length]?.[k] ?? k]))
      : [index.length ? `${name}[${index.join(", ")}]` : name];
  return walk(tensor, []);
}
