// @ts-check
// CPU by workload over time, and the ranges that are dragged on it.

import { byId, clock, element, line, number, press, swatch, tip } from "./view.js";

/** @typedef {import("./view.js").Period} Period */
/**
 * @typedef {object} Chart
 * @property {number} start
 * @property {number} step
 * @property {string | null} event
 * @property {(number | null)[]} total Null in a gap.
 * @property {[string, number[]][]} workloads
 */
/**
 * @typedef {object} Options
 * @property {Period} range
 * @property {{selected?: Period, baseline?: Period}} bands
 * @property {"selected" | "baseline"} dragged The band that a drag sets.
 * @property {string | null} workload
 * @property {(period?: Period) => void} onDrag A click gives no period.
 * @property {(workload: string) => void} onWorkload
 */

const [LEFT, TOP, BOTTOM] = [44, 8, 22];
const TICKS = [1, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 604800];

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {string} [text]
 * @returns {SVGElement}
 */
function draw(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.textContent = text;
  return byId("chart").appendChild(made);
}

/**
 * @param {Chart} chart
 * @param {Options} options
 */
export function showChart(chart, options) {
  const svg = byId("chart");
  const { range } = options;
  const { width, height } = svg.getBoundingClientRect();
  const series = chart.workloads.map(([name, rates], at) => ({ name, rates, colour: `var(--series-${at})`, isRest: false }));
  const rest = chart.total.map((all, step) => Math.max(0, series.reduce((left, { rates }) => left - rates[step], all ?? 0)));
  if (rest.some((rate, step) => rate > (chart.total[step] ?? 0) / 1000)) {
    series.push({ name: "all others", rates: rest, colour: "var(--rest)", isRest: true });
  }

  const peak = Math.max(...chart.total.map((rate) => rate ?? 0)) || 1;
  const magnitude = 10 ** Math.floor(Math.log10(peak / 4));
  const rung = magnitude * ([1, 2, 2.5, 5].find((factor) => factor * magnitude * 4 >= peak) ?? 10);
  const rungs = Math.ceil(peak / rung);
  /** @type {(time: number) => number} */
  const x = (time) => LEFT + (width - LEFT - 1) * Math.min(1, Math.max(0, (time - range.start) / (range.end - range.start)));
  /** @type {(rate: number) => number} */
  const y = (rate) => TOP + (height - TOP - BOTTOM) * (1 - rate / (rungs * rung));
  /** @type {(step: number) => number} */
  const edge = (step) => x(chart.start + step * chart.step);
  /** @type {(left: number, right: number, className: string) => SVGElement} */
  const column = (left, right, className) => draw("rect", { x: left, y: TOP, width: right - left, height: y(0) - TOP, class: className });

  svg.replaceChildren();
  for (let step = 0; step < chart.total.length; step++) {
    const first = step;
    while (chart.total[step] === null) step++;
    if (step === first) continue;
    column(edge(first), edge(step), "gap");
    const middle = { x: (edge(first) + edge(step)) / 2, y: y(rungs * rung * 0.55), "text-anchor": "middle" };
    if (edge(step) - edge(first) > 90) draw("text", middle, "not recorded");
  }
  for (let at = 0; at <= rungs; at++) {
    draw("line", { x1: LEFT, x2: width, y1: y(at * rung), y2: y(at * rung), class: "grid" });
    draw("text", { x: LEFT - 8, y: y(at * rung) + 4, "text-anchor": "end" }, number(at * rung));
  }
  const tick = 1000 * (TICKS.find((tick) => tick * 1000 * width > (range.end - range.start) * 110) ?? 2592000);
  const zone = new Date(range.end).getTimezoneOffset() * 60e3;
  for (let time = Math.ceil((range.start - zone) / tick) * tick + zone; x(time) < width - 30; time += tick) {
    const label = clock(time).slice(tick >= 21600e3 ? 5 : 11, tick < 60e3 ? 19 : 16);
    draw("text", { x: x(time), y: height - 5, "text-anchor": "middle" }, label);
  }
  let floor = chart.total.map(() => 0);
  for (const { rates, colour } of series) {
    const roof = floor.map((below, step) => below + rates[step]);
    /** @type {(levels: number[]) => string[]} */
    const outline = (levels) => levels.flatMap((level, step) => [step, step + 1].map((at) => `${edge(at)},${y(level)}`));
    const points = [...outline(roof), ...outline(floor).reverse()].join(" ");
    draw("polygon", { points, "fill-opacity": 0.85 }).style.fill = colour;
    floor = roof;
  }

  /** @type {Record<string, SVGElement>} */
  const bands = {};
  /** @type {(name: string, period?: Period) => void} */
  const showBand = (name, period) => {
    bands[name]?.remove();
    if (period && x(period.end) > x(period.start)) bands[name] = column(x(period.start), x(period.end), `band ${name}`);
  };
  Object.entries(options.bands).forEach(([name, period]) => showBand(name, period));

  /** @type {(event: MouseEvent) => number} */
  const timeAt = (event) => {
    const share = (event.clientX - svg.getBoundingClientRect().left - LEFT) / (width - LEFT - 1);
    return Math.round(range.start + (range.end - range.start) * Math.min(1, Math.max(0, share)));
  };
  /** @type {number | undefined} */
  let anchor;
  /** @type {(from: number, to: number) => Period} */
  const between = (from, to) => ({ start: Math.min(from, to), end: Math.max(from, to) });
  svg.onpointerdown = (event) => {
    if (event.button !== 0) return;
    anchor = timeAt(event);
    svg.setPointerCapture(event.pointerId);
  };
  svg.onpointerup = (event) => {
    if (anchor === undefined) return;
    const period = between(anchor, timeAt(event));
    anchor = undefined;
    options.onDrag(x(period.end) - x(period.start) > 3 ? period : undefined);
  };
  svg.onpointerleave = (event) => tip(event);
  svg.onpointermove = (event) => {
    if (anchor !== undefined) {
      showBand(options.dragged, between(anchor, timeAt(event)));
      return tip(event);
    }
    const step = Math.min(chart.total.length - 1, Math.floor((timeAt(event) - chart.start) / chart.step));
    const total = chart.total[step];
    const busy = series.filter(({ rates }) => rates[step] > 0);
    tip(event, [
      line(total === null ? "not recorded" : total === 0 ? "idle" : number(total), clock(chart.start + step * chart.step)),
      ...busy.map(({ name, rates, colour }) => line(number(rates[step]), swatch(colour), name)),
    ]);
  };

  const watched = chart.total.filter((rate) => rate !== null).length;
  byId("unit").textContent = `${chart.event ? `${chart.event} a second` : "CPUs in use"} · drag to select a range`;
  byId("legend").replaceChildren(...series.map(({ name, rates, colour, isRest }) => {
    const mean = number(rates.reduce((sum, rate) => sum + rate, 0) / watched);
    const button = element("button", "", swatch(colour), element("span", "name", name), element("span", "quiet", mean));
    button.toggleAttribute("disabled", isRest);
    button.title = isRest ? "" : `Show only ${name} in the flame graph`;
    button.onclick = () => options.onWorkload(name);
    press(button, !isRest && name === options.workload);
    return button;
  }));
}
