// The card that lists a session's parameters as they are now.

import { card, div, element, hint, matching, pager, render, searchField, span, table } from "./dom.js";
import { digitsOf, formatCount, formatNumber, formatShape } from "./format.js";

const PAGE_SIZE = 20;
const MAX_LISTED_VALUES = 4; // a larger parameter is shown as a histogram
const MAX_QUERY_LENGTH = 4000; // Proxies refuse a request line of about twice this.

function histogram({ histogram: counts, min, max }) {
  const highest = Math.max(...counts);
  const bars = counts.map((n) => element("i", { style: `height: ${n && Math.max(6, (100 * n) / highest)}%` }));
  const range = counts.length ? `${formatNumber(min)} to ${formatNumber(max)}` : "";
  return span("facts", span("bars", bars), span("hint", range));
}

function parameterRow(name, summary, dtype) {
  const size = summary.shape.reduce((a, b) => a * b, 1);
  const digits = size === 1 ? digitsOf(dtype) : digitsOf("float32");
  return [
    span("name", name),
    span("shape", formatShape(summary.shape)),
    [
      size <= MAX_LISTED_VALUES ? summary.first.map((x) => formatNumber(x, digits)).join(", ") : histogram(summary),
      summary.non_finite > 0 && span("badge failed", `${formatCount(summary.non_finite)} not finite`),
    ],
  ];
}

/** Split names into lists that each fit a URL. A letter of another script takes up to twelve characters there. */
function inQueries(names) {
  const queries = [];
  for (const name of names) {
    const longer = [...(queries.at(-1) ?? []), name];
    if (queries.length && encodeURIComponent(longer).length <= MAX_QUERY_LENGTH) queries.at(-1).push(name);
    else queries.push([name]);
  }
  return queries;
}

export function parametersCard(session, refreshNow) {
  const list = div("view");
  const search = searchField("Search parameters", refreshNow);
  const page = pager(PAGE_SIZE, refreshNow);
  let listed = null;

  async function refresh() {
    const { nodes, info } = session;
    const all = Object.keys(nodes).filter((name) => nodes[name].op === "parameter");
    const found = matching(all, search.value.trim());
    const [names, buttons] = page(found);
    const state = JSON.stringify([info.version, names, found.length]);
    if (state === listed) return;
    search.hidden = all.length <= PAGE_SIZE && !search.value;
    const replies = await Promise.all(inQueries(names).map((part) => session.read("/summaries", { names: part })));
    const summaries = new Map(replies.flatMap((reply) => Object.entries(reply.summaries)));
    const rows = names.map((name) => parameterRow(name, summaries.get(name), nodes[name].dtype));
    const none = hint(all.length ? "No parameter has that name." : "This graph has no parameters.");
    render(list, rows.length ? table(["Name", "Shape", "Values"], rows, () => false) : none, buttons);
    listed = state;
  }
  return { refresh, element: card("Parameters", search, list) };
}
