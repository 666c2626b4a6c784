// Presents the result of a search or of sampling, whether a job or the Fit page produced it.

import { div, hint, pager, render, span, table, warning } from "./dom.js";
import { countOf, flatten, formatCount, formatError, formatEstimate, formatNumber, labelElements } from "./format.js";

const PAGE_SIZE = 20;

/** Return the colour and the word for how a job or a fit stands. Only a result that raises no doubt is green. */
export function verdict({ status = "done", converged, undetermined, warnings }) {
  if (status !== "done") return [status, status];
  if (converged === false) return ["failed", "not converged"];
  if (undetermined?.length) return ["doubtful", "undetermined"];
  if (warnings?.length) return ["doubtful", countOf(warnings.length, "warning")];
  return ["done", converged ? "converged" : "done"];
}

export function verdictBadge(outcome) {
  const [colour, word] = verdict(outcome);
  return span(`badge ${colour}`, word);
}

/** Return a record for each element of a node, with its `label` and that element of each tensor in `fields`. */
function records(name, fields, groups) {
  const columns = Object.entries(fields).filter(([, tensor]) => tensor != null);
  const flat = columns.map(([key, tensor]) => [key, flatten(tensor)]);
  return labelElements(name, columns[0][1], groups).map((label, k) => ({
    label,
    ...Object.fromEntries(flat.map(([key, values]) => [key, values[k]])),
  }));
}

const levelColumns = ({ level }, format) =>
  ["low", "high"].map((key) => ({ key, title: `${formatNumber(100 * level)}% ${key}`, format: format(key) }));

function estimateColumns(result, digits) {
  const hasError = (row) => row.error > 0 && Number.isFinite(row.error);
  const estimate = (key) => (row) => formatEstimate(row[key], row.error, row.error === Infinity ? 4 : digits);
  const ifHasError = (format) => (row) => (hasError(row) ? format(row) : "");
  // A fit that is exact has errors of 0 too, but its elements are in the covariance.
  const free = new Set(result.covariance?.names);
  const isFixed = (row) => result.covariance && !row.isDerived && !free.has(row.label);
  const noError = (row) => (row.error !== 0 ? "undetermined" : isFixed(row) ? "fixed" : "0");
  const formatP = ({ p }) => (p >= 1e-15 ? formatNumber(p, 2) : p >= 0 ? "<1e-15" : "");
  return [
    { key: "value", title: "Estimate", format: estimate("value") },
    result.standard_errors && {
      key: "error",
      title: "Std. error",
      format: (row) => (hasError(row) ? formatError(row.error) : noError(row)),
    },
    ...(result.intervals ? levelColumns(result, (key) => ifHasError(estimate(key))) : []),
    result.p_values && { key: "p", title: "p", format: ifHasError(formatP) },
  ].filter(Boolean);
}

function estimates(result, digits) {
  const { parameters, standard_errors: errors, intervals, p_values, derived = {}, groups } = result;
  const fitted = Object.entries(parameters).flatMap(([name, value]) => {
    const [low, high] = intervals?.[name] ?? [];
    return records(name, { value, error: errors?.[name], low, high, p: p_values?.[name] }, groups);
  });
  const computed = Object.entries(derived).flatMap(([name, { value, standard_error: error, lower, upper }]) =>
    records(name, { value, error, low: lower, high: upper }).map((row) => ({ ...row, isDerived: true })),
  );
  // An element is NaN if no row of the data has its combination of labels.
  const rows = [...fitted.filter((row) => !(groups && Number.isNaN(row.value))), ...computed];
  return { title: "Parameter", columns: estimateColumns(result, digits), rows };
}

