// Plotly, which is loaded when it is first needed, in the page's colours.

import { element } from "./dom.js";

let loaded;

function plotly() {
  loaded ??= new Promise((onload, onerror) =>
    document.head.append(element("script", { src: "static/plotly.min.js", onload, onerror })),
  );
  return loaded.then(() => Plotly);
}

export const plotArea = () => element("div", { className: "plot" });

/** Each line is `{name, x, y}` and any other of Plotly's settings. A gap stands for what is not finite. */
export async function plot(area, lines, { x = {}, y = {}, revision }) {
  const style = getComputedStyle(area);
  const colour = (name) => style.getPropertyValue(`--${name}`);
  const axis = { gridcolor: colour("line"), zerolinecolor: colour("muted"), automargin: true, exponentformat: "power" };
  const layout = {
    margin: { t: 8, r: 8, b: 8, l: 8 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: style.fontFamily, size: 12, color: colour("muted") },
    colorway: ["accent", "second", "third"].map(colour),
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    showlegend: lines.length > 1,
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card") },
    uirevision: revision,
    xaxis: { ...axis, ...x },
    yaxis: { ...axis, ...y },
  };
  const traces = lines.map((line) => ({
    mode: "lines",
    ...line,
    y: line.y.map((v) => (Number.isFinite(v) ? v : null)),
  }));
  await (await plotly()).react(area, traces, layout, { responsive: true, displayModeBar: false });
}

export async function clearPlots(view) {
  if (loaded) [...view.querySelectorAll(".plot")].forEach((await plotly()).purge);
}
