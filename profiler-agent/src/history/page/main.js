// @ts-check
// What is shown, and the controls that change it. All of that is in the URL's fragment, so a view can
// be linked to, and Back works.

import { get, range, save } from "./api.js";
import { showCaptures } from "./captures.js";
import { showChart } from "./chart.js";
import { coveredMs, showFlame } from "./flame.js";
import { byId, clock, duration, number, percent, press } from "./view.js";

/** @typedef {import("./view.js").Period} Period */
/** @typedef {import("./api.js").Parameters} Parameters */
/** @typedef {"selected" | "baseline"} Band */

/** @type {Band[]} */
const BANDS = ["selected", "baseline"];

const state = () => new URLSearchParams(location.hash.slice(1));

/** @type {{key: string, host: string, range: Period, chart: import("./chart.js").Chart} | undefined} */
let shown;
/** @type {Band} */
let dragged = "selected";
let loading = new AbortController();
let redrawFlame = () => {};

/**
 * @param {string} key
 * @returns {Period | undefined}
 */
function period(key) {
  const found = state().get(key)?.match(/^(\d{1,14})-(\d{1,14})$/);
  return found ? { start: Number(found[1]), end: Number(found[2]) } : undefined;
}

/** @param {Record<string, string | Period | undefined>} changes What is empty is removed. */
function change(changes) {
  const next = state();
  for (const [key, value] of Object.entries(changes)) {
    if (!value) next.delete(key);
    else next.set(key, typeof value === "string" ? value : `${value.start}-${value.end}`);
  }
  if (String(next) === String(state())) load();
  else location.hash = String(next);
}

