// @ts-check
// The list of slow calls that triggers caught.

import { byId, clock, duration, element, percent, swatch } from "./view.js";

/**
 * @typedef {object} Capture
 * @property {string} id
 * @property {string} trigger
 * @property {number} time
 * @property {number} duration_ns
 * @property {number} pid
 * @property {number} tid
 * @property {string} comm
 * @property {string} workload
 * @property {number} samples
 * @property {number} traced_ns
 * @property {{state: string, name: string, callers: string[], ns: number}[]} breakdown
 */

const AT_FIRST = 25;

/** @type {(state: string) => string} */
const colour = (state) => `var(--${["running", "blocked", "runnable", "throttled"].includes(state) ? state : "rest"})`;

/**
 * @param {Capture} capture
 * @param {(file: string) => void} download
 * @returns {HTMLElement}
 */
function entry(capture, download) {
  const { breakdown, duration_ns: whole } = capture;
  const bar = element("span", "bar", ...breakdown.map(({ state, name, ns }) => {
    const part = element("span", "");
    Object.assign(part.style, { width: `${(100 * ns) / whole}%`, background: colour(state) });
    part.title = `${name}: ${duration(ns)}`;
    return part;
  }));
  const buttons = [["↓ Perfetto", "pftrace"], ["↓ pprof", "pb.gz"]].map(([text, extension]) => {
    const button = element("button", "", text);
    button.onclick = () => download(`${capture.id}.${extension}`);
    return button;
  });
  const summary = element("summary", "",
    element("span", "quiet", clock(capture.time)),
    element("b", "", duration(whole)),
    element("span", "name code", capture.trigger),
    element("span", "name", capture.workload),
    bar,
    element("span", "row", ...buttons));
  const facts = [`Thread ${capture.comm} (${capture.tid}) of process ${capture.pid}`, `${capture.samples} samples`];
  if (capture.traced_ns) facts.push(`hardware trace of ${duration(capture.traced_ns)}`);
  const rows = breakdown.map(({ state, name, callers, ns }) => element("tr", "",
    element("td", "figure", duration(ns)),
    element("td", "figure", percent(ns / whole)),
    element("td", "state", swatch(colour(state)), state),
    element("td", "code", name, element("span", "quiet", callers.map((caller) => ` ← ${caller}`).join("")))));
  return element("details", "", summary, element("div", "", element("p", "quiet", facts.join(" · ")), element("table", "", ...rows)));
}

/**
 * @param {Capture[]} captures Newest first.
 * @param {(file: string) => void} download
 * @param {number} [shown]
 */
export function showCaptures(captures, download, shown = AT_FIRST) {
  const entries = captures.slice(0, shown).map((capture) => entry(capture, download));
  if (captures.length > shown) {
    const more = element("button", "", `Show more of ${captures.length}`);
    more.onclick = () => showCaptures(captures, download, 4 * shown);
    entries.push(more);
  }
  const hint = element("p", "empty", "None has been caught. A trigger, such as ", element("code", "", "run --when 'handle_request > 2ms'"), ", keeps its captures here.");
  byId("caught").textContent = captures.length ? "Click one to see where its time went" : "";
  byId("captures").replaceChildren(...(captures.length ? entries : [hint]));
}
