// The card that shows a session's jobs: the progress and the curves of one, and its result.

import { call } from "./api.js";
import { button, card, div, element, errorMessage, hint, render, span, warning } from "./dom.js";
import { countOf, digitsOf, formatCount, formatNumber } from "./format.js";
import { clearPlots, lineColour, plot, plotArea } from "./plots.js";
import { resultElements, verdict, verdictBadge } from "./results.js";

const MAX_LINEAR_RATIO = 20; // values that span more than this factor get a logarithmic axis
const MAX_RISE = 4; // in first losses, which leaves room for the noise of small batches
const MAX_TICKS = 6;
const STEP_NOUNS = { train: "step", sample: "draw" }; // These kinds know their total. A search has only a limit.

function valueAxis(title, lines) {
  const values = lines.flatMap(({ y }) => y).filter(Number.isFinite);
  const lowest = Math.min(...values.filter((value) => value !== 0)); // A loss may end at exactly 0.
  const highest = Math.max(...values);
  if (!(lowest > 0 && highest > MAX_LINEAR_RATIO * lowest)) return { title, type: "linear" };
  const decades = Math.log10(highest) - Math.log10(lowest);
  return { title, type: "log", dtick: [1, 2, 5, 10, 20, 50, 100, 200].find((n) => decades <= n * MAX_TICKS) };
}

/** Return the lines of the loss, or of the metric `name`. */
function curveLines(name, { history, validation }, best) {
  const line = (title, points) => ({
    name: title,
    x: points.map((point) => point.step),
    y: points.map((point) => (name ? point.metrics?.[name] : point.loss)),
    mode: points.length > 1 ? "lines" : "markers",
  });
  const marker = { size: 11, symbol: "diamond", color: lineColour(2) };
  const lines = [
    line("training", history),
    line("validation", validation),
    { ...line("best", best ? [best] : []), marker },
  ];
  return lines.filter(({ x }) => x.length);
}

function describeProgress({ kind, progress: { steps, total } }) {
  const noun = STEP_NOUNS[kind];
  return `${kind}, ${noun ? `${noun} ${formatCount(steps)} of ${formatCount(total)}` : countOf(steps, "iteration")}`;
}

function describePoint({ loss, metrics }) {
  const figures = Object.entries({ loss, ...metrics }).map(([name, value]) => `${name} ${formatNumber(value)}`);
  return figures.join(", ");
}

/** Return a warning if training ended with a loss far above the one that it began with. */
function trainingWarnings({ history = [] } = {}) {
  const [first, last] = [history[0]?.loss, history.at(-1)?.loss];
  const rise = `The loss rose from ${formatNumber(first)} to ${formatNumber(last)}; try a lower learning rate.`;
  return last - first > MAX_RISE * Math.abs(first) ? [rise] : [];
}

function trainingNotes({ status, progress: { validation }, result }) {
  const { best, stopped_early, steps } = result ?? {};
  return [
    ...trainingWarnings(result).map((text) => warning(text)),
    stopped_early &&
      hint(`Stopped early at step ${formatCount(steps)}, since the validation score no longer improved.`),
    best && hint(`Best at step ${formatCount(best.step)}: validation ${describePoint(best)}.`),
    best && status === "done" && hint("The job left the parameters of that step, unless its restore_best was false."),
    validation && hint(`At step ${formatCount(validation.step)}: validation ${describePoint(validation)}.`),
  ];
}

