// The Fit page: its form, which takes a table and a model, and sends them to be fitted or sampled.

import { call } from "./api.js";
import * as dom from "./dom.js";
import { countOf } from "./format.js";
import { readOptions } from "./fit_options.js";
import { showReport } from "./fit_report.js";
import { clearPlots } from "./plots.js";

const { button, card, div, element, errorMessage, field, hint, select, span, warning } = dom;
const MAX_FILE_BYTES = 100 << 20; // A larger file would stall the page while it is encoded.
const SAVED_FORM = "gradwire.fit";
const EXAMPLE = {
  name: "made-up example",
  text: `time,group,signal
0,control,10.7
0,treated,9.1
1,control,8.3
1,treated,6.3
2,control,6.5
2,treated,4.2
3,control,4.8
3,treated,2.7
4,control,4.2
4,treated,3.0
6,control,3.1
6,treated,0.6
8,control,1.9
8,treated,0.1
`,
};
const EXAMPLE_MODEL = "signal ~ a * exp(-k[group] * time)\nratio = k['treated'] / k['control']";

// The table outlasts a visit to another view. It has a `name`, and its `text`, or a `file` with any chosen `sheet`.
// After a reload, a file has only its name.
const savedName = JSON.parse(sessionStorage.getItem(SAVED_FORM))?.source ?? EXAMPLE.name;
let shown = null; // the latest report with the request that gave it, which outlasts a visit too
let source = savedName === EXAMPLE.name ? EXAMPLE : { name: savedName };

function encodeFile(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(new Blob([file]));
  });
}

function dataOf({ text, file }) {
  if (text === undefined && file === undefined) throw new Error("Choose the file again, since a reload drops it.");
  return text ?? { file };
}

function previewElements({ columns, rows, warnings }, insert) {
  const headers = columns.map(({ name }) => button("link name", () => insert(name), name));
  const cells = columns[0].cells.map((_, row) => columns.map((column) => column.cells[row]));
  return [
    hint(`${source.name}: ${countOf(rows, "row")}. Choose a column to put it into the model.`),
    ...warnings.map((text) => warning(text)),
    div(
      "compact",
      dom.table(headers, cells, (column) => columns[column].is_numeric),
    ),
  ];
}

function optionFields() {
  const text = (name, placeholder) => element("input", { name, placeholder, spellcheck: false, autocapitalize: "off" });
  const menu = (name, options) => select({ name }, Object.entries(options));
  return [
    field("Starting values", text("start", "a = 10, k = 0.5")),
    field("Fixed values", text("fixed", "c = 0")),
    field("Bounds", text("bounds", "k > 0, 0 < f < 1")),
    field("Standard deviation of the response", text("sigma", "a column, a formula or a number")),
    field("Intervals of a fit", menu("intervals", { "": "Wald", profile: "profile likelihood" })),
    field(
      "Header",
      menu("header", { "": "as the file shows", true: "the table has one", false: "the table has none" }),
    ),
    field("Decimal mark", menu("decimal", { "": "as the file shows", ".": "point", ",": "comma" })),
    field("Cells that stand for a missing value", text("na", "n.d. -999")),
    field("Column to plot along", text("axis", "chosen for you")),
    field("Further options, as JSON", text("further", '{"level": 0.9}')),
    field("Options of the sampler, as JSON", text("sampler", '{"draws": 2000}')),
  ];
}

