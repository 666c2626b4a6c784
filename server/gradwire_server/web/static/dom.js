// Builds and updates elements. No HTML is ever parsed from a string, so a user's text stays text.

import { formatCount } from "./format.js";

const present = (children) => children.flat(2).filter((child) => child != null && child !== false && child !== "");

/** Create an element. Children that are null, undefined or false are left out. */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...present(children));
  return node;
}

/**
 * Give `parent` these children, by changing the ones that it has. Those keep their focus, selection and scroll position.
 * A child is matched by its `key` if it has one, and otherwise by its order. It may have no handler but `onclick`.
 */
export function render(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const identity = (node) => `${node.nodeName} ${node.key ?? ""}`;
  const unused = Map.groupBy(parent.childNodes, identity);
  const nodes = wanted.map((node) => patch(unused.get(identity(node))?.shift(), node));
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patch(old, node) {
  if (!old) return node;
  if (node instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  old.onclick = node.onclick;
  render(old, [...node.childNodes]);
  return old;
}

export const span = (className, ...children) => element("span", { className }, ...children);

export const div = (className, ...children) => element("div", { className }, ...children);

export const link = (href, ...children) => element("a", { href }, ...children);

export const hint = (...children) => element("p", { className: "hint" }, ...children);

export const button = (className, onclick, ...children) =>
  element("button", { type: "button", className, onclick }, ...children);

export const errorMessage = (message) => element("p", { className: "problem", role: "alert" }, message);

export const warning = (...children) => element("p", { className: "warning", role: "status" }, ...children);

export const card = (title, ...children) =>
  element("section", { className: "card view" }, element("h2", {}, title), ...children);

/** Browsers offer the clipboard only over HTTPS or on localhost. Elsewhere the button just selects the text. */
export function copyableCode(text) {
  function copy({ target }) {
    getSelection().selectAllChildren(target.previousSibling);
    navigator.clipboard?.writeText(text).catch(() => {});
  }
  return div("code", element("pre", {}, text), button("quiet", copy, "Copy"));
}

export const field = (title, ...controls) => element("label", { className: "field" }, span("hint", title), ...controls);

export const searchField = (ariaLabel, oninput) =>
  element("input", { type: "search", ariaLabel, placeholder: ariaLabel, spellcheck: false, oninput });

/** Create a menu from pairs of a value and its title. */
export const select = (properties, options) =>
  element(
    "select",
    properties,
    options.map(([value, title]) => element("option", { value }, title)),
  );

/** Create a table. `isNumeric` says which columns are aligned as numbers. A row's first cell identifies it. */
export function table(headers, rows, isNumeric = (column) => column > 0) {
  function row(tag, contents) {
    const cells = contents.map((content, k) => element(tag, { className: isNumeric(k) ? "number" : "" }, content));
    return element("tr", { key: cells[0].textContent }, cells);
  }
  const body = element(
    "tbody",
    {},
    rows.map((contents) => row("td", contents)),
  );
  const whole = element("table", {}, element("thead", {}, row("th", headers)), body);
  return element("div", { className: "scroll", tabIndex: 0, key: "table" }, whole);
}

/** Create a line such as "21–40 of 300" with buttons. A button with no action is disabled, but keeps the focus. */
export function pageButtons({ first, count, total }, onPrevious, onNext) {
  const turn = (title, action) => Object.assign(button("quiet", action, title), { ariaDisabled: !action });
  const [from, to, all] = [first + 1, first + count, total].map(formatCount);
  const range = span("hint", count ? `${from}–${to} of ${all}` : `${all} in all`);
  const buttons = (onPrevious || onNext) && [turn("Previous", onPrevious), turn("Next", onNext)];
  return element("div", { className: "facts pager", key: "pager" }, range, buttons);
}

/** Return a function that cuts the current page from a list. It gives the items, and the buttons that turn the page. */
export function pager(size, onTurn) {
  let first = 0;
  let lastTotal = 0;
  return (items) => {
    if (items.length !== lastTotal) first = 0;
    lastTotal = items.length;
    const turn = (offset) => () => {
      first += offset;
      onTurn();
    };
    const shown = items.slice(first, first + size);
    const range = { first, count: shown.length, total: items.length };
    const [previous, next] = [first > 0 ? turn(-size) : null, first + size < items.length ? turn(size) : null];
    return [shown, items.length > size && pageButtons(range, previous, next)];
  };
}

export const matching = (names, search) => names.filter((name) => name.toLowerCase().includes(search.toLowerCase()));

export function setTitle(title) {
  document.title = `${title} · gradwire`;
}

/** Keep a view's state in the URL, so that a reload or a link restores it. */
export function saveQuery(query) {
  const [path] = location.hash.split("?");
  try {
    history.replaceState(null, "", `${path || "#/"}?${new URLSearchParams(query)}`);
  } catch {
    // Firefox and Safari refuse this many times a second, as while a slider is dragged. A later call catches up.
  }
}
