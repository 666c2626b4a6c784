// The view of one session. It polls the session's description, and each card follows that at its own pace.

import { call, poll } from "./api.js";
import { div, element, errorMessage, link, render, setTitle, span, warning } from "./dom.js";
import { countOf, formatCount, formatNumber } from "./format.js";
import { graphCard } from "./graph.js";
import { jobCard } from "./job.js";
import { parametersCard } from "./parameters.js";
import { clearPlots } from "./plots.js";

const POLL_SECONDS = 0.5;
const SECONDS_BETWEEN_DETAILS = 2;
const SKIP_ALL_NODES = 2 ** 31;

async function optimizerBadges({ optimizer, optimizers }, read) {
  const describe = async ([name, { kind, lr, schedule, groups }]) => {
    const rate = schedule ? (await read("/learning_rate", name && { optimizer: name })).lr : lr;
    const details = [
      kind,
      `lr ${formatNumber(rate)}`,
      schedule && "scheduled",
      groups && countOf(groups.length, "group"),
    ];
    return `${name && `${name}: `}${details.filter(Boolean).join(", ")}`;
  };
  return Promise.all(Object.entries({ ...(optimizer && { "": optimizer }), ...optimizers }).map(describe));
}

async function sessionBadges(info, read) {
  return [
    info.dtype,
    countOf(info.steps, "step"),
    `version ${formatCount(info.version)}`,
    ...(await optimizerBadges(info, read)),
    !info.durable && "in memory",
    info.ttl && `deleted when unused for ${formatCount(info.ttl)} s`,
    info.models && `UM-Bridge: ${info.models.join(", ")}`,
  ]
    .filter(Boolean)
    .map((fact) => span("badge", fact));
}

/**
 * Fill `area` with the cards of one session, until `signal` aborts. Each card gets `session`, which has the latest
 * `info`, the `nodes`, and a `revision` that changes whenever the graph may have.
 */
function showCards(area, session, query, signal) {
  const follow = (card, seconds) => {
    const status = errorMessage();
    card.element.append(status);
    return poll(card.refresh, seconds, status, signal);
  };
  const job = jobCard(session, () => wake.job());
  const graph = graphCard(session, query, () => wake.graph());
  const parameters = parametersCard(session, () => wake.parameters());
  const wake = {
    job: follow(job, POLL_SECONDS),
    graph: follow(graph, SECONDS_BETWEEN_DETAILS),
    parameters: follow(parameters, SECONDS_BETWEEN_DETAILS),
  };
  area.append(div("view", job.element, parameters.element), graph.element);
}

export function showSession(view, { id, query, signal }) {
  const path = `sessions/${encodeURIComponent(id)}`;
  const read = (route, options) => call(path + route, { query: { keep_alive: false, ...options }, signal });
  const status = errorMessage();
  const [badges, notices, cards] = [div("facts"), div("view"), div("split")];
  setTitle(id);
  view.append(div("title", element("h1", { className: "name" }, id), badges), status, notices, cards);

  let session = null;
  let controller = null; // stops the cards
  let notice = null;
  let nodesReadAt = 0;

  function close(reason) {
    controller.abort();
    clearPlots(cards);
    cards.replaceChildren();
    session = null;
    notice = reason;
  }

  async function refresh() {
    let info;
    try {
      info = await read("", { skip: SKIP_ALL_NODES });
    } catch (error) {
      if (error.code !== "unknown_session") throw error;
      if (session) close("This session has been deleted, or belongs to another key.");
      render(badges);
      return render(
        notices,
        warning(notice ?? `There is no session “${id}”.`, " ", link("#/sessions", "All sessions")),
      );
    }
    const replaced = `At ${new Date().toLocaleTimeString()} another session took this id. This is the new one.`;
    if (session && info.created !== session.info.created) close(replaced);
    else if (!session && notice) notice = replaced;

    const revision = info.job ?? info.version; // A job cannot change the graph.
    const isDue = performance.now() > nodesReadAt + 1000 * SECONDS_BETWEEN_DETAILS;
    if (!session || (revision !== session.revision && isDue)) {
      const { nodes } = await read("");
      nodesReadAt = performance.now();
      if (session) Object.assign(session, { nodes, revision });
      else {
        session = { path, read, info, nodes, revision };
        controller = new AbortController();
        showCards(cards, session, query, AbortSignal.any([signal, controller.signal]));
      }
    }
    session.info = info;
    render(
      notices,
      [notice, ...(info.warnings ?? [])].filter(Boolean).map((text) => warning(text)),
    );
    render(badges, await sessionBadges(info, read));
  }
  poll(refresh, POLL_SECONDS, status, signal);
}
