// The charts of the roofline view: an SVG line chart, and a stacked bar.

import { element, formatNumber, percent } from "./dom.js";

// A line chart's size and margins, in SVG units.
const WIDTH = 340;
const HEIGHT = 200;
const LEFT = 46;
const RIGHT = 12;
const TOP = 10;
const BOTTOM = 34;
const MAX_TICK_INTERVALS = 5;

function legend(names) {
  const entries = names.map((name, index) => element("span", {}, element("i", { class: `series-${index}` }), name));
  return element("p", { class: "legend" }, ...entries);
}

// Returns an axis's ticks: evenly spaced round numbers from 0 to at least `max`.
function ticks(max, minStep) {
  const power = 10 ** Math.floor(Math.log10(max / MAX_TICK_INTERVALS));
  const roundSteps = [1, 2, 5, 10].map((factor) => factor * power);
  const step = Math.max(roundSteps.find((each) => MAX_TICK_INTERVALS * each >= max), minStep);
  return Array.from({ length: Math.ceil(max / step) + 1 }, (_, index) => Number((index * step).toPrecision(6)));
}

// `lines` maps each line's name to its [x, y] points. `mark` is the point to highlight.
export function lineChart({ title, xLabel, lines, mark, note }) {
  const points = Object.values(lines).flat();
  const xTicks = ticks(Math.max(...points.map(([x]) => x), 1), 1);
  const yTicks = ticks(Math.max(...points.map(([, y]) => y)), 0);
  const toX = (x) => LEFT + ((WIDTH - LEFT - RIGHT) * x) / xTicks.at(-1);
  const toY = (y) => HEIGHT - BOTTOM - ((HEIGHT - BOTTOM - TOP) * y) / yTicks.at(-1);
  const label = (x, y, anchor, text) => element("text", { x, y, "text-anchor": anchor }, text.toLocaleString("en-US"));
  const svg = element(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title}. ${note}` },
    ...yTicks.map((y) => element("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: toY(y), y2: toY(y) })),
    ...yTicks.map((y) => label(LEFT - 6, toY(y) + 4, "end", y)),
    ...xTicks.map((x) => label(toX(x), HEIGHT - BOTTOM + 15, "middle", x)),
    label((LEFT + WIDTH - RIGHT) / 2, HEIGHT - 4, "middle", xLabel),
    ...Object.values(lines).map((line, index) =>
      element("polyline", { class: `series-${index}`, points: line.map(([x, y]) => `${toX(x)},${toY(y)}`).join(" ") }),
    ),
    element("circle", { cx: toX(mark[0]), cy: toY(mark[1]), r: 5 }),
  );
  const parts = [element("h2", {}, title), svg, legend(Object.keys(lines)), element("p", { class: "note" }, note)];
  return element("div", { class: "card" }, ...parts);
}

// `parts` maps each name to its seconds, which add up to `total`. The legend shows milliseconds.
export function stackedBar(title, parts, total) {
  const entries = Object.entries(parts);
  const pieces = entries.map(([, seconds], index) =>
    element("i", { class: `series-${index}`, style: { width: percent(seconds / total) } }),
  );
  const names = entries.map(([name, seconds]) => `${name} ${formatNumber(1e3 * seconds)}`);
  const stack = element("div", { class: "stack" }, ...pieces);
  return element("div", { class: "card parts" }, element("h2", {}, title), stack, legend(names));
}
