// A line chart and a stacked bar.

import { element, percent, shown } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [340, 200, 46, 12, 10, 34];

function legend(names) {
  const entries = names.map((name, at) => element("span", {}, element("i", { class: `series-${at}` }), name));
  return element("p", { class: "legend" }, ...entries);
}

// Round numbers from 0 to at least `most`.
function ticks(most, leastStep) {
  const power = 10 ** Math.floor(Math.log10(most / 5));
  const step = Math.max([1, 2, 5, 10].map((factor) => factor * power).find((each) => 5 * each >= most), leastStep);
  return Array.from({ length: Math.ceil(most / step) + 1 }, (_, at) => Number((at * step).toPrecision(6)));
}

// `lines` has a list of [x, y] for each name. `mark` is the point that the controls have chosen.
export function lineChart({ title, xLabel, lines, mark, note }) {
  const points = Object.values(lines).flat();
  const xs = ticks(Math.max(...points.map(([x]) => x), 1), 1);
  const ys = ticks(Math.max(...points.map(([, y]) => y)), 0);
  const toX = (x) => LEFT + ((WIDTH - LEFT - RIGHT) * x) / xs.at(-1);
  const toY = (y) => HEIGHT - BOTTOM - ((HEIGHT - BOTTOM - TOP) * y) / ys.at(-1);
  const label = (x, y, anchor, text) => element("text", { x, y, "text-anchor": anchor }, text.toLocaleString("en-US"));
  const picture = element(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title}. ${note}` },
    ...ys.map((y) => element("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: toY(y), y2: toY(y) })),
    ...ys.map((y) => label(LEFT - 6, toY(y) + 4, "end", y)),
    ...xs.map((x) => label(toX(x), HEIGHT - BOTTOM + 15, "middle", x)),
    label((LEFT + WIDTH - RIGHT) / 2, HEIGHT - 4, "middle", xLabel),
    ...Object.values(lines).map((line, at) =>
      element("polyline", { class: `series-${at}`, points: line.map(([x, y]) => `${toX(x)},${toY(y)}`).join(" ") }),
    ),
    element("circle", { cx: toX(mark[0]), cy: toY(mark[1]), r: 5 }),
  );
  const parts = [element("h2", {}, title), picture, legend(Object.keys(lines)), element("p", { class: "note" }, note)];
  return element("div", { class: "card" }, ...parts);
}

export function stackedBar(title, parts, total) {
  const entries = Object.entries(parts);
  const pieces = entries.map(([, seconds], at) =>
    element("i", { class: `series-${at}`, style: { width: percent(seconds / total) } }),
  );
  const names = entries.map(([name, seconds]) => `${name} ${shown(1e3 * seconds)}`);
  const stack = element("div", { class: "stack" }, ...pieces);
  return element("div", { class: "card parts" }, element("h2", {}, title), stack, legend(names));
}
