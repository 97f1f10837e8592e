// @ts-check
// Elements, and figures as text. Names come from profiled programs, so they only ever become text nodes.

/** @typedef {{start: number, end: number}} Period In milliseconds since 1970. */

/**
 * @param {string} id
 * @returns {HTMLInputElement} Typed as the richest element that is looked up.
 */
export const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/**
 * @param {string} tag
 * @param {string} className
 * @param {...(Node | string)} children
 * @returns {HTMLElement}
 */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/**
 * @param {string} colour
 * @returns {HTMLElement}
 */
export function swatch(colour) {
  const made = element("span", "swatch");
  made.style.background = colour;
  return made;
}

/**
 * @param {Element} button
 * @param {boolean} isPressed
 */
export function press(button, isPressed) {
  button.setAttribute("aria-pressed", String(isPressed));
}

/**
 * Shows `lines` beside the pointer. Without any, it hides the tip.
 * @param {MouseEvent} event
 * @param {HTMLElement[]} [lines]
 */
export function tip(event, lines = []) {
  const box = byId("tip");
  box.hidden = lines.length === 0;
  box.replaceChildren(...lines);
  box.style.left = "0";
  const { offsetWidth: width, offsetHeight: height } = box;
  const fitsRight = event.clientX + width + 40 < innerWidth;
  const fitsBelow = event.clientY + height + 24 < innerHeight;
  box.style.left = `${Math.max(4, event.clientX + (fitsRight ? 14 : -14 - width))}px`;
  box.style.top = `${Math.max(4, event.clientY + (fitsBelow ? 16 : -12 - height))}px`;
}

/**
 * A line of a tip.
 * @param {string} figure
 * @param {...(Node | string)} label
 * @returns {HTMLElement}
 */
export const line = (figure, ...label) => element("div", "line", ...label, element("b", "", figure));

const digits = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @type {(value: number) => string} */
export const number = (value) => digits.format(value);

/** @type {(share: number) => string} */
export const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 2 : 1)}%`;

/**
 * @param {number} ns
 * @returns {string}
 */
export function duration(ns) {
  /** @type {[number, string][]} */
  const units = [[3.6e12, "h"], [6e10, "min"], [1e9, "s"], [1e6, "ms"], [1e3, "µs"]];
  const [size, unit] = units.find(([size]) => ns >= size * 0.9995) ?? [1, "ns"];
  return ns === 0 ? "0" : `${number(ns / size)} ${unit}`;
}

/**
 * A time in the browser's zone, as 2027-01-04 03:12:00.
 * @param {number} time
 * @returns {string}
 */
export function clock(time) {
  const local = time - new Date(time).getTimezoneOffset() * 60e3;
  return new Date(local).toISOString().slice(0, 19).replace("T", " ");
}