function marginals(result) {
  const rows = Object.entries(result.summary).flatMap(([name, marginal]) => {
    const [low, high] = result.intervals?.[name] ?? [];
    return records(name, { ...marginal, low, high }, result.groups);
  });
  const estimate = (key) => (row) => formatEstimate(row[key], row.sd);
  const quantile = (key, title) => ({ key, title, format: estimate(key) });
  const check = (key, title, decimals) => ({
    key,
    title,
    format: (row) => (Number.isNaN(row.r_hat) ? "" : row[key].toFixed(decimals)),
  });
  const [low, high] = result.intervals
    ? levelColumns(result, estimate)
    : [quantile("q05", "5%"), quantile("q95", "95%")];
  const spread = { key: "sd", title: "SD", format: (row) => formatError(row.sd) };
  const checks = [check("ess", "ESS", 0), check("r_hat", "R-hat", 3)];
  return {
    title: "Parameter",
    columns: [quantile("mean", "Mean"), spread, low, quantile("q50", "Median"), high, ...checks],
    rows,
  };
}

/** Return a result's main table as `{title, columns, rows}`. A column has a `title`, a `key` and a `format`. */
export const mainTable = (result, digits) => (result.summary ? marginals(result) : estimates(result, digits));

function otherTables({ multipliers, prediction }) {
  const column = (key, title) => ({ key, title, format: (row) => formatEstimate(row[key], row.error, 6) });
  const { value, standard_error: error, lower: low, upper: high, new_lower, new_upper } = prediction ?? {};
  return [
    multipliers && {
      title: "Constraint",
      columns: [column("value", "Multiplier")],
      rows: Object.entries(multipliers).flatMap(([name, value]) => records(name, { value })),
    },
    prediction && {
      title: "Prediction",
      columns: [
        column("value", "Value"),
        ...levelColumns(prediction, (key) => column(key).format),
        ...(new_lower == null ? [] : [column("new_lower", "New low"), column("new_upper", "New high")]),
      ],
      rows: records("row", { value, error, low, high, new_lower, new_upper }),
    },
  ].filter(Boolean);
}

function pagedTable({ title, columns, rows }) {
  const area = div("view");
  const page = pager(PAGE_SIZE, show);
  function show() {
    const [shown, buttons] = page(rows);
    const cells = shown.map((row) => [span("name", row.label), ...columns.map(({ format }) => format(row))]);
    render(area, table([title, ...columns.map((column) => column.title)], cells), buttons);
  }
  show();
  return area;
}

function statistics(result) {
  const isLeastSquares = result.rss != null && (result.method ?? "least squares") === "least squares";
  const measures = {
    loss: result.loss,
    violation: result.violation,
    "sum of squares": isLeastSquares ? result.rss : null,
    "degrees of freedom": result.dof,
    "residual SD": result.reduced_chi_squared == null ? result.residual_sd : null,
    "reduced χ²": result.reduced_chi_squared,
    "R²": isLeastSquares ? result.r_squared : null,
    "log-likelihood": result.log_likelihood,
    AIC: result.aic,
    BIC: result.bic,
    chains: result.chains,
    "draws per chain": result.draws_per_chain,
    divergences: result.divergences,
    "starts tried": result.start_losses?.length,
  };
  const shown = Object.entries(measures).filter(([, value]) => value != null);
  const format = (value) =>
    Number.isInteger(value) && Math.abs(value) < 1e9 ? formatCount(value) : formatNumber(value, 6);
  return div(
    "measures",
    shown.map(([name, value]) => span("", span("hint", `${name} `), span("figure", format(value)))),
  );
}

/** Return the elements that show a result: first each reason to doubt it, then its tables and its statistics. */
export function resultElements(result, digits) {
  const { converged, reason, warnings = [], deprecations = [], flat_priors: flat } = result;
  return [
    !converged && reason && warning(`Not converged: ${reason}. These values are only the best that were found.`),
    ...[...warnings, ...deprecations].map((text) => warning(text)),
    ...[mainTable(result, digits), ...otherTables(result)].map(pagedTable),
    statistics(result),
    converged && reason && hint(`The search ended because ${reason}.`),
    flat?.length > 0 && hint(`These have no prior, and so a flat one: ${flat.join(", ")}.`),
  ].filter(Boolean);
}
