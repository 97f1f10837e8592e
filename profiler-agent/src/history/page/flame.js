// @ts-check
// The flame graph of one range or of two, with its table of functions.

import { byId, duration, element, line, number, percent, swatch, tip } from "./view.js";

/** @typedef {"workload" | "user" | "kernel" | "wait"} Kind */
/**
 * @typedef {object} Flame
 * @property {string | null} event
 * @property {[string, string, Kind][]} names
 * @property {[number, number, number][]} nodes The depth, name and value of each, parents first.
 * @property {number} total
 * @property {boolean} has_waits
 * @property {{covered: import("./view.js").Period[], warnings: string[]}} coverage
 * @property {number} read_ms
 */
/**
 * @typedef {object} Frame
 * @property {string} name
 * @property {string} file
 * @property {Kind} kind
 * @property {number[]} values Of the range, then of the baseline. In a comparison they are per second.
 * @property {Frame | undefined} parent
 * @property {Map<string, Frame>} children
 */

const [ROW, ROWS] = [20, 12];
/** The first hue of each kind, and how many follow it. */
const HUES = { workload: [215, 0], user: [10, 27], kernel: [140, 36], wait: [195, 30] };

/** @type {(flame: Flame) => number} */
export const coveredMs = (flame) => flame.coverage.covered.reduce((sum, { start, end }) => sum + end - start, 0);

/** @type {(frame: Frame) => number} */
const size = ({ values }) => values[0] + values[1];

/**
 * @param {Flame[]} flames
 * @returns {Frame}
 */
function join(flames) {
  /** @type {Frame} */
  const root = { name: "all", file: "", kind: "workload", values: [0, 0], parent: undefined, children: new Map() };
  flames.forEach((flame, side) => {
    const scale = (flames.length === 2 ? 1000 : coveredMs(flame)) / (flame.read_ms || 1);
    const path = [root];
    root.values[side] = flame.total * scale;
    for (const [depth, index, value] of flame.nodes) {
      const [parent, [name, file, kind]] = [path[depth], flame.names[index]];
      const key = `${name}\n${file}`;
      const frame = parent.children.get(key) ?? { name, file, kind, values: [0, 0], parent, children: new Map() };
      parent.children.set(key, frame);
      frame.values[side] += value * scale;
      path[depth + 1] = frame;
    }
  });
  return root;
}

/**
 * @param {Frame} frame
 * @param {boolean} compares
 * @returns {string}
 */
function colour({ name, kind, values: [now, before] }, compares) {
  if (compares) {
    const change = (now - before) / Math.max(now, before);
    return `color-mix(in oklab, var(${change > 0 ? "--more" : "--less"}) ${Math.round(100 * Math.abs(change))}%, var(--same))`;
  }
  if (kind === "workload") return "var(--same)";
  const hash = [...name].reduce((hash, letter) => (hash * 31 + letter.charCodeAt(0)) % 1009, 7);
  return `hsl(${HUES[kind][0] + (HUES[kind][1] * hash) / 1009} ${kind === "kernel" ? "42%" : "var(--colour)"} var(--light))`;
}

/**
 * A search is for text in any case, or between slashes for a regular expression.
 * @returns {((name: string) => boolean) | undefined}
 */
function search() {
  const text = byId("search").value.trim();
  try {
    const pattern = /^\/.+\/$/.test(text) && new RegExp(text.slice(1, -1));
    if (pattern) return (name) => pattern.test(name);
  } catch {
    // It is taken as text until it is a whole expression.
  }
  return text ? (name) => name.toLowerCase().includes(text.toLowerCase()) : undefined;
}

/**
 * Visits a tree without recursion, since stacks can be thousands deep.
 * @param {Frame} root
 * @param {(frame: Frame) => boolean} enter Says whether to go on into its children.
 * @param {(frame: Frame) => void} [leave]
 */
function walk(root, enter, leave) {
  /** @type {[Frame, boolean][]} */
  const pending = [[root, false]];
  for (let next; (next = pending.pop()); ) {
    if (next[1]) leave?.(next[0]);
    else if (enter(next[0])) {
      pending.push([next[0], true]);
      for (const child of next[0].children.values()) pending.push([child, false]);
    }
  }
}

/**
 * Draws one flame, or the first against the second.
 * @param {Flame[]} flames
 * @returns {() => void} Draws again, for a new search or width.
 */
