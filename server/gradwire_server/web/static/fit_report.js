// The Fit page's report: the estimates, the plots, the downloads, and the same call for curl and Python.

import { curlModelCall, pythonModelCall } from "./calls.js";
import { button, card, copyableCode, div, element, hint, span } from "./dom.js";
import { countOf, flatten, labelElements } from "./format.js";
import { curveCard } from "./fit_curves.js";
import { plot, plotArea, plotImage } from "./plots.js";
import { mainTable, resultElements, verdictBadge } from "./results.js";

const MAX_HISTOGRAMS = 12;

/** Return each element's name, with its draws in each chain. */
function drawsByElement({ draws, groups }) {
  return Object.entries(draws).flatMap(([name, chains]) => {
    const flat = chains.map((chain) => chain.map(flatten));
    const labels = labelElements(name, chains[0][0], groups);
    return labels.map((label, k) => [label, flat.map((chain) => chain.map((draw) => draw[k]))]);
  });
}

function posteriorCard(result) {
  const elements = drawsByElement(result).filter(([, chains]) => Number.isFinite(chains[0][0]));
  const areas = elements.slice(0, MAX_HISTOGRAMS).map(() => plotArea("small"));
  const rest = elements.length > areas.length ? ` The first ${areas.length} of ${elements.length} are shown.` : "";
  async function draw() {
    for (const [k, area] of areas.entries()) {
      const [title, chains] = elements[k];
      const bars = chains.map((x, n) => ({
        type: "histogram",
        x,
        name: `chain ${n + 1}`,
        opacity: 0.4,
        nbinsx: 40,
        bingroup: 1,
      }));
      await plot(area, bars, { x: { title }, y: { visible: false }, barmode: "overlay", showlegend: false });
    }
  }
  return {
    element: card("Posterior", div("columns", areas), hint(`Each colour is a chain. They should agree.${rest}`)),
    draw,
  };
}

// Downloads

/** A spreadsheet would run text that begins like a formula, so such text gets a leading apostrophe. */
function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  return `"${value.replace(/^[-+=@\t\r]/, "'$&").replaceAll('"', '""')}"`;
}

/** The byte order mark tells Excel that the text is UTF-8. */
const toCsv = (rows) => `\ufeff${rows.map((row) => `${row.map(csvCell).join(",")}\r\n`).join("")}`;

function estimatesCsv(result) {
  const { title, columns, rows } = mainTable(result);
  const cells = rows.map((row) => [row.label, ...columns.map(({ key }) => row[key])]);
  return toCsv([[title, ...columns.map((column) => column.title)], ...cells]);
}

function curveCsv({ plot: { x_title, series } }) {
  const rows = series.flatMap(({ label, curve_x, curve, lower, upper }) =>
    curve_x.map((x, k) => [label, ...[x, curve[k], lower[k], upper[k]].map(Number)]),
  );
  return toCsv([["group", x_title, "curve", "lower", "upper"], ...rows]);
}

/** Rows are numbered from 1 among the table's rows, including those that were left out. */
function residualsCsv({ plot: { series }, rows: used, dropped_rows }) {
  const dropped = new Set(flatten(dropped_rows));
  const numbers = Array.from({ length: used + dropped.size }, (_, k) => k + 1).filter((n) => !dropped.has(n - 1));
  const rows = series.flatMap(({ response, rows: positions, observed, fitted }) =>
    positions.map((at, k) => [numbers[at], response, ...[observed[k], fitted[k], observed[k] - fitted[k]].map(Number)]),
  );
  return toCsv([["row", "response", "observed", "fitted", "residual"], ...rows.sort(([a], [b]) => a - b)]);
}

function drawsCsv(result) {
  const elements = drawsByElement(result);
  const rows = elements[0][1].flatMap((chain, n) =>
    chain.map((_, k) => [n + 1, k + 1, ...elements.map(([, chains]) => chains[n][k])]),
  );
  return toCsv([["chain", "draw", ...elements.map(([label]) => label)], ...rows]);
}

function downloadButtons(result, curves) {
  const files = {
    "estimates.csv": () => estimatesCsv(result),
    "residuals.csv": curves && (() => residualsCsv(result)),
    "curve.csv": curves && (() => curveCsv(result)),
    "draws.csv": result.draws && (() => drawsCsv(result)),
    "plot.svg": curves && (() => plotImage(curves)),
    "report.json": () => JSON.stringify(result),
  };
  async function save(name) {
    const href = URL.createObjectURL(new Blob([await files[name]()]));
    element("a", { href, download: name }).click();
    URL.revokeObjectURL(href);
  }
  const names = Object.keys(files).filter((name) => files[name]);
  return div(
    "facts",
    span("hint", "Download"),
    names.map((name) => button("quiet", () => save(name), name)),
  );
}

// The whole report

/** Fill `area` with a report. `route`, `fields` and `source` are those of the call that gave it. */
export async function showReport(area, result, { route, fields, source }) {
  const curve = result.plot.series.length ? curveCard(result) : null;
  const posterior = result.draws && posteriorCard(result);
  const repeatable = { ...fields, ...(posterior && { seed: result.seed }) };
  const origin = [source.name, fields.sheet && `sheet ${fields.sheet}`].filter(Boolean).join(", ");
  const summary = `${result.method ?? "posterior"} on ${countOf(result.rows, "row")} of ${origin}`;
  const heading = div("facts", verdictBadge(result), span("", summary));
  const estimates = card("Result", heading, resultElements(result), downloadButtons(result, curve?.curves));
  const calls = card(
    "The same call",
    hint(`In a shell${source.text ? "" : ", in the file's folder"}:`),
    copyableCode(curlModelCall(route, repeatable, source)),
    hint("In Python:"),
    copyableCode(pythonModelCall(route, repeatable, source)),
  );
  area.replaceChildren(...[div("split", estimates, curve?.element), posterior?.element, calls].filter(Boolean));
  await curve?.draw();
  await posterior?.draw();
}
