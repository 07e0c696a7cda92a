// The row of live statistics at the top of the console, read from /status and /metrics.

import { fetchApi } from "./api.js";
import { bar, byId, formatNumber } from "./dom.js";
import { showLearning } from "./learning.js";

const HISTORY_POLLS = 40; // the length of the throughput chart
const TIMEOUT_MS = 10_000;
const speeds = []; // tokens per second between successive polls
let previous = null; // the time and the token count at the last poll

// Sums one metric's samples in Prometheus text. Returns a Map with a sum for each value of `label`, or with a single
// sum if no label is given.
function sumMetric(text, name, label = "") {
  const sums = new Map();
  for (const [, labels, value] of text.matchAll(new RegExp(`^raydec:${name}(\\{.*\\})? (\\S+)$`, "gm"))) {
    const key = label && labels.match(new RegExp(`\\b${label}="([^"]*)"`))[1];
    sums.set(key, (sums.get(key) ?? 0) + Number(value));
  }
  return sums;
}

const total = (values) => [...values].reduce((sum, value) => sum + value, 0);

function showReplicas({ model, queued, replicas }) {
  const count = (state) => replicas.filter((replica) => replica.state === state).length;
  byId("model").textContent = model;
  byId("live-replicas").textContent = count("ready");
  const changing = ["starting", "draining"].filter(count).map((state) => `${count(state)} ${state}`);
  byId("live-states").textContent = ["ready", ...changing].join(", ");
  byId("live-queue").textContent = queued + total(replicas.map((replica) => replica.waiting));
  byId("live-running").textContent = `waiting, ${total(replicas.map((replica) => replica.running))} running`;
}

function showThroughput(metrics) {
  const now = { at: performance.now(), tokens: total(sumMetric(metrics, "generation_tokens_total").values()) };
  if (previous) {
    speeds.push((1000 * Math.max(now.tokens - previous.tokens, 0)) / (now.at - previous.at));
    speeds.splice(0, speeds.length - HISTORY_POLLS);
    const maxSpeed = Math.max(...speeds, 1);
    byId("live-throughput").textContent = formatNumber(speeds.at(-1));
    byId("live-history").replaceChildren(...speeds.map((speed) => bar(speed / maxSpeed, 0, formatNumber(speed))));
  }
  previous = now;
}

function showAcceptance(metrics) {
  const drafted = sumMetric(metrics, "spec_decode_num_draft_tokens_per_pos_total", "position");
  const accepted = sumMetric(metrics, "spec_decode_num_accepted_tokens_per_pos_total", "position");
  const rates = Array.from({ length: drafted.size }, (_, index) => {
    const position = String(index);
    return (accepted.get(position) ?? 0) / drafted.get(position);
  });
  const labels = rates.map((rate, index) => `draft ${index + 1}: ${Math.round(100 * rate)}% accepted`);
  const overall = total(accepted.values()) / total(drafted.values());
  byId("live-acceptance").textContent = rates.length ? `${Math.round(100 * overall)}%` : "-";
  byId("live-positions").ariaLabel = labels.join(", ") || "no drafts yet";
  byId("live-positions").replaceChildren(...rates.map((rate, index) => bar(1, rate, labels[index])));
}

export async function refreshLive() {
  const options = { signal: AbortSignal.timeout(TIMEOUT_MS) };
  const status = await (await fetchApi("status", options)).json();
  showReplicas(status);
  showLearning(status.learning);
  const metrics = await (await fetchApi("metrics", options)).text();
  showThroughput(metrics);
  showAcceptance(metrics);
}
