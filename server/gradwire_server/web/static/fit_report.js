// The Fit page's report: the estimates, the plots, the downloads, and the same call for curl and Python.

import { curlModelCall, pythonModelCall } from "./calls.js";
import { button, card, codeBlock, div, element, hint, span } from "./dom.js";
import { countOf, flatten, formatNumber, labelElements } from "./format.js";
import { lineColour, plot, plotArea, plotImage } from "./plots.js";
import { mainTable, resultElements, verdictBadge } from "./results.js";

const MAX_DRAWN_POINTS = 5000;
const MAX_HISTOGRAMS = 12;

// Plots

/** Return every so many points of each series, since a browser cannot draw a million. */
function thin({ series }) {
  const every = Math.ceil(series.reduce((count, { x }) => count + x.length, 0) / MAX_DRAWN_POINTS);
  const some = (values) => values?.filter((_, k) => k % every === 0);
  const thinned = series.map((one) => ({
    ...one,
    ...Object.fromEntries(["x", "observed", "fitted", "sigma"].map((key) => [key, some(one[key])])),
  }));
  return { every, series: thinned };
}

function curveLines({ label, x, observed, sigma, curve_x, curve, lower, upper }, k) {
  const color = lineColour(k);
  const drawn = { x: curve_x, legendgroup: k, showlegend: false, hoverinfo: "skip" };
  return [
    { ...drawn, y: lower, line: { width: 0 } },
    { ...drawn, y: upper, line: { width: 0 }, fill: "tonexty", fillcolor: lineColour(k, "30") },
    { ...drawn, y: curve, line: { color } },
    {
      name: label,
      x,
      y: observed,
      mode: "markers",
      marker: { color },
      legendgroup: k,
      error_y: sigma && { array: sigma, color, width: 0, thickness: 1 },
    },
  ];
}

function residualLine({ label, x, observed, fitted, sigma }, k) {
  const y = observed.map((value, row) => (value - fitted[row]) / (sigma?.[row] ?? 1));
  return { name: label, x, y, mode: "markers", marker: { color: lineColour(k) }, showlegend: false };
}

function curveCard({ plot: figure, level, summary }) {
  const { every, series } = thin(figure);
  const [curves, residuals] = [plotArea("medium"), plotArea("small")];
  // A logarithmic axis would hide a control at zero.
  const isLogarithmic = figure.is_logarithmic && series.every(({ x }) => x.every((value) => value > 0));
  const x = { title: figure.x_title, type: isLogarithmic ? "log" : "linear", zeroline: false };
  const shared = { x, hovermode: "closest", margin: { t: 8, r: 8, b: 8, l: 64 } };
  const band = `${formatNumber(100 * level)}% ${summary ? "credible" : "confidence"} band`;
  const notes = `The shading is the curve's ${band}.${every > 1 ? ` One row in ${every} is drawn.` : ""}`;
  async function draw() {
    await plot(curves, series.flatMap(curveLines), { ...shared, y: { title: figure.y_title, zeroline: false } });
    await plot(residuals, series.map(residualLine), {
      ...shared,
      y: { title: series[0].sigma ? "residual / SD" : "residual" },
    });
  }
  return { element: card("Curve and residuals", curves, residuals, hint(notes)), draw, curves };
}

/** Return each element's name, with its draws in each chain. */
function drawsByElement({ draws, groups }) {
  return Object.entries(draws).flatMap(([name, chains]) => {
    const flat = chains.map((chain) => chain.map(flatten));
    const labels = labelElements(name, chains[0][0], Object.hasOwn(groups, name) ? groups[name] : []);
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

function seriesCsv({ x_title, series }, titles, columnsOf) {
  const rows = series.flatMap((one) => {
    const columns = columnsOf(one).map(flatten);
    return columns[0].map((_, k) => [one.label, ...columns.map((column) => column[k])]);
  });
  return toCsv([["group", x_title, ...titles], ...rows]);
}

function drawsCsv(result) {
  const elements = drawsByElement(result);
  const rows = elements[0][1].flatMap((chain, n) =>
    chain.map((_, k) => [n + 1, k + 1, ...elements.map(([, chains]) => chains[n][k])]),
  );
  return toCsv([["chain", "draw", ...elements.map(([label]) => label)], ...rows]);
}

function downloadButtons(result, curves) {
  const residuals = ({ x, observed, fitted }) => [x, observed, fitted, observed.map((y, k) => y - fitted[k])];
  const band = ({ curve_x, curve, lower, upper }) => [curve_x, curve, lower, upper];
  const files = {
    "estimates.csv": () => estimatesCsv(result),
    "residuals.csv": curves && (() => seriesCsv(result.plot, ["observed", "fitted", "residual"], residuals)),
    "curve.csv": curves && (() => seriesCsv(result.plot, ["curve", "lower", "upper"], band)),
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
  const columns = Object.values(result.columns).join(", ");
  const summary = `${result.method ?? "posterior"} on ${countOf(result.rows, "row")} of ${columns}`;
  const heading = div("facts", verdictBadge(result), span("", summary));
  const estimates = card("Result", heading, resultElements(result), downloadButtons(result, curve?.curves));
  const calls = card(
    "The same call",
    hint(`In a shell${source.text ? "" : ", in the file's folder"}:`),
    codeBlock(curlModelCall(route, repeatable, source)),
    hint("In Python:"),
    codeBlock(pythonModelCall(route, repeatable, source)),
  );
  area.replaceChildren(...[div("split", estimates, curve?.element), posterior?.element, calls].filter(Boolean));
  await curve?.draw();
  await posterior?.draw();
}