export function jobCard(session, refreshNow) {
  const menu = element("select", { ariaLabel: "Job", hidden: true, onchange: choose });
  const cancelButton = Object.assign(button("danger", cancel, "Cancel"), { hidden: true });
  const progressBar = element("progress", { hidden: true, ariaLabel: "Progress" });
  const [heading, notes, outcome, curves] = [div("facts"), div("view"), div("view"), div("view")];
  const cancelStatus = errorMessage();
  let jobs = [];
  let listed = null; // the state of the session for which `jobs` was read
  let chosenId = null; // null follows the latest job
  let shown = null;
  let isDrawn = false;
  let observed = []; // the server keeps a history only for training, so a search's losses are sampled here

  function choose() {
    chosenId = menu.selectedIndex ? menu.value : null;
    refreshNow();
  }

  async function cancel() {
    Object.assign(cancelButton, { ariaDisabled: true, textContent: "Cancelling…" });
    cancelStatus.textContent = "";
    try {
      await call(`${session.path}/jobs/${shown.id}`, { method: "DELETE" });
      refreshNow();
    } catch (error) {
      cancelStatus.textContent = `The job was not cancelled: ${error.message}`;
    }
    Object.assign(cancelButton, { ariaDisabled: false, textContent: "Cancel" });
  }

  function listJobs(selectedId) {
    const option = (job, k) => {
      const title = `${k ? "Earlier" : "Latest"}: ${describeProgress(job)} (${verdict(job)[1]})`;
      return element("option", { value: job.id, key: job.id }, job.status === "running" ? "Latest: running" : title);
    };
    render(menu, jobs.map(option));
    menu.hidden = jobs.length < 2;
    if (menu.value !== selectedId) menu.value = selectedId;
  }

  async function readCurves({ id, kind, result, progress: { steps, loss } }) {
    if (kind === "train") return result ?? session.read(`/jobs/${id}/history`);
    if (loss != null && steps !== observed.at(-1)?.step) observed.push({ step: steps, loss });
    return { history: observed.length > 1 ? observed : [], validation: [] };
  }

  async function drawCurves(job) {
    const points = await readCurves(job);
    const names = points.history.length ? ["", ...Object.keys(points.history[0].metrics ?? {})] : [];
    for (const [k, name] of names.entries()) {
      const area = curves.children[k] ?? curves.appendChild(plotArea(k ? "small" : ""));
      const lines = curveLines(name, points, job.result?.best);
      const x = { title: STEP_NOUNS[job.kind] ?? "iteration" };
      await plot(area, lines, { x, y: valueAxis(name || "loss", lines), revision: job.id });
    }
  }

  function show(job) {
    const { status, progress, result } = job;
    if (job.id !== shown?.id) {
      observed = [];
      cancelStatus.textContent = "";
      clearPlots(curves);
      curves.replaceChildren();
    }
    shown = job;
    isDrawn = false;
    cancelButton.hidden = status !== "running";
    progressBar.hidden = status !== "running" || !STEP_NOUNS[job.kind];
    Object.assign(progressBar, { max: progress.total, value: progress.steps });
    const loss = progress.loss != null && span("figure", `loss ${formatNumber(progress.loss)}`);
    render(
      heading,
      verdictBadge({ warnings: trainingWarnings(result), ...result, status }),
      span("", describeProgress(job)),
      loss,
    );
    const hasTable = result?.parameters || result?.summary;
    outcome.replaceChildren(...(hasTable ? resultElements(result, digitsOf(session.info.dtype)) : []));
  }

  async function refresh() {
    const { version, job: runningId } = session.info;
    const state = runningId ?? version;
    if (state !== listed || (!runningId && jobs[0]?.status === "running")) ({ jobs } = await session.read("/jobs"));
    listed = state;
    const id = jobs.some((job) => job.id === chosenId) ? chosenId : jobs[0]?.id;
    if (!id) return render(notes, hint("This session has run no job."));
    listJobs(id);
    if (id !== shown?.id || shown.status === "running") show(await session.read(`/jobs/${id}`));
    const isOutdated = shown.result?.parameters && version > shown.version;
    render(
      notes,
      shown.error && errorMessage(shown.error.detail),
      shown.waiting && warning(`Waiting ${shown.waiting}`),
      isOutdated && hint("The session has changed since this job, so its parameters may differ from this result."),
      trainingNotes(shown),
    );
    if (!isDrawn) await drawCurves(shown);
    isDrawn = true;
  }
  const title = div("title", heading, cancelButton);
  return { refresh, element: card("Job", menu, title, cancelStatus, progressBar, notes, outcome, curves) };
}