export function showFlame(flames) {
  const [box, root, compares, { event }] = [byId("flame"), join(flames), flames.length === 2, flames[0]];
  /** @type {(value: number) => string} */
  const amount = (value) => (event ? number(value) : duration(value)) + (compares && value ? "/s" : "");
  /** @type {(values: number[]) => string} */
  const change = ([now, before]) => (now < before ? "−" : now > before ? "+" : "") + amount(Math.abs(now - before));
  /** @type {WeakMap<EventTarget, Frame>} */
  const frames = new WeakMap();
  let zoomed = root;

  function draw() {
    const [matches, least, drawn] = [search(), 2 / box.clientWidth, document.createDocumentFragment()];
    let rows = 0;
    /** @type {(frame: Frame, row: number, left: number, width: number, className: string) => void} */
    const place = (frame, row, left, width, className) => {
      const mark = !matches ? "" : matches(frame.name) ? "match" : "dim";
      const made = element("div", `frame ${className} ${mark}`, width > 12 * least ? frame.name : "");
      const background = colour(frame, compares);
      Object.assign(made.style, { top: `${row * ROW}px`, left: `${100 * left}%`, width: `${100 * width}%`, background });
      frames.set(drawn.appendChild(made), frame);
      rows = Math.max(rows, row + 1);
    };
    const above = [];
    for (let frame = zoomed.parent; frame; frame = frame.parent) above.unshift(frame);
    above.forEach((frame, row) => place(frame, row, 0, 1, "above"));
    /** @type {[Frame, number, number][]} */
    const pending = [[zoomed, above.length, 0]];
    for (let next; (next = pending.pop()); ) {
      let [frame, row, left] = next;
      place(frame, row, left, size(frame) / size(zoomed), "");
      for (const child of [...frame.children.values()].sort((a, b) => size(b) - size(a))) {
        if (!(size(child) / size(zoomed) >= least)) break;
        pending.push([child, row + 1, left]);
        left += size(child) / size(zoomed);
      }
    }
    box.replaceChildren(size(root) ? drawn : element("p", "empty", "No samples in this range and scope."));
    box.style.height = size(root) ? `${rows * ROW}px` : "";

    const found = [0, 0];
    walk(zoomed, (frame) => {
      if (matches?.(frame.name)) frame.values.forEach((value, side) => (found[side] += value));
      return matches !== undefined && !matches(frame.name);
    });
    const share = compares ? change(found) : percent(found[0] / (size(zoomed) || 1));
    byId("matched").textContent = matches ? `${share} matched` : "";
    tabulate(matches);
  }

  /** @param {((name: string) => boolean) | undefined} matches */
  function tabulate(matches) {
    /** @type {Map<string, {name: string, file: string, own: number[], total: number, depth: number}>} */
    const all = new Map();
    /** @param {Frame} frame */
    const rowOf = ({ name, file }) => {
      const row = all.get(`${name}\n${file}`) ?? { name, file, own: [0, 0], total: 0, depth: 0 };
      all.set(`${name}\n${file}`, row);
      return row;
    };
    walk(zoomed, (frame) => {
      const row = rowOf(frame);
      // Recursion counts once.
      if (row.depth++ === 0 && frame.kind !== "workload") row.total += size(frame);
      const children = [...frame.children.values()];
      frame.values.forEach((value, side) => {
        const own = children.reduce((own, child) => own - child.values[side], value);
        row.own[side] += own > value * 1e-9 ? own : 0;
      });
      return true;
    }, (frame) => rowOf(frame).depth--);
    const rows = [...all.values()].filter(({ name, total }) => total && (matches?.(name) ?? true));
    rows.sort((a, b) => Math.abs(b.own[0] - b.own[1]) - Math.abs(a.own[0] - a.own[1]) || b.total - a.total);
    const headings = compares ? ["Self change", "Baseline", "Range"] : ["Self", "Self %", "Total %"];
    const head = headings.map((text) => element("th", "figure", text));
    byId("functions").hidden = rows.length === 0;
    byId("functions").replaceChildren(
      element("tr", "", ...head, element("th", "", "Function"), element("th", "file", "File")),
      ...rows.slice(0, ROWS).map(({ name, file, own, total }) => {
        const figures = compares
          ? [change(own), amount(own[1]), amount(own[0])]
          : [amount(own[0]), percent(own[0] / size(zoomed)), percent(total / size(zoomed))];
        const cells = figures.map((text) => element("td", "figure", text));
        if (compares && own[0] !== own[1]) cells[0].classList.add(own[0] > own[1] ? "more" : "less");
        const row = element("tr", "", ...cells, element("td", "name code", name), element("td", "name file", file));
        row.onclick = () => {
          byId("search").value = byId("search").value === name ? "" : name;
          draw();
        };
        return row;
      }),
    );
  }

  box.onclick = (click) => {
    const frame = click.target && frames.get(click.target);
    zoomed = frame === zoomed ? root : frame ?? zoomed;
    draw();
  };
  box.onpointerleave = (move) => tip(move);
  box.onpointermove = (move) => {
    const frame = move.target && frames.get(move.target);
    if (!frame) return tip(move);
    const { name, file, values } = frame;
    const figures = compares
      ? [line(amount(values[1]), "Baseline"), line(amount(values[0]), "Range"), line(change(values), "Change")]
      : [line(amount(values[0]), `${percent(values[0] / size(root))} of all`)];
    tip(move, [element("div", "code", name), element("div", "quiet", file), ...figures]);
  };
  /** @type {(kind: Kind) => string} */
  const sample = (kind) => colour({ ...root, kind }, false);
  const key = compares
    ? [["var(--more)", "More than in the baseline"], ["var(--less)", "Less"]]
    : [[sample("user"), "User code"], [sample("kernel"), "Kernel"]];
  const hint = compares ? "A width is that of both, per second recorded." : "Click a frame to zoom, and again to go back.";
  byId("key").hidden = size(root) === 0;
  byId("key").replaceChildren(...key.map(([fill, text]) => element("span", "", swatch(fill), text)), hint);
  draw();
  return draw;
}
