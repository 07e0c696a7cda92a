// The live strip, from /status and /metrics.

import { call } from "./api.js";
import { bar, byId, shown } from "./dom.js";

const HISTORY = 40; // looks
const speeds = [];
let previous = null;

// One metric's samples, summed over the routers. With a label, by its value.
function samples(text, name, label = "") {
  const sums = new Map();
  for (const [, labels, value] of text.matchAll(new RegExp(`^raydec:${name}(\\{.*\\})? (\\S+)$`, "gm"))) {
    const key = label && labels.match(new RegExp(`\\b${label}="([^"]*)"`))[1];
    sums.set(key, (sums.get(key) ?? 0) + Number(value));
  }
  return sums;
}

const total = (values) => [...values].reduce((sum, value) => sum + value, 0);

function showFleet({ model, queued, replicas }) {
  const count = (state) => replicas.filter((replica) => replica.state === state).length;
  byId("model").textContent = model;
  byId("live-replicas").textContent = count("ready");
  const changing = ["starting", "draining"].filter(count).map((state) => `${count(state)} ${state}`);
  byId("live-states").textContent = ["ready", ...changing].join(", ");
  byId("live-queue").textContent = queued + total(replicas.map((replica) => replica.waiting));
  byId("live-running").textContent = `waiting, ${total(replicas.map((replica) => replica.running))} running`;
}

function showThroughput(metrics) {
  const now = { at: performance.now(), tokens: total(samples(metrics, "generation_tokens_total").values()) };
  if (previous) {
    speeds.push((1000 * Math.max(now.tokens - previous.tokens, 0)) / (now.at - previous.at));
    speeds.splice(0, speeds.length - HISTORY);
    const most = Math.max(...speeds, 1);
    byId("live-throughput").textContent = shown(speeds.at(-1));
    byId("live-history").replaceChildren(...speeds.map((speed) => bar(speed / most, 0, shown(speed))));
  }
  previous = now;
}

function showAcceptance(metrics) {
  const drafted = samples(metrics, "spec_decode_num_draft_tokens_per_pos_total", "position");
  const accepted = samples(metrics, "spec_decode_num_accepted_tokens_per_pos_total", "position");
  const rates = Array.from({ length: drafted.size }, (_, at) => (accepted.get(`${at}`) ?? 0) / drafted.get(`${at}`));
  const words = rates.map((rate, at) => `draft ${at + 1}: ${Math.round(100 * rate)}% accepted`);
  const overall = total(accepted.values()) / total(drafted.values());
  byId("live-acceptance").textContent = rates.length ? `${Math.round(100 * overall)}%` : "-";
  byId("live-positions").ariaLabel = words.join(", ") || "no drafts yet";
  byId("live-positions").replaceChildren(...rates.map((rate, at) => bar(1, rate, words[at])));
}

export async function refreshLive() {
  const options = { signal: AbortSignal.timeout(10_000) };
  showFleet(await (await call("status", options)).json());
  const metrics = await (await call("metrics", options)).text();
  showThroughput(metrics);
  showAcceptance(metrics);
}
