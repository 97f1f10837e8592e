// @ts-check
// Requests to the agent. The token is kept for this tab only, and is never in a URL.

import { byId, element } from "./view.js";

/** @typedef {[string, string][]} Parameters */

/** @type {Promise<void> | undefined} */
let login;

/**
 * Shows the form in place of the page until it is sent.
 * @param {boolean} wasRefused
 * @returns {Promise<void>}
 */
function askForToken(wasRefused) {
  byId("main").hidden = true;
  byId("login").hidden = false;
  byId("refused").hidden = !wasRefused;
  byId("token").focus();
  return new Promise((resolve) => {
    byId("login").onsubmit = (event) => {
      event.preventDefault();
      // A header cannot hold what is left out here, and neither does a token.
      sessionStorage.setItem("token", byId("token").value.replace(/[^ -~]/g, "").trim());
      byId("token").value = "";
      login = undefined;
      resolve();
    };
  });
}

/**
 * @param {string} path
 * @param {Parameters} parameters
 * @param {AbortSignal} [signal]
 * @returns {Promise<Response>}
 */
export async function get(path, parameters, signal) {
  for (;;) {
    const token = sessionStorage.getItem("token");
    if (token !== null) {
      const headers = { Authorization: `Bearer ${token}` };
      const response = await fetch(`api/${path}?${new URLSearchParams(parameters)}`, { headers, signal })
        .catch((error) => { throw signal?.aborted ? error : new Error("The agent does not answer."); });
      if (response.status !== 401) {
        byId("login").hidden = true;
        byId("main").hidden = false;
        if (!response.ok) throw new Error(await response.text());
        return response;
      }
      if (token !== sessionStorage.getItem("token")) continue;
    }
    await (login ??= askForToken(token !== null));
  }
}

/**
 * @param {string} path
 * @param {Parameters} parameters
 * @param {string} name What the file is saved as.
 */
export async function save(path, parameters, name) {
  const link = /** @type {HTMLAnchorElement} */ (element("a", ""));
  // As plain bytes, so that nothing in it can run as a part of this site.
  const bytes = await (await get(path, parameters)).arrayBuffer();
  link.href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60e3);
}

/**
 * @param {import("./view.js").Period} period
 * @returns {Parameters}
 */
export const range = ({ start, end }) => [
  ["since", new Date(start).toISOString()],
  ["until", new Date(end).toISOString()],
];
