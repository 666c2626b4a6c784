// Draws plots in the page's colours. Plotly is large, so it is loaded only when it is first needed.

import { div, element } from "./dom.js";

const COLOURS = ["accent", "second", "third", "fourth", "fifth", "sixth"];
let loading = null;

function loadPlotly() {
  loading ??= new Promise((onload, reject) => {
    function onerror() {
      loading = null;
      reject(new Error("The plotting library could not be loaded."));
    }
    document.head.append(element("script", { src: "static/plotly.min.js", onload, onerror }));
  });
  return loading.then(() => Plotly);
}

const pageColour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

/** Return the colour of the `index`th line. `alpha` is two hexadecimal digits. */
export const lineColour = (index, alpha = "") => pageColour(COLOURS[index % COLOURS.length]) + alpha;

/** Return the settings of the `index`th set of points. Once the colours have run out, the symbol changes. */
export const markerStyle = (index) => ({
  mode: "markers",
  marker: { color: lineColour(index), symbol: index < COLOURS.length ? "circle" : "diamond-open" },
});

/** Plotly reads some HTML in names and titles. */
const asText = (text) => text?.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

export const plotArea = (className = "") => div(`plot ${className}`);

/**
 * Draw lines, each `{name, x, y}` with any other settings of a Plotly trace. A value that is not finite leaves a gap.
 * `x` and `y` are the axes' settings, where `title` is text. The user's zoom is kept while `revision` stays the same.
 */
export async function plot(area, lines, { x = {}, y = {}, revision, ...settings }) {
  const axis = ({ title, ...own }) => ({
    gridcolor: pageColour("line"),
    zerolinecolor: pageColour("muted"),
    automargin: true,
    exponentformat: "power",
    title: { text: asText(title), standoff: 10 },
    ...own,
  });
  const entries = lines.filter((line) => line.showlegend !== false).length;
  const layout = {
    margin: { t: 8, r: 8, b: 8, l: 8 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(area).fontFamily, size: 12, color: pageColour("muted") },
    colorway: COLOURS.map(pageColour),
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    showlegend: entries > 1,
    hovermode: "x unified",
    hoverlabel: { bgcolor: pageColour("card") },
    uirevision: revision,
    xaxis: axis(x),
    yaxis: axis(y),
    ...settings,
  };
  const traces = lines.map((line) => ({
    mode: "lines",
    ...line,
    name: asText(line.name),
    y: line.y?.map((v) => (Number.isFinite(v) ? v : null)),
  }));
  const plotly = await loadPlotly();
  await plotly.react(area, traces, layout, { responsive: true, displayModeBar: false });
}

/** Return a plot as SVG. */
export async function plotImage(area) {
  const url = await (await loadPlotly()).toImage(area, { format: "svg", width: 800, height: 500 });
  return decodeURIComponent(url.slice(url.indexOf(",") + 1));
}

/** Release the plots inside an element that is about to be emptied. */
export function clearPlots(parent) {
  for (const area of parent.querySelectorAll(".plot")) globalThis.Plotly?.purge(area);
}
