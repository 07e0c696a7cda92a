// The interactive roofline view: a form that describes a deployment, and the numbers and charts predicted for it.

import { lineChart, stackedBar } from "./charts.js";
import { element, formatNumber } from "./dom.js";
import { LayoutEstimate } from "./roofline.js";

const MIN_STEP_CHART_POINTS = 8;
const BATCH_CHART_POINTS = 64;

const oneTo = (last) => Array.from({ length: last }, (_, index) => index + 1);
const indexedOptions = (names) => names.map((name, index) => element("option", { value: index }, name));
const labelled = (title, input, attributes = {}) => element("label", attributes, title, input);

// A headline number. `key` is its name in `raydec plan --json`, by which tests compare the unrounded value.
function tile(title, key, value, unit = "", text = formatNumber(value)) {
  const number = element("b", { "data-figure": key, "data-value": value }, text);
  return element("div", { class: "tile" }, element("span", {}, title), number, element("small", {}, unit));
}

// The tiles that are shown even if the load doesn't fit.
function layoutTiles(estimate, { context }) {
  const streams = estimate.maxStreams(context);
  return [
    tile("Weights", "weights_gb_per_rank", estimate.weightBytesPerRank / 1e9, "GB per rank"),
    tile("Streams that fit", "max_streams", streams, "", streams.toLocaleString("en-US")),
    tile("Verification", "verify_ms_per_token", 1e3 * estimate.verifySecondsPerToken(context), "ms per token"),
  ];
}

function speedTiles(estimate, load, speed, price) {
  const { tp, pp } = estimate.layout.target;
  const cost = (1e6 * price * tp * pp) / 3600 / speed.tokensPerSecond;
  return [
    tile("Tokens per second", "tokens_per_second", speed.tokensPerSecond, load.batch > 1 ? "in total" : ""),
    tile("Speed-up", "speedup", speed.speedup, `at depth ${speed.depth}`),
    tile("Cost of 1M tokens", "cost_per_million_tokens", cost, Number.isNaN(price) ? "give a price" : ""),
  ];
}

// Compares the predicted speed-up with the acceptance length, which would be the speed-up if drafts cost nothing.
function speedupChart(estimate, load, speed, nearIdealFraction) {
  const speeds = estimate.speedsByDepth(load);
  const firstBelow = speeds.find((each) => each.speedup < nearIdealFraction * each.acceptanceLength);
  const threshold = `${Math.round(100 * nearIdealFraction)}% of the acceptance length`;
  const comparison = firstBelow
    ? `From depth ${firstBelow.depth}, the speed-up is under ${threshold}.`
    : `The speed-up stays over ${threshold}.`;
  return lineChart({
    title: "Speed-up by draft depth",
    xLabel: "depth",
    lines: {
      predicted: speeds.map((each) => [each.depth, each.speedup]),
      "acceptance length": speeds.map((each) => [each.depth, each.acceptanceLength]),
    },
    mark: [speed.depth, speed.speedup],
    note: `The best depth is ${estimate.bestSpeed(load).depth}. ${comparison}`,
  });
}

// Compares two ways to put more tokens in a step: draft tokens for the same streams, or more streams.
function stepTimeChart(estimate, { batch, context }, speed) {
  const streams = Math.ceil(batch / estimate.layout.target.pp);
  const multiples = oneTo(Math.max(estimate.maxDepth(batch) + 1, MIN_STEP_CHART_POINTS));
  const withDrafts = (multiple) => [multiple * streams, 1e3 * estimate.stepSeconds(streams, multiple, context)];
  const withStreams = (multiple) => [multiple * streams, 1e3 * estimate.stepSeconds(multiple * streams, 1, context)];
  const experts = formatNumber(speed.activeExperts);
  return lineChart({
    title: "Step time in ms",
    xLabel: "tokens in the step",
    lines: { "adding drafts": multiples.map(withDrafts), "adding streams": multiples.map(withStreams) },
    mark: withDrafts(speed.depth + 1),
    note: speed.activeExperts
      ? `Drafts share their stream's KV cache, and many of its experts. This step activates ${experts} per layer.`
      : "Drafts share their stream's KV cache, while each new stream brings its own.",
  });
}

