// The view that lists the sessions, and introduces gradwire while there are none.

import { call, poll } from "./api.js";
import { curlCall } from "./calls.js";
import * as dom from "./dom.js";
import { formatCount } from "./format.js";

const { button, card, copyableCode, div, element, hint, link, span } = dom;
const POLL_SECONDS = 2;
const PAGE_SIZE = 50;
const EXAMPLE = `{"id": "first", "nodes": [
  {"name": "w", "op": "parameter", "value": [1, 2]},
  {"name": "loss", "expr": "sum(w^2)"}]}`;

function welcome(openExample) {
  const paragraph = (...children) => element("p", {}, ...children);
  const start = (href, title, text) =>
    element("a", { href, className: "card start" }, element("b", {}, title), hint(text));
  return [
    card(
      "Welcome",
      paragraph(
        "gradwire is automatic differentiation as a service. Send it a model from any language, and it returns exact ",
        "values and derivatives, fits the model to data, or trains it.",
      ),
    ),
    div(
      "columns",
      start("#/fit", "Fit a model to data", "Drop a CSV file or a workbook, type a formula, and read the report."),
      start("#/playground", "Plot derivatives", "Type a function of x, and see it with its first two derivatives."),
      start("docs", "Try the API", "Every route has a short example that runs."),
    ),
    card(
      "No sessions yet",
      paragraph(
        "A session keeps a graph of named nodes on the server, with its parameters, its data and its jobs. Each one ",
        "is listed here. This call opens one, and the next asks for a gradient:",
      ),
      copyableCode(`${curlCall("sessions", EXAMPLE)}\n${curlCall("sessions/first/backward", '{"of": "loss"}')}`),
      div("", button("", openExample, "Open this session")),
    ),
  ];
}

function sessionTable(sessions) {
  const rows = sessions.map((session) => [
    link(`#/sessions/${session.id}`, span("name", session.id)),
    session.job ? span("badge running", "job running") : span("badge", "idle"),
    formatCount(session.steps),
    formatCount(session.version),
    session.dtype,
    session.durable ? "stored" : "in memory",
    session.created && new Date(1000 * session.created).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }),
    (session.models ?? []).join(", "),
  ]);
  const headers = ["Session", "State", "Steps", "Version", "Type", "Kept", "Opened", "Models"];
  return dom.table(headers, rows, (column) => column === 2 || column === 3);
}

export function showSessions(view, { signal, query }) {
  const status = dom.errorMessage();
  const exampleStatus = dom.errorMessage();
  const list = div("view");
  const search = dom.searchField("Search sessions", () => goTo(""));
  search.value = query.get("search") ?? "";
  let after = query.get("after") ?? "";
  dom.setTitle("Sessions");
  view.append(div("title", element("h1", {}, "Sessions"), search), status, list, exampleStatus);

  function goTo(cursor) {
    after = cursor;
    dom.saveQuery({ search: search.value, after });
    refreshNow();
  }

  async function openExample() {
    try {
      await call("sessions", { body: JSON.parse(EXAMPLE), signal });
      location.hash = "#/sessions/first";
    } catch (error) {
      exampleStatus.textContent = error.message;
    }
  }

  async function refresh() {
    const text = search.value.trim();
    const page = await call("sessions", { query: { after, search: text, limit: PAGE_SIZE }, signal });
    const { sessions, total, offset, previous, next } = page;
    search.hidden = !total && !search.value && search !== document.activeElement;
    if (!total) return dom.render(list, text ? hint(`No session's id contains “${text}”.`) : welcome(openExample));
    if (offset === total) return goTo(previous); // The page lies past the last session.
    const turn = (cursor) => (cursor == null ? null : () => goTo(cursor));
    const buttons = dom.pageButtons({ first: offset, count: sessions.length, total }, turn(previous), turn(next));
    dom.render(list, element("section", { className: "card view" }, buttons, sessionTable(sessions)));
  }
  const refreshNow = poll(refresh, POLL_SECONDS, status, signal);
}