/** @returns {Parameters} */
function scope() {
  const words = state().get("scope")?.match(/(?:"[^"]*"|\S)+/g) ?? [];
  /** @type {Parameters} */
  const parameters = words.map((word) => {
    const [key, ...value] = word.replaceAll('"', "").split("=");
    return [key.replace(/^--/, ""), value.join("=")];
  });
  const workload = state().get("workload");
  return workload ? [...parameters, ["workload", workload]] : parameters;
}

/** @param {Error} error */
function complain(error) {
  if (error.name === "AbortError") return;
  byId("problem").textContent = error.message;
  byId("problem").hidden = false;
  byId("main").hidden = !byId("login").hidden;
}

function drawChart() {
  if (!shown) return;
  const bands = { selected: period("selected"), baseline: period("baseline") };
  const workload = state().get("workload");
  if (!bands.baseline) dragged = "selected";
  showChart(shown.chart, {
    range: shown.range,
    bands,
    dragged,
    workload,
    onDrag: (period) => change({ [dragged]: period }),
    onWorkload: (name) => change({ workload: name === workload ? "" : name }),
  });
  for (const band of BANDS) {
    const { start, end } = bands[band] ?? shown.range;
    byId(`${band}-start`).value = clock(start);
    byId(`${band}-end`).value = clock(end);
    press(byId(`pick-${band}`), bands.baseline !== undefined && band === dragged);
  }
  byId("baseline").hidden = !bands.baseline;
  byId("narrow").hidden = !bands.selected;
  press(byId("compare"), bands.baseline !== undefined);
}

/**
 * @param {Period[]} periods The range, and any baseline.
 * @param {AbortSignal} signal
 */
async function loadFlame(periods, signal) {
  const waits = state().has("waits");
  /** @type {Parameters} */
  const parameters = [...scope(), ...[...state()].filter(([key]) => key === "waits" || key === "processes")];
  /** @type {import("./flame.js").Flame[]} */
  const flames = await Promise.all(periods.map(async (period) => (await get("flame", [...range(period), ...parameters], signal)).json()));
  const notes = flames.flatMap((flame, side) => {
    const [name, covered] = [side ? "baseline" : "range", coveredMs(flame)];
    return [
      ...flame.coverage.warnings,
      covered === 0 ? `Nothing was recorded in the ${name}.` : "",
      flame.read_ms < covered * 0.99 ? `The ${name} is estimated from ${percent(flame.read_ms / covered)} of it, evenly spread. A shorter one is exact.` : "",
    ];
  });
  const [flame, baseline] = flames;
  if (baseline?.total && flame.total && baseline.event !== flame.event) {
    notes.push("The baseline is of another event, so it is not shown.");
    flames.pop();
  }
  const [covered, spans] = [coveredMs(flame), flame.coverage.covered];
  const total = (flame.total * covered) / (flame.read_ms || 1);
  const amount = flame.event ? `${number(total)} ${flame.event}` : `${duration(total)} ${waits ? "of waits" : "of CPU time"}`;
  const gaps = spans.length > 1 ? `, with ${spans.length - 1} ${spans.length > 2 ? "gaps" : "gap"}` : "";
  const workload = state().has("workload") ? ` · only ${state().get("workload")}` : "";
  const bounds = covered ? `${clock(spans[0].start).slice(11)} to ${clock(spans[spans.length - 1].end).slice(11)}` : "";
  byId("covered").textContent = covered ? `${amount} in ${duration(covered * 1e6)} recorded, ${bounds}${gaps}${workload}` : "";
  byId("notice").textContent = notes.filter(Boolean).join("\n");
  byId("notice").hidden = !notes.some(Boolean);
  byId("states").hidden = !waits && !flame.has_waits;
  press(byId("running"), !waits);
  press(byId("waits"), waits);
  press(byId("workloads"), !state().has("processes"));
  press(byId("processes"), state().has("processes"));
  redrawFlame = showFlame(flames);
}

async function load() {
  loading.abort();
  const { signal } = (loading = new AbortController());
  const [key, zoomed] = [state().get("view") ?? "15m", period("view")];
  const dim = (/** @type {boolean} */ isBusy) => ["flame", "functions"].forEach((id) => byId(id).classList.toggle("busy", isBusy));
  for (const button of byId("spans").children) press(button, button.textContent === key);
  byId("scope").value = state().get("scope") ?? "";
  byId("problem").hidden = true;
  dim(true);
  try {
    const cpu = shown?.key === key ? shown : { key, ...(await (await get("cpu", zoomed ? range(zoomed) : [["since", key]], signal)).json()) };
    // A young agent's first minutes would be a sliver of the default view.
    const first = cpu.chart.total.findIndex((/** @type {number | null} */ rate) => rate !== null);
    if (!state().has("view") && first > cpu.chart.total.length * 0.66) {
      const isNew = cpu.range.end - cpu.chart.start - first * cpu.chart.step < 60e3;
      return location.replace(`#${new URLSearchParams([...state(), ["view", isNew ? "1m" : "5m"]])}`);
    }
    shown = cpu;
    byId("host").textContent = cpu.host;
    document.title = `${cpu.host} · profiler-agent`;
    drawChart();
    const baseline = period("baseline");
    await loadFlame([period("selected") ?? cpu.range, ...(baseline ? [baseline] : [])], signal);
    dim(false);
    const captures = await (await get("captures", scope(), signal)).json();
    showCaptures(captures, (file) => save(`captures/${file}`, [], file).catch(complain));
  } catch (error) {
    complain(/** @type {Error} */ (error));
  }
}

for (const button of byId("spans").children) {
  button.addEventListener("click", () => {
    shown = undefined;
    change({ view: button.textContent ?? "", ...(period("baseline") ? {} : { selected: "" }) });
  });
}
byId("refresh").onclick = () => {
  shown = undefined;
  load();
};
byId("narrow").onclick = () => change({ view: period("selected"), selected: "" });
byId("running").onclick = () => change({ waits: "" });
byId("waits").onclick = () => change({ waits: "1" });
byId("workloads").onclick = () => change({ processes: "" });
byId("processes").onclick = () => change({ processes: "1" });
byId("scope").onchange = () => change({ scope: byId("scope").value.trim() });
byId("search").oninput = () => redrawFlame();
byId("compare").onclick = () => {
  if (!shown || period("baseline")) return change({ baseline: "" });
  // It starts as the stretch before the range, and the next drag moves it.
  const { start, end } = shown.range;
  const selected = period("selected") ?? { start: Math.round((start + end) / 2), end };
  dragged = "baseline";
  change({ selected, baseline: { start: 2 * selected.start - selected.end, end: selected.start } });
};
for (const band of BANDS) {
  byId(`pick-${band}`).onclick = () => {
    dragged = band;
    drawChart();
  };
  const inputs = [byId(`${band}-start`), byId(`${band}-end`)];
  for (const input of inputs) {
    const before = () => period(band) ?? shown?.range;
    input.onkeydown = (event) => void (event.key === "Enter" && input.blur());
    input.onblur = () => {
      const [start, end] = inputs.map(({ value }) => new Date(value).getTime());
      const isNew = Math.abs(start - (before()?.start ?? 0)) >= 1000 || Math.abs(end - (before()?.end ?? 0)) >= 1000;
      if (isNew && start > 0 && start < end) change({ [band]: { start, end } });
    };
  }
}
for (const [format, name] of [["pprof", "profile.pb.gz"], ["svg", "profile.svg"]]) {
  byId(`save-${format}`).onclick = () => {
    const selected = period("selected") ?? shown?.range;
    if (selected) save("profile", [...range(selected), ...scope(), ["format", format]], name).catch(complain);
  };
}
addEventListener("hashchange", load);
addEventListener("resize", () => {
  drawChart();
  redrawFlame();
});
load();
