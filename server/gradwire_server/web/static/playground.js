// The playground, which plots a formula of x with its first two derivatives.

import { call, poll } from "./api.js";
import { button, div, element, errorMessage, hint, saveQuery, setTitle, span } from "./dom.js";
import { plot, plotArea } from "./plots.js";

const POINTS = 601;
const CURVES = { "f.real": "f(x)", "f.1": "f′(x)", "f.2": "f″(x)" };
const EXAMPLES = [
  "exp(-a * x^2 / 4) * sin(2 * b * x)",
  "gelu(x)",
  "1 / (1 + (k / x)^n)",
  "where(x > 0, sqrt(x), 0)",
  "abs(x)^3 / 10",
];
const CONSTANTS = { e: Math.E, π: Math.PI };
const RESERVED = new Set(["x", "e", "π", "pi", "inf", "nan", "true", "false", "True", "False", "None", "null"]);
// Matches a name, unless it is a function, a keyword argument, an attribute or the start of a string.
const NAME = /(?<![\p{L}\p{M}\d_.'"])[\p{L}_][\p{L}\p{M}\d_]*(?![\p{L}\p{M}\d_]|\s*(\(|=[^=]))/gu;
const LEFT_SIDE = /^\s*(y|\p{L}\s*\(\s*x\s*\))\s*=(?!=)\s*/u;
const IMPLIED_PRODUCT = /(?<![\p{L}\d_.])(\d+\.?\d*|π)(?!e[-+]?\d)(\p{L}[\p{L}\d_]*)/iu;
const SLIDER_REACH = 5;
const SLIDER_PREFIX = "p.";
const SECONDS_BETWEEN_RETRIES = 2;

const grid = (from, to) => Array.from({ length: POINTS }, (_, k) => from + ((to - from) * k) / (POINTS - 1));

/** Return what the user probably meant by a formula that leaves out a sign or brackets, if it does. */
function correction(formula, names, ops) {
  const product = formula.match(IMPLIED_PRODUCT);
  if (product) return `Write ${product[0].replace(/(?<=[\d.π])(?=\p{L})/gu, " * ")}, not ${product[0]}.`;
  const bare = [...formula.matchAll(/(\p{L}+)\s+([\p{L}\d]+)/gu)].find(([, name]) => Object.hasOwn(ops, name));
  if (bare) return `Write ${bare[1]}(${bare[2]}), with brackets.`;
  const usesX = formula.match(NAME)?.includes("x");
  for (const name of names) {
    const stem = name.match(/^(.+)x$/)?.[1];
    const isCall = Object.hasOwn(ops, stem);
    if (stem && (isCall || !usesX)) return `Did you mean ${isCall ? `${stem}(x)` : `${stem} * x`} for ${name}?`;
  }
  return names.length && !usesX ? "The formula does not use x, which is the variable of the plot." : null;
}

/** Return a line for the formula and each of its derivatives. Each has a gap wherever the formula has no value. */
async function evaluate(formula, values, x, signal) {
  const nodes = [
    { name: "x", op: "input" },
    ...Object.entries({ ...CONSTANTS, "f.one": 1 }).map(([name, value]) => ({ name, op: "constant", value })),
    ...Object.entries(values).map(([name, value]) => ({ name, op: "parameter", value })),
    { name: "f.0", expr: formula },
    { name: "f.real", op: "multiply", inputs: ["f.0", "f.one"] }, // turns a comparison into a number
    { name: "f.1", op: "grad", inputs: ["f.real", "x"] },
    { name: "f.2", op: "grad", inputs: ["f.1", "x"] },
  ];
  const body = { nodes, outputs: Object.keys(CURVES), inputs: { x }, batch: ["x"] };
  const reply = await call("evaluate", { body, signal });
  const isDefined = reply.values["f.real"].map(Number.isFinite);
  return Object.entries(CURVES).map(([node, name], k) => ({
    name,
    x,
    y: reply.values[node].map((y, point) => (isDefined[point] ? y : null)),
    line: { width: k ? 1.75 : 3 },
  }));
}

/** Return the position of a line's largest value if it towers over a neighbour or borders a gap, and otherwise -1. */
function findSpike({ y }) {
  const sizes = y.map((value) => (Number.isFinite(value) ? Math.abs(value) : 0));
  const top = sizes.indexOf(Math.max(...sizes));
  const neighbours = [sizes[top - 1], sizes[top + 1]].filter((size) => size !== undefined);
  return neighbours.some((size) => size < 0.8 * sizes[top]) ? top : -1;
}

/**
 * Return whether a line has a pole. A steep but smooth peak looks like one at first, so this looks far closer. There a
 * pole is still a spike and has grown, which the edge of a jump has not.
 */
async function hasPole(line, evaluateAt) {
  const top = findSpike(line);
  if (top < 0) return false;
  const step = line.x[1] - line.x[0];
  const close = await evaluateAt(grid(line.x[top] - step, line.x[top] + step));
  const closeTop = findSpike(close);
  return closeTop >= 0 && Math.abs(close.y[closeTop]) > 2 * Math.abs(line.y[top]);
}

/** Return a y axis that shows all of each line, but only most of one that has a pole. */
function yAxis(lines, poles) {
  const ends = lines.flatMap(({ y }, k) => {
    const sorted = y.filter(Number.isFinite).sort((a, b) => a - b);
    const cut = poles[k] ? Math.floor(0.1 * sorted.length) : 0;
    return sorted.length ? [sorted[cut], sorted.at(-1 - cut)] : [];
  });
  const [low, high] = [Math.min(...ends), Math.max(...ends)];
  const margin = (high - low) / 4;
  return poles.includes(true) && margin > 0 ? { range: [low - margin, high + margin] } : { autorange: true };
}

function createSlider(name, value, onChange) {
  const number = element("input", { type: "number", step: "any", value, ariaLabel: `Value of ${name}` });
  const range = element("input", { type: "range", step: 0.05, ariaLabel: name });
  function followNumber() {
    const reach = Math.max(SLIDER_REACH, Math.ceil(Math.abs(number.valueAsNumber || 0)));
    Object.assign(range, { min: -reach, max: reach, value: number.value });
  }
  range.oninput = () => {
    number.value = range.value;
    onChange();
  };
  number.oninput = () => {
    followNumber();
    onChange();
  };
  followNumber();
  return { number, control: div("slider", span("name", name), range, number) };
}

export function showPlayground(view, { signal, query }) {
  const input = (properties) => element("input", { ...properties, oninput: () => update() });
  const end = (key, value, ariaLabel) =>
    input({ type: "number", step: "any", value: query.get(key) ?? value, ariaLabel });
  const formula = input({ className: "formula", spellcheck: false, autocapitalize: "off", ariaLabel: "Formula" });
  const [fromInput, toInput] = [end("from", -4, "From"), end("to", 4, "To")];
  const controls = div("facts");
  const [mistake, status, note] = [errorMessage(), errorMessage(), hint()];
  const area = plotArea("large");
  const sliders = new Map(); // a slider keeps its value while its name is out of the formula
  let catalogue = null;
  let drawn = null;

  /** Show a slider for each of these names, and return their values. */
  function updateSliders(names) {
    for (const name of names) {
      if (!sliders.has(name)) sliders.set(name, createSlider(name, query.get(SLIDER_PREFIX + name) ?? 1, update));
    }
    const wanted = names.map((name) => sliders.get(name).control);
    // Replacing a slider with itself would interrupt a drag.
    if (wanted.length !== controls.children.length || wanted.some((control, k) => control !== controls.children[k])) {
      controls.replaceChildren(...wanted);
    }
    return Object.fromEntries(names.map((name) => [name, sliders.get(name).number.valueAsNumber || 0]));
  }

  /** Draw the curves, or return what is wrong with the input. */
  async function draw(text, values, from, to) {
    if (!text.trim()) return "Type a formula of x.";
    if (!(from < to)) return "The range of x must go from a lower number to a higher one.";
    const evaluateAt = (x) => evaluate(text, values, x, signal);
    const lines = await evaluateAt(grid(from, to));
    if (!lines[0].y.some(Number.isFinite)) return "The formula gives no single, finite number anywhere in this range.";
    const poles = await Promise.all(lines.map((line, k) => hasPole(line, async (x) => (await evaluateAt(x))[k])));
    await plot(area, lines, { x: { title: "x" }, y: yAxis(lines, poles) });
    const cut = lines.filter((_, k) => poles[k]).map(({ name }) => name);
    note.textContent = cut.length ? `Cut off near a pole: ${cut.join(", ")}.` : "";
    return "";
  }

  async function refresh() {
    catalogue ??= await call("ops", { signal });
    const text = formula.value.replace(LEFT_SIDE, "");
    const names = [...new Set(text.match(NAME))].filter((name) => !RESERVED.has(name));
    let problem = correction(text, names, { ...catalogue.ops, ...catalogue.aliases });
    const values = updateSliders(problem ? [] : names);
    const saved = Object.entries(values).map(([name, value]) => [SLIDER_PREFIX + name, value]);
    const state = { f: formula.value, from: fromInput.value, to: toInput.value, ...Object.fromEntries(saved) };
    if (signal.aborted) return;
    saveQuery(state);
    if (JSON.stringify(state) === drawn) return;
    try {
      problem ??= await draw(text, values, fromInput.valueAsNumber, toInput.valueAsNumber);
    } catch (error) {
      area.classList.add("stale");
      drawn = null;
      if (!(error.status < 429)) throw error; // The formula is not at fault, so the next refresh tries again.
      problem = error.message.replace(/^node 'f\.\w+': /, "").replace(/\bnode\b/g, "name");
    }
    mistake.textContent = problem;
    area.classList.toggle("stale", Boolean(problem));
    drawn = JSON.stringify(state);
  }

  function choose(example) {
    formula.value = example;
    update();
  }

  const update = poll(refresh, SECONDS_BETWEEN_RETRIES, status, signal);
  const examples = EXAMPLES.map((example) => button("quiet name", () => choose(example), example));
  formula.value = query.get("f") ?? EXAMPLES[0];
  setTitle("Playground");
  view.append(
    element("h1", {}, "Playground"),
    element(
      "section",
      { className: "card view" },
      div(
        "title",
        element("label", { className: "wide" }, span("name", "f(x) ="), formula),
        div("facts", "x from", fromInput, "to", toInput),
      ),
      div("facts", examples),
      controls,
      mistake,
      status,
      area,
      note,
      hint("The derivatives are exact, and come from the server. Any name but x, e, pi and π gets a slider."),
    ),
  );
}
