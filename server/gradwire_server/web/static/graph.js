// The card that draws a session's graph, or the part around one node, and lists its nodes.

import { button, card, div, hint, matching, pager, render, saveQuery, searchField, span, table } from "./dom.js";
import { formatCount, formatShape } from "./format.js";

const MAX_NODES_DRAWN_WHOLE = 60;
const PAGE_SIZE = 10;
const MIN_SCALE = 0.7; // A wider drawing scrolls, and does not shrink past reading.
const MAX_SCALE = 1.1;
const LABEL_MARGIN = 8;

/** The server sizes a box for a monospaced font. Text in a script that the font lacks can be wider, and is squeezed. */
function fitLabels(svg) {
  for (const box of svg.querySelectorAll(".node")) {
    const width = box.querySelector("path").getBBox().width - LABEL_MARGIN;
    for (const text of box.querySelectorAll("text")) {
      if (text.getComputedTextLength() <= width) continue;
      text.setAttribute("textLength", width);
      text.setAttribute("lengthAdjust", "spacingAndGlyphs");
    }
  }
}

export function graphCard(session, query, refreshNow) {
  const [caption, drawing, list] = [div("title"), div("graph"), div("view")];
  const search = searchField("Search nodes", listNodes);
  const page = pager(PAGE_SIZE, listNodes);
  let chosen = query.get("node");
  let drawn = {};
  drawing.tabIndex = 0;

  function choose(name) {
    chosen = name;
    saveQuery(name ? { node: name } : {});
    refreshNow();
    caption.scrollIntoView({ block: "nearest" });
  }

  function listNodes() {
    const [names, buttons] = page(matching(Object.keys(session.nodes), search.value.trim()));
    const rows = names.map((name) => {
      const { op, dtype, shape, symbolic_shape } = session.nodes[name];
      return [
        button("link name", () => choose(name), name),
        op,
        span("shape", dtype + formatShape(symbolic_shape ?? shape)),
      ];
    });
    render(
      list,
      rows.length ? table(["Node", "Op", "Type"], rows, () => false) : hint("No node has that name."),
      buttons,
    );
  }

  function show(source, around) {
    const svg = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;
    svg.style.minWidth = `${MIN_SCALE * svg.viewBox.baseVal.width}px`;
    svg.style.width = `${MAX_SCALE * svg.viewBox.baseVal.width}px`;
    drawing.replaceChildren(svg);
    fitLabels(svg);
    for (const box of svg.querySelectorAll(".node")) {
      const name = box.querySelector("title").textContent;
      if (Object.hasOwn(session.nodes, name)) box.onclick = () => choose(name);
      if (name !== around) continue;
      const [inner, outer] = [box, drawing].map((part) => part.getBoundingClientRect());
      const centre = (start, end) => (inner[start] + inner[end] - outer[start] - outer[end]) / 2;
      drawing.scrollBy(centre("left", "right"), centre("top", "bottom"));
    }
  }

  async function refresh() {
    const { nodes, revision } = session;
    const names = Object.keys(nodes);
    const isSmall = names.length <= MAX_NODES_DRAWN_WHOLE;
    const around = Object.hasOwn(nodes, chosen) ? chosen : isSmall ? null : names.at(-1);
    if (drawn.revision === revision && drawn.around === around) return;
    listNodes();
    const part = around ? { around } : {};
    // A layout is slow and the source is not, so the source shows whether a layout is needed.
    const source = await session.read("/graph", { format: "dot", ...part });
    if (source !== drawn.source) show(await session.read("/graph", { format: "svg", ...part }), around);
    const total = formatCount(names.length);
    render(
      caption,
      around && hint("Around ", span("name", around), `, one of ${total} nodes. Choose a box or a name to move.`),
      around && isSmall && button("quiet", () => choose(null), "Whole graph"),
    );
    drawn = { revision, around, source };
  }
  return { refresh, element: card("Graph", caption, drawing, search, list) };
}
