// Calls the server's API, and asks the user for a key if the server wants one.

import { KEY_ITEM, storedKey } from "./key.js";

const READ_TIMEOUT_SECONDS = 30;
const dialog = document.querySelector("dialog");
const forgetButton = document.querySelector("#forget");
let pendingPrompt = null;

forgetButton.hidden = !storedKey();
forgetButton.onclick = () => {
  sessionStorage.removeItem(KEY_ITEM);
  location.reload();
};
dialog.oncancel = (event) => event.preventDefault();

/** Resolve once the user has entered a key. Calls that fail at the same time share one dialog. */
function askForKey(lastKeyWasWrong) {
  pendingPrompt ??= new Promise((resolve) => {
    const field = dialog.querySelector("input");
    dialog.querySelector(".problem").textContent = lastKeyWasWrong ? "That key is not one of this server's." : "";
    dialog.onclose = () => {
      sessionStorage.setItem(KEY_ITEM, field.value.trim());
      field.value = "";
      forgetButton.hidden = false;
      pendingPrompt = null;
      resolve();
    };
    dialog.showModal();
  });
  return pendingPrompt;
}

/**
 * Return the reply to a request under `/v1`, as JSON or as text. With a body, the method is POST. A failure throws an
 * error that a user can read, with the problem's `status` and `code`.
 */
export async function call(path, options = {}) {
  const { body, method = body ? "POST" : "GET", query, signal } = options;
  const key = storedKey();
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const url = `v1/${path}${query ? `?${new URLSearchParams(query)}` : ""}`;
  const signals = [signal, method === "GET" && AbortSignal.timeout(1000 * READ_TIMEOUT_SECONDS)].filter(Boolean);
  let reply, content;
  try {
    reply = await fetch(url, { method, headers, signal: AbortSignal.any(signals), body: body && JSON.stringify(body) });
    content = await (reply.headers.get("Content-Type")?.includes("json") ? reply.json() : reply.text());
  } catch (error) {
    throw signal?.aborted ? error : new Error("The server does not answer.");
  }
  if (reply.status === 401) {
    if (key === storedKey()) await askForKey(Boolean(key));
    return call(path, options);
  }
  if (reply.ok) return content;
  const error = new Error(content.detail ?? `The server answered ${reply.status}.`);
  throw Object.assign(error, { status: reply.status, code: content.code });
}

/**
 * Call `refresh` every so many `seconds` until `signal` aborts, and show its latest error in `status`. The result is a
 * function that asks for a refresh at once. Two never overlap, so an older reply cannot overwrite a newer one.
 */
export function poll(refresh, seconds, status, signal) {
  let isDue = false;
  let wake;
  async function run() {
    while (!signal.aborted) {
      isDue = false;
      let message = "";
      try {
        if (!document.hidden) await refresh();
      } catch (error) {
        message = `${error.message.replace(/\.?$/, ".")} Trying again.`;
      }
      if (status.textContent !== message) status.textContent = message;
      if (!isDue) await new Promise((resolve) => setTimeout((wake = resolve), 1000 * seconds));
    }
  }
  function refreshNow() {
    isDue = true;
    wake?.();
  }
  document.addEventListener("visibilitychange", refreshNow, { signal });
  queueMicrotask(run);
  return refreshNow;
}
