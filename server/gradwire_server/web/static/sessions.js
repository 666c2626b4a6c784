// The list of sessions.

import { call, poll } from "./api.js";
import { card, count, element, hint, table, text } from "./dom.js";

const EXAMPLE = `curl ${location.origin}/v1/sessions -d '{"id": "first", "nodes": [
  {"name": "w", "op": "parameter", "value": [1, 2]},
  {"name": "loss", "expr": "sum(w^2)"}]}'`;

function listing({ sessions, next }) {
  if (!sessions.length) {
    const playground = element("a", { href: "#/playground" }, "playground");
    return [card("No sessions yet", hint("Open one, or try the ", playground, "."), element("pre", {}, EXAMPLE))];
  }
  const rows = sessions.map((session) => [
    element("a", { href: `#/sessions/${session.id}`, className: "name" }, session.id),
    session.job ? text("badge running", "job running") : text("badge", "idle"),
    count(session.steps),
    count(session.version),
    session.dtype,
    session.durable ? "stored" : "in memory",
    (session.models ?? []).join(", "),
  ]);
  const headers = ["Session", "State", "Steps ", "Version ", "Type", "Kept", "Models"];
  const more = next ? [element("a", { href: `#/sessions?after=${next}` }, "Next page")] : [];
  return [element("section", { className: "card" }, table(headers, rows)), ...more];
}

export function sessions(view, { signal, query }) {
  const [status, list] = [element("p", { className: "problem", role: "alert" }), element("div", { className: "view" })];
  view.append(element("h1", {}, "Sessions"), status, list);
  let shown;
  const refresh = async () => {
    const page = await call(`sessions?after=${encodeURIComponent(query.get("after") ?? "")}`, { signal });
    if (shown !== (shown = JSON.stringify(page))) list.replaceChildren(...listing(page));
  };
  poll(refresh, 2, status, signal);
}
