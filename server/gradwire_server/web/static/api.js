// Calls to the server, with a key where it needs one.

const KEY = "gradwire.key";
const dialog = document.querySelector("dialog");
const forget = document.querySelector("#forget");
let asking = null;

forget.hidden = !sessionStorage.getItem(KEY);
forget.onclick = () => {
  sessionStorage.removeItem(KEY);
  location.reload();
};
dialog.oncancel = (event) => event.preventDefault();

/** Calls that are refused together share one question. */
function askForKey(wasWrong) {
  asking ??= new Promise((resolve) => {
    const field = dialog.querySelector("input");
    dialog.querySelector(".problem").textContent = wasWrong ? "That key is not one of this server's." : "";
    dialog.onclose = () => {
      sessionStorage.setItem(KEY, field.value.trim());
      [field.value, forget.hidden, asking] = ["", false, null];
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

export async function call(path, { method = "GET", body, signal } = {}) {
  const key = sessionStorage.getItem(KEY);
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const reply = await fetch(`v1/${path}`, { method, headers, signal, body: body && JSON.stringify(body) }).catch(
    (error) => {
      throw signal?.aborted ? error : new Error("The server does not answer.");
    },
  );
  if (reply.status === 401) {
    if (key === sessionStorage.getItem(KEY)) await askForKey(Boolean(key));
    return call(path, { method, body, signal });
  }
  const content = await (reply.headers.get("Content-Type")?.includes("json") ? reply.json() : reply.text());
  if (!reply.ok) throw new Error(content.detail ?? `The server answered ${reply.status}.`);
  return content;
}

/** Runs `work` now and then until the view is left, and shows in `status` why it last failed. */
export async function poll(work, seconds, status, signal) {
  while (!signal.aborted) {
    try {
      if (!document.hidden) await work();
      status.textContent = "";
    } catch (error) {
      status.textContent = error.message;
    }
    await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
  }
}