function throughputChart(estimate, load, speed) {
  const maxStreams = estimate.maxStreams(load.context);
  const maxRunning = Math.min(maxStreams, estimate.maxBatch);
  const limit =
    maxRunning < maxStreams
      ? `Of the ${maxStreams.toLocaleString("en-US")} streams that fit in memory, the server's settings let ${maxRunning} run at once.`
      : `Up to ${maxRunning} streams fit at this context.`;
  const evenlySpaced = oneTo(BATCH_CHART_POINTS).map((point) => Math.ceil((maxRunning * point) / BATCH_CHART_POINTS));
  const batches = [...new Set([1, ...evenlySpaced])].sort((a, b) => a - b);
  const line = (speedOf) => batches.map((batch) => [batch, speedOf({ ...load, batch }).tokensPerSecond]);
  const perStream = formatNumber(speed.tokensPerSecond / load.batch);
  return lineChart({
    title: "Tokens per second by batch size",
    xLabel: "streams",
    lines: {
      "at the best depth": line((each) => estimate.bestSpeed(each)),
      "speculation off": line((each) => estimate.speed(each, 0)),
    },
    mark: [load.batch, speed.tokensPerSecond],
    note: `Each stream gets ${perStream} tokens per second. ${limit}`,
  });
}

class RooflineView {
  #inputs = {}; // the main form's inputs, by name
  #assumptionInputs = {}; // by the assumption's name
  #sliderReadouts = { batch: element("b"), acceptance: element("b") };
  #caption = element("p", { class: "muted" });
  #results = element("div");
  // All that the user has chosen, by `#keyOf`. It outlasts any limit that overrides it, and is the page's query string.
  #chosen = new URLSearchParams(location.search);

  // `data` is the result of `page_data` in raydec/planner/page.py.
  constructor(root, data) {
    this.data = data;
    const form = element("form", { class: "card" }, this.#caption, this.#buildControls());
    const summary = element("summary", {}, "Assumptions");
    const assumptions = element("details", { class: "card" }, summary, this.#buildAssumptionControls());
    root.replaceChildren(form, this.#results, assumptions);
    form.addEventListener("submit", (event) => event.preventDefault());
    root.addEventListener("input", ({ target }) => {
      this.#chosen.set(this.#keyOf(target.name), target.selectedOptions?.[0].text ?? target.value);
      this.#update(target);
    });
    root.addEventListener("change", () => history.replaceState(null, "", `?${this.#chosen}${location.hash}`));
    this.#update(null);
  }

  get #model() {
    return this.data.models[this.#inputs.model.value];
  }

  get #gpu() {
    return this.data.gpus[this.#inputs.gpu.value];
  }

  get #layouts() {
    return this.#model.layouts[this.#gpu.name];
  }

  get #layout() {
    return this.#layouts[this.#inputs.layout.value];
  }

  #buildControls() {
    const { models, gpus, load, price } = this.data;
    const input = (name, tag, attributes = {}, ...children) => {
      this.#inputs[name] = element(tag, { name, ...attributes }, ...children);
      return this.#inputs[name];
    };
    const namedChoice = (name, choices) => input(name, "select", {}, ...indexedOptions(choices.map((each) => each.name)));
    const slider = (name, title, limits) =>
      labelled(
        element("span", {}, `${title} `, this.#sliderReadouts[name]),
        input(name, "input", { type: "range", "aria-label": title, ...limits, value: load[name] }),
      );
    const fields = [
      labelled("Model", namedChoice("model", models), { class: "wide" }),
      labelled("GPU", namedChoice("gpu", gpus)),
      labelled("Layout", input("layout", "select")),
      slider("batch", "Batch", { min: 1, max: load.batch }),
      labelled("Context", input("context", "input", { type: "number", min: 1, value: load.context, required: "" })),
      slider("acceptance", "Acceptance", { min: 0, max: 1, step: "any" }),
      labelled("Depth", input("depth", "select")),
      labelled("Price of a GPU-hour", input("price", "input", { type: "number", min: 0, step: "any", value: price ?? "" })),
    ];
    return element("div", { class: "controls" }, ...fields);
  }

  #buildAssumptionControls() {
    const fields = Object.entries(this.data.figures).map(([name, { help, low, high }]) => {
      const input = element("input", { type: "number", name, min: low, max: high, step: "any", required: "" });
      this.#assumptionInputs[name] = input;
      return labelled(`${name}: ${help}`, input);
    });
    this.#assumptionInputs.draft_layers.disabled = true; // the drafter's sizes in the data were counted with it
    return element("div", { class: "controls" }, ...fields);
  }

  // An assumption belongs to a GPU, a depth to a model, and a layout to both.
  #keyOf(name) {
    const { model, gpu } = this.#inputs;
    if (name in this.#assumptionInputs) return `${this.#gpu.name}.${name}`;
    return { depth: `${model.value}.depth`, layout: `${model.value}.${gpu.selectedOptions[0].text}.layout` }[name] ?? name;
  }

