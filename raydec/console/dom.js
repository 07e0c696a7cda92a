// Builds elements. Text only ever goes in as text nodes, so nothing that a model or a user writes is markup.

const SVG_TAGS = new Set(["svg", "line", "text", "polyline", "circle"]);

export function element(tag, attributes = {}, ...children) {
  const made = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(made.style, value); // the page's policy forbids the attribute
    else made.setAttribute(name, value);
  }
  made.append(...children);
  return made;
}

export const byId = (id) => document.getElementById(id);

export const percent = (share) => `${100 * share}%`;

// A bar whose height is a share of the chart's, and whose solid part is a share of that.
export function bar(height, solid, title) {
  return element("i", { title, style: { height: percent(height) } }, element("i", { style: { height: percent(solid) } }));
}

// Three significant digits, or a whole number.
export function shown(value) {
  if (!Number.isFinite(value)) return "-";
  if (Math.abs(value) >= 99.95) return Math.round(value).toLocaleString("en-US");
  return Math.abs(value) >= 0.001 ? value.toPrecision(3) : "0";
}