export function showFit(view, { signal }) {
  const picker = element("input", { type: "file", hidden: true, onchange: () => openFile(picker.files[0]) });
  const chooseButton = button("", () => picker.click(), "Choose a file");
  const sheet = element("select", { name: "sheet", onchange: chooseSheet });
  const sheetField = Object.assign(field("Sheet", sheet), { hidden: true });
  const model = element("textarea", {
    name: "formula",
    rows: 4,
    spellcheck: false,
    ariaLabel: "Model",
    required: true,
  });
  const options = element("details", {}, element("summary", {}, "Options"), div("columns", optionFields()));
  const [preview, report] = [div("view"), div("view")];
  const [status, progress] = [errorMessage(), element("span", { className: "hint", role: "status" })];
  const stale = Object.assign(warning("The data or the model has changed since this result."), { hidden: true });
  const stopButton = Object.assign(
    button("danger", () => running.abort(), "Stop"),
    { hidden: true },
  );
  const submit = (value, className, title) => element("button", { value, className }, title);
  const form = element(
    "form",
    {
      className: "split",
      oninput: onChange,
      onsubmit: (event) => (event.preventDefault(), run(event.submitter?.value)),
    },
    card(
      "Data",
      div(
        "drop",
        hint("Drop a CSV file or a workbook here."),
        picker,
        chooseButton,
        button("quiet", useExample, "Example"),
      ),
      sheetField,
      preview,
    ),
    card(
      "Model",
      model,
      hint(
        "Write a column, ~, and a formula or a distribution, as in ",
        span("name", "y ~ a * x + b"),
        " or ",
        span("name", "count ~ poisson(exp(a + b * x))"),
        ". Any name that is no column is a parameter, and needs no starting value.",
      ),
      options,
      div("facts", submit("fit", "", "Fit"), submit("sample", "quiet", "Sample the posterior"), stopButton, progress),
      status,
    ),
  );
  let running = null; // aborts the fit that is under way
  let previewing = null;
  let latestFile = null;

  const formValues = () => Object.fromEntries(new FormData(form));

  function onChange() {
    sessionStorage.setItem(SAVED_FORM, JSON.stringify({ ...formValues(), sheet: undefined, source: source.name }));
    stale.hidden = !shown || (shown.source === source && shown.values === JSON.stringify(formValues()));
    report.classList.toggle("stale", !stale.hidden);
  }

  function insert(name) {
    model.setRangeText(name, model.selectionStart, model.selectionEnd, "end");
    model.focus();
    onChange();
  }

  async function loadPreview() {
    previewing?.abort();
    const own = AbortSignal.any([signal, (previewing = new AbortController()).signal]);
    preview.replaceChildren(hint("Reading…"));
    try {
      const { sheet: name = source.sheet, header, charset } = readOptions(formValues());
      const table = await call("preview", {
        body: { data: dataOf(source), sheet: name, header, charset },
        signal: own,
      });
      sheet.replaceChildren(...(table.sheets ?? []).map((name) => new Option(name, name, false, name === table.sheet)));
      sheetField.hidden = sheet.length < 2;
      preview.replaceChildren(...previewElements(table, insert));
      const [x, y] = table.columns.filter((column) => column.is_numeric).map((column) => column.name);
      model.placeholder = `${y ?? "y"} ~ a + b * ${x ?? "x"}`;
    } catch (error) {
      if (own.aborted) return;
      preview.replaceChildren(
        errorMessage(`${source.name}: ${error.message}`),
        div("", button("quiet", loadPreview, "Try again")),
      );
    }
    onChange();
  }

  function chooseSheet() {
    source.sheet = sheet.value;
    loadPreview();
  }

  function useSource(chosen) {
    running?.abort();
    if (source === EXAMPLE && model.value === EXAMPLE_MODEL) model.value = "";
    source = chosen;
    sheet.replaceChildren();
    sheetField.hidden = true;
    picker.value = status.textContent = "";
    onChange();
  }

  function useExample() {
    useSource(EXAMPLE);
    form.reset();
    model.value = EXAMPLE_MODEL;
    loadPreview();
  }

  async function openFile(file) {
    if (!file) return;
    try {
      if (file.size > MAX_FILE_BYTES) throw new Error(`${file.name} is over 100 MB; send it from Python or a shell.`);
      latestFile = file;
      const encoded = await encodeFile(file);
      if (latestFile !== file) return;
      useSource({ name: file.name, file: encoded });
      await loadPreview();
    } catch (error) {
      status.textContent = error.message;
    }
  }

  async function showResult() {
    clearPlots(report);
    await showReport(report, shown.result, shown);
  }

  async function run(route = "fit") {
    running?.abort();
    const controller = (running = new AbortController());
    const [values, data] = [formValues(), source];
    status.textContent = "";
    progress.textContent = route === "fit" ? "Fitting…" : "Sampling…";
    stopButton.hidden = false;
    try {
      const fields = { formula: values.formula, ...readOptions({ sheet: data.sheet, ...values }, route) };
      const body = {
        ...fields,
        data: dataOf(data),
        plot: values.axis.trim() || true,
        ...(route === "sample" && { return_draws: true }),
      };
      const result = await call(route, { body, signal: AbortSignal.any([signal, controller.signal]) });
      shown = { result, route, fields, source: data, values: JSON.stringify(values) };
      onChange();
      await showResult();
      report.scrollIntoView({ block: "nearest", behavior: "smooth" });
    } catch (error) {
      const remedy = error.message.endsWith("is not a number")
        ? ". If it means a missing value, say so under Options."
        : "";
      if (!controller.signal.aborted) status.textContent = error.message + remedy;
    }
    if (running !== controller) return;
    if (document.activeElement === stopButton) model.focus();
    progress.textContent = "";
    stopButton.hidden = true;
  }

  // A file that is dropped anywhere else would make the browser leave the page.
  const onDrag = (event) => event.dataTransfer.types.includes("Files") && event.preventDefault();
  addEventListener("dragover", onDrag, { signal });
  addEventListener("drop", (event) => (onDrag(event), openFile(event.dataTransfer.files[0])), { signal });
  model.onkeydown = (event) => void (event.key === "Enter" && (event.ctrlKey || event.metaKey) && form.requestSubmit());
  form.elements.header.onchange = loadPreview;

  const saved = JSON.parse(sessionStorage.getItem(SAVED_FORM)) ?? { formula: EXAMPLE_MODEL };
  for (const control of form.elements) if (Object.hasOwn(saved, control.name)) control.value = saved[control.name];
  options.open = [...options.querySelectorAll("[name]")].some((control) => control.value);
  dom.setTitle("Fit");
  view.append(element("h1", {}, "Fit"), form, stale, report);
  if (shown) showResult().catch((error) => (status.textContent = error.message));
  loadPreview();
}