  #choiceOf(name, fallback) {
    return this.#chosen.get(this.#keyOf(name)) ?? fallback;
  }

  #select(name, fallbackIndex) {
    const select = this.#inputs[name];
    const index = [...select.options].findIndex((option) => option.text === this.#choiceOf(name));
    select.selectedIndex = index < 0 ? fallbackIndex : index;
  }

  // Sets every control but the one being `edited` from the user's choices, within the limits that the others set.
  #syncControls(edited) {
    const inputs = this.#inputs;
    const { load, price } = this.data;
    const fill = (input, value) => input !== edited && (input.value = value);
    this.#select("model", 0);
    this.#select("gpu", 0);
    for (const [name, input] of Object.entries(this.#assumptionInputs)) {
      fill(input, input.disabled ? this.#gpu[name] : this.#choiceOf(name, this.#gpu[name]));
    }
    const names = this.#layouts.map(({ target }) => `tp ${target.tp}, pp ${target.pp}`);
    if (edited !== inputs.layout) inputs.layout.replaceChildren(...indexedOptions(names));
    this.#select("layout", this.#layouts.findIndex((layout) => layout.chosen));
    inputs.context.max = this.#model.longest;
    fill(inputs.context, Math.min(Number(this.#choiceOf("context", load.context)) || 1, this.#model.longest));
    inputs.batch.max = this.#layout.deepest.length;
    fill(inputs.batch, this.#choiceOf("batch", load.batch));
    // Until the user moves it, the slider has no step, so that it holds the command's exact value.
    if (this.#chosen.has("acceptance")) inputs.acceptance.step = 0.01;
    fill(inputs.acceptance, this.#choiceOf("acceptance", load.acceptance));
    fill(inputs.price, this.#choiceOf("price", price ?? ""));

    const maxDepth = this.#layout.deepest[inputs.batch.value - 1];
    const depths = ["best", 0, ...oneTo(maxDepth)];
    if (inputs.depth.length !== depths.length) inputs.depth.replaceChildren(...depths.map((each) => element("option", {}, each)));
    const depth = parseInt(this.#choiceOf("depth", this.#model.depth));
    inputs.depth.value = depth >= 0 ? Math.min(depth, maxDepth) : "best";
  }

  #update(edited) {
    this.#syncControls(edited);
    const { batch, context, acceptance, price } = this.#inputs;
    const load = { batch: batch.valueAsNumber, context: context.valueAsNumber, acceptance: acceptance.valueAsNumber };
    for (const [name, readout] of Object.entries(this.#sliderReadouts)) readout.textContent = load[name];
    this.#caption.replaceChildren(element("b", {}, "Predicted, not measured"), `, with ${this.#model.drafter}.`);

    const assumptionInputs = Object.values(this.#assumptionInputs);
    const invalid = [context, price, ...assumptionInputs].find((input) => !input.checkValidity());
    if (invalid) {
      const problem = `${invalid.name}: ${invalid.validationMessage}`;
      this.#results.replaceChildren(element("p", { class: "problem pinned", role: "alert" }, problem));
      return;
    }
    const assumptions = Object.fromEntries(assumptionInputs.map((input) => [input.name, input.valueAsNumber]));
    this.#showResults(new LayoutEstimate(this.#layout, this.#gpu, assumptions), load);
  }

  #showResults(estimate, load) {
    const tiles = layoutTiles(estimate, load);
    if (estimate.maxStreams(load.context) < load.batch) {
      const advice = "It doesn't fit. Try more GPUs, a smaller batch or a shorter context.";
      this.#results.replaceChildren(element("div", { class: "tiles" }, ...tiles), element("p", { class: "problem" }, advice));
      return;
    }
    const { depth, price } = this.#inputs;
    const speed = depth.value === "best" ? estimate.bestSpeed(load) : estimate.speed(load, Number(depth.value));
    const nearIdealFraction = this.data.rule_holds;
    const charts = [
      speedupChart(estimate, load, speed, nearIdealFraction),
      stepTimeChart(estimate, load, speed),
      throughputChart(estimate, load, speed),
    ];
    this.#results.replaceChildren(
      element("div", { class: "tiles" }, ...speedTiles(estimate, load, speed, price.valueAsNumber), ...tiles),
      stackedBar(`A step takes ${formatNumber(1e3 * speed.seconds)} ms, with drafting`, speed.breakdown, speed.seconds),
      element("div", { class: "columns" }, ...charts),
    );
  }
}

export const showRoofline = (root, data) => new RooflineView(root, data);
