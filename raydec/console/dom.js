// Helpers for building the page. Strings are only ever inserted as text nodes, so nothing that a model or a user
// writes can be parsed as HTML.

const SVG_TAGS = new Set(["svg", "line", "text", "polyline", "circle"]);

// Creates an element with these attributes and children. `style` is an object of CSS properties.
export function element(tag, attributes = {}, ...children) {
  const created = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(created.style, value); // the content security policy forbids the attribute
    else created.setAttribute(name, value);
  }
  created.append(...children);
  return created;
}

export const byId = (id) => document.getElementById(id);

export const percent = (fraction) => `${100 * fraction}%`;

// One bar of a bar chart. `height` is a fraction of the chart's height, and `solid` is the filled fraction of the bar.
export function bar(height, solid, title) {
  return element("i", { title, style: { height: percent(height) } }, element("i", { style: { height: percent(solid) } }));
}

// Formats a number to three significant digits, or as a whole number from 100 up.
export function formatNumber(value) {
  if (!Number.isFinite(value)) return "-";
  if (Math.abs(value) >= 99.95) return Math.round(value).toLocaleString("en-US");
  return Math.abs(value) >= 0.001 ? value.toPrecision(3) : "0";
}
