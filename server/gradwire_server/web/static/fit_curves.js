// The card that draws a model's curves with their bands, and its residuals, in a pair of plots for each response.

import { card, hint } from "./dom.js";
import { formatNumber } from "./format.js";
import { lineColour, markerStyle, plot, plotArea } from "./plots.js";

const MAX_POINTS = 5000;
const MAX_GROUPS = 12;
const GOLDEN_RATIO = (1 + Math.sqrt(5)) / 2;
const LARGE_OFFSET = 100; // in ranges of the axis

/** Return a share of each series' rows. They are spread by the golden ratio, since every nth may follow a pattern. */
function thin(series, share) {
  return series.map((one) => {
    const isPerRow = (values) => Array.isArray(values) && values.length === one.x.length;
    const some = (values) => (isPerRow(values) ? values.filter((_, k) => (k * GOLDEN_RATIO) % 1 < share) : values);
    return Object.fromEntries(Object.entries(one).map(([key, values]) => [key, some(values)]));
  });
}

/** Return the horizontal axis, and where on it a value goes. On a logarithmic one, 0 goes a decade below the rest. */
function horizontalAxis({ x_title: title, is_logarithmic }, series) {
  const values = series.flatMap(({ x }) => x);
  const [lowest, highest] = [Math.min(...values), Math.max(...values)];
  if (!is_logarithmic) {
    const exponentformat = Math.abs(highest) > LARGE_OFFSET * (highest - lowest) ? "none" : "power";
    return { axis: { title, zeroline: false, exponentformat, nticks: 6 }, place: (x) => x };
  }
  const first = Math.floor(Math.log10(Math.min(...values.filter((x) => x > 0)))) - (lowest === 0);
  const tickvals = Array.from({ length: Math.ceil(Math.log10(highest)) - first + 1 }, (_, k) => 10 ** (first + k));
  const ticktext = tickvals.map((value, k) => (k || lowest ? formatNumber(value) : "0"));
  return { axis: { title, type: "log", tickvals, ticktext }, place: (x) => Math.max(x, tickvals[0]) };
}

function curveLines({ label, x, observed, sigma, curve_x, curve, lower, upper }, k, place) {
  const color = lineColour(k);
  const drawn = { x: curve_x.map(place), legendgroup: k, showlegend: false, hoverinfo: "skip" };
  const error_y = sigma && { array: sigma, color, width: 0, thickness: 1 };
  return [
    { ...drawn, y: lower, line: { width: 0 } },
    { ...drawn, y: upper, line: { width: 0 }, fill: "tonexty", fillcolor: lineColour(k, "30") },
    { ...drawn, y: curve, line: { color } },
    { name: label, x: x.map(place), y: observed, ...markerStyle(k), legendgroup: k, error_y },
  ];
}

function residualLine({ label, x, observed, fitted, sigma }, k, place) {
  const y = observed.map((value, row) => (value - fitted[row]) / (sigma?.[row] ?? 1));
  return { name: label, x: x.map(place), y, ...markerStyle(k), showlegend: false };
}

function responsePanel(figure, response, all) {
  const first = all.slice(0, MAX_GROUPS);
  const share = MAX_POINTS / first.reduce((count, { x }) => count + x.length, 0);
  const series = thin(first, share);
  const { axis, place } = horizontalAxis(figure, series);
  const [curves, residuals] = [plotArea(series.length > 4 ? "large" : "medium"), plotArea("small")];
  const shared = { x: axis, hovermode: "closest", margin: { t: 8, r: 8, b: 8, l: 64 } };
  async function draw() {
    const lines = series.flatMap((one, k) => curveLines(one, k, place));
    await plot(curves, lines, { ...shared, y: { title: response, zeroline: false } });
    const points = series.map((one, k) => residualLine(one, k, place));
    await plot(residuals, points, { ...shared, y: { title: series[0].sigma ? "residual / SD" : "residual" } });
  }
  const notes = hint(
    share < 1 && `An even sample of ${formatNumber(100 * share, 2)}% of the rows is drawn. `,
    all.length > first.length && `The first ${first.length} of ${all.length} groups are drawn.`,
  );
  return { elements: [curves, residuals, notes], draw };
}

/** Return the card's `element`, a function to `draw` it once it is in the page, and its first plot, `curves`. */
export function curveCard({ plot: figure, level, summary }) {
  const byResponse = [...Map.groupBy(figure.series, ({ response }) => response)];
  const panels = byResponse.map(([response, series]) => responsePanel(figure, response, series));
  const band = `${formatNumber(100 * level)}% ${summary ? "credible" : "confidence"} band`;
  const note = hint(`Any shading is the fitted value's ${band}. Options can change the horizontal axis.`);
  const elements = panels.flatMap((panel) => panel.elements);
  const draw = () => Promise.all(panels.map((panel) => panel.draw()));
  return { element: card("Curve and residuals", elements, note), draw, curves: elements[0] };
}
