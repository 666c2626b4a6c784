// A formula of x, plotted with its first two derivatives.

import { call } from "./api.js";
import { element, hint, rounded, text } from "./dom.js";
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
const WORDS = new Set(["x", "e", "pi", "inf", "nan", "true", "false", "True", "False", "None", "null"]);
const NAME = /(?<![\p{L}\d_.'"])[\p{L}_][\p{L}\d_]*(?![\p{L}\d_]|\s*(\(|=[^=]))/gu;

function request(formula, values, x) {
  const nodes = [
    { name: "x", op: "input" },
    { name: "e", op: "constant", value: Math.E },
    ...Object.entries(values).map(([name, value]) => ({ name, op: "parameter", value })),
    { name: "f.0", expr: formula },
    { name: "f.real", op: "multiply", inputs: ["f.0", "f.one"] }, // a comparison is a number too
    { name: "f.one", op: "constant", value: 1 },
    { name: "f.1", op: "grad", inputs: ["f.real", "x"] },
    { name: "f.2", op: "grad", inputs: ["f.1", "x"] },
  ];
  return { nodes, outputs: Object.keys(CURVES), inputs: { x }, batch: ["x"] };
}

/** All of the values; or most, if a few near a pole would flatten the rest. */
function extent(lines) {
  const sorted = lines
    .flatMap(({ y }) => y)
    .filter(Number.isFinite)
    .sort((a, b) => a - b);
  const [low, high] = [0.04, 0.96].map((share) => sorted[Math.floor(share * sorted.length)]);
  const hasPole = high > low && sorted.at(-1) - sorted[0] > 8 * (high - low);
  return hasPole ? { range: [low - (high - low) / 2, high + (high - low) / 2] } : { autorange: true };
}

function slider(name, oninput) {
  const input = element("input", { type: "range", min: -5, max: 5, step: 0.05, value: 1 });
  const shown = text("loss", input.value);
  input.oninput = () => ((shown.textContent = rounded(input.value)), oninput());
  return { input, label: element("label", {}, text("name", name), input, shown) };
}

export function playground(view, { signal, query }) {
  const formula = element("input", { className: "formula", spellcheck: false, ariaLabel: "Formula" });
  const ends = [-4, 4].map((value, k) =>
    element("input", { type: "number", step: "any", value, ariaLabel: k ? "To" : "From" }),
  );
  const [status, controls, area] = [
    element("p", { className: "problem", role: "alert" }),
    element("div", { className: "facts" }),
    plotArea(),
  ];
  const sliders = new Map();
  let [isBusy, isStale] = [false, false];

  async function draw() {
    const names = [...new Set(formula.value.match(NAME))].filter((name) => !WORDS.has(name));
    for (const name of names) if (!sliders.has(name)) sliders.set(name, slider(name, update));
    const labels = names.map((name) => sliders.get(name).label);
    if (labels.length !== controls.children.length || labels.some((label, k) => label !== controls.children[k])) {
      controls.replaceChildren(...labels);
    }
    const [from, to] = ends.map((end) => end.valueAsNumber);
    if (!(from < to)) throw new Error("The range of x must go from a lower number to a higher one.");
    const x = Array.from({ length: POINTS }, (_, k) => from + ((to - from) * k) / (POINTS - 1));
    const given = Object.fromEntries(names.map((name) => [name, sliders.get(name).input.valueAsNumber]));
    const { values } = await call("evaluate", { method: "POST", body: request(formula.value, given, x), signal });
    const defined = values["f.real"].map(Number.isFinite);
    if (Array.isArray(values["f.real"][0])) throw new Error("The formula must give one number for each x.");
    if (!defined.includes(true)) throw new Error("The formula is not finite anywhere in this range.");
    const lines = Object.entries(CURVES).map(([node, name], k) => ({
      name,
      x,
      y: values[node].map((y, at) => (defined[at] ? y : null)),
      line: { width: k ? 1.75 : 3 },
    }));
    await plot(area, lines, { x: { title: { text: "x" } }, y: extent(lines) });
  }

  // One call at a time, and then one more if anything has changed meanwhile.
  async function update() {
    isStale = true;
    if (isBusy) return;
    for (isBusy = true; isStale && !signal.aborted;) {
      isStale = false;
      status.textContent = await draw().then(
        () => "",
        (error) => error.message.replace("node 'f.0': ", ""),
      );
    }
    area.classList.toggle("stale", Boolean(status.textContent));
    isBusy = false;
  }

  const choose = (example) => ((formula.value = example), update());
  const examples = EXAMPLES.map((example) =>
    element("button", { className: "quiet name", onclick: () => choose(example) }, example),
  );
  for (const input of [formula, ...ends]) input.oninput = update;
  formula.onchange = () => history.replaceState(null, "", `#/playground?${new URLSearchParams({ f: formula.value })}`);
  view.append(
    element("h1", {}, "Playground"),
    element(
      "section",
      { className: "card view playground" },
      element(
        "div",
        { className: "title" },
        element("label", { className: "wide" }, text("name", "f(x) ="), formula),
        element("label", {}, "x from", ends[0], "to", ends[1]),
      ),
      element("div", { className: "facts" }, examples),
      controls,
      status,
      area,
      hint("The derivatives are exact, and come from the server. Any name but x, e and pi gets a slider."),
    ),
  );
  choose(query.get("f") ?? EXAMPLES[0]);
}
