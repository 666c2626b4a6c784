// The router: shows the view that the URL's fragment names, such as `#/sessions/ID`.

import { div } from "./dom.js";
import { showFit } from "./fit.js";
import { showPlayground } from "./playground.js";
import { clearPlots } from "./plots.js";
import { showSession } from "./session.js";
import { showSessions } from "./sessions.js";

const VIEWS = { sessions: showSessions, fit: showFit, playground: showPlayground };
const main = document.querySelector("main");
let viewController; // aborts the current view's calls when the user leaves it

function route() {
  viewController?.abort();
  viewController = new AbortController();
  const [path, ...query] = location.hash.split("?");
  const [, name, id] = path.split("/");
  const section = Object.hasOwn(VIEWS, name) ? name : "sessions";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  const view = div("view");
  clearPlots(main);
  main.replaceChildren(view);
  const show = section === "sessions" && id ? showSession : VIEWS[section];
  show(view, { signal: viewController.signal, query: new URLSearchParams(query.join("?")), id });
}

addEventListener("hashchange", () => {
  route();
  main.focus({ preventScroll: true }); // The link that had the focus may be gone.
});
route();
