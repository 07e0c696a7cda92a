// The panel that follows `--learn`: each published version of the drafter, with its acceptance and its gain.

import { lineChart } from "./charts.js";
import { byId, element, formatNumber } from "./dom.js";

const LISTED_VERSIONS = 6;
const HEADINGS = ["Version", "Requests", "Acceptance, expected", "measured", "Gain, expected", "measured", "State"];

function gainChart(versions) {
  const minutes = (version) => (version.published_at - versions[0].published_at) / 60;
  const line = (field) => versions.filter((each) => each[field] !== null).map((each) => [minutes(each), each[field]]);
  const current = versions.find((version) => version.state === "current") ?? versions.at(-1);
  return lineChart({
    title: "Speed against no speculation",
    xLabel: `minutes since version ${versions[0].number}`,
    lines: { expected: line("expected_gain"), measured: line("measured_gain") },
    mark: [minutes(current), current.expected_gain],
    note: "Expected for one stream, on requests that it never trained on. Measured by the gate, under the real load.",
  });
}

function versionTable(versions) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, String(cell))));
  const rows = versions.slice(-LISTED_VERSIONS).reverse().map((each) => {
    const figures = [each.expected_acceptance, each.measured_acceptance, each.expected_gain, each.measured_gain];
    return row("td", [each.number, each.num_requests, ...figures.map(formatNumber), each.state]);
  });
  return element("div", { class: "scrolls" }, element("table", {}, row("th", HEADINGS), ...rows));
}

// `learning` is that field of /status, which only a server with --learn has.
export function showLearning(learning) {
  byId("learning").hidden = !learning;
  if (!learning) return;
  const { versions } = learning;
  const sentences = [
    `${learning.num_requests} requests captured, ${learning.num_training_steps} training steps.`,
    versions.length ? "" : "No version has beaten the starting drafter yet.",
    learning.trainer_up ? "" : "The trainer isn't reporting.",
    learning.problem ?? "",
  ];
  byId("learning-state").textContent = sentences.filter(Boolean).join(" ");
  byId("learning-versions").replaceChildren(...(versions.length ? [gainChart(versions), versionTable(versions)] : []));
}
