// Shows the view that the address names.

import { element } from "./dom.js";
import { playground } from "./playground.js";
import { clearPlots } from "./plots.js";
import { session } from "./session.js";
import { sessions } from "./sessions.js";

const main = document.querySelector("main");
let leaving;

function show() {
  leaving?.abort();
  leaving = new AbortController();
  const [path, query] = location.hash.split("?");
  const [, section = "sessions", id] = path.split("/");
  for (const link of document.querySelectorAll("nav a"))
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  const view = element("div", { className: "view" });
  if (main.firstChild) clearPlots(main.firstChild);
  main.replaceChildren(view);
  const options = { signal: leaving.signal, query: new URLSearchParams(query), id };
  (section === "playground" ? playground : id ? session : sessions)(view, options);
}

addEventListener("hashchange", show);
show();
