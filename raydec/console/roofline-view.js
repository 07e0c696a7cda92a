// The interactive roofline: its controls, its figures and its charts.

import { lineChart, stackedBar } from "./charts.js";
import { element, shown } from "./dom.js";
import { Prediction } from "./roofline.js";

const upTo = (most) => Array.from({ length: most }, (_, at) => at + 1);
const options = (names) => names.map((name, at) => element("option", { value: at }, name));
const field = (title, input, attributes = {}) => element("label", attributes, title, input);

function tile(title, figure, value, unit = "", text = shown(value)) {
  const number = element("b", { "data-figure": figure, "data-value": value }, text); // named as in `plan --json`
  return element("div", { class: "tile" }, element("span", {}, title), number, element("small", {}, unit));
}

function fitTiles(prediction, { context }) {
  const weights = Math.max(...prediction.layout.memory.rooms.map((room) => room.weights)) / 1e9;
  const streams = prediction.streams(context);
  return [
    tile("Weights", "weights_gb_per_rank", weights, "GB a rank"),
    tile("Streams that fit", "max_streams", streams, "", streams.toLocaleString("en-US")),
    tile("Verify tax", "verify_ms_per_token", 1e3 * prediction.verifySeconds(context), "ms a token"),
  ];
}

function speedTiles(prediction, load, speed, price) {
  const { tp, pp } = prediction.layout.target;
  const cost = (1e6 * price * tp * pp) / 3600 / speed.tokensPerSecond;
  return [
    tile("Tokens a second", "tokens_per_second", speed.tokensPerSecond, load.batch > 1 ? "in total" : ""),
    tile("Speed-up", "speedup", speed.speedup, `at depth ${speed.depth}`),
    tile("Cost of 1M tokens", "cost_per_million_tokens", cost, Number.isNaN(price) ? "give a price" : ""),
  ];
}

function ruleChart(prediction, load, speed, ruleHolds) {
  const speeds = prediction.byDepth(load);
  const broken = speeds.find((each) => each.speedup < ruleHolds * each.length);
  const share = `${Math.round(100 * ruleHolds)}% of the acceptance length`;
  return lineChart({
    title: "Speed-up by depth",
    xLabel: "depth",
    lines: {
      predicted: speeds.map((each) => [each.depth, each.speedup]),
      "acceptance length": speeds.map((each) => [each.depth, each.length]),
    },
    mark: [speed.depth, speed.speedup],
    note:
      `The best depth is ${prediction.best(load).depth}. ` +
      (broken ? `From depth ${broken.depth}, the speed-up is under ${share}.` : `The speed-up stays over ${share}.`),
  });
}

function shapeChart(prediction, { batch, context }, speed) {
  const streams = Math.ceil(batch / prediction.layout.target.pp);
  const multiples = upTo(Math.max(prediction.deepest(batch) + 1, 8));
  const deep = (times) => [times * streams, 1e3 * prediction.stepSeconds(streams, times, context)];
  const wide = (times) => [times * streams, 1e3 * prediction.stepSeconds(times * streams, 1, context)];
  return lineChart({
    title: "A step, deep or wide, in ms",
    xLabel: "tokens in the step",
    lines: { "deep: drafts": multiples.map(deep), "wide: more streams": multiples.map(wide) },
    mark: deep(speed.depth + 1),
    note: speed.experts
      ? `Drafts share their stream's cache, and many of its experts. This step touches ${shown(speed.experts)} a layer.`
      : "Drafts share their stream's cache. More streams each bring their own.",
  });
}

function batchChart(prediction, load, speed) {
  const most = Math.min(prediction.streams(load.context), prediction.layout.deepest.length);
  const batches = [...new Set(upTo(64).map((step) => Math.ceil((most * step) / 64)).concat(1))].sort((a, b) => a - b);
  const line = (pick) => batches.map((batch) => [batch, pick({ ...load, batch }).tokensPerSecond]);
  return lineChart({
    title: "Tokens a second by batch",
    xLabel: "streams",
    lines: { "at the best depth": line((each) => prediction.best(each)), undrafted: line((each) => prediction.speed(each, 0)) },
    mark: [load.batch, speed.tokensPerSecond],
    note: `A stream gets ${shown(speed.tokensPerSecond / load.batch)}. Up to ${most} can run at this context.`,
  });
}

class RooflineView {
  #inputs = {};
  #assumed = {}; // an input for each figure
  #readouts = { batch: element("b"), acceptance: element("b") };
  #caption = element("p", { class: "muted" });
  #results = element("div");

  constructor(root, data) {
    this.data = data;
    const form = element("form", { class: "card" }, this.#caption, this.#controls());
    const assumptions = element("details", { class: "card" }, element("summary", {}, "Assumptions"), this.#figures());
    root.replaceChildren(form, this.#results, assumptions);
    form.addEventListener("submit", (event) => event.preventDefault());
    root.addEventListener("input", (event) => this.#update(event.target.name));
    this.#update("gpu");
  }

  get #model() {
    return this.data.models[this.#inputs.model.value];
  }

  get #gpu() {
    return this.data.gpus[this.#inputs.gpu.value];
  }

  #controls() {
    const { models, gpus, load, price } = this.data;
    const input = (name, tag, attributes = {}, ...children) =>
      (this.#inputs[name] = element(tag, { name, ...attributes }, ...children));
    const slider = (name, title, limits) =>
      field(
        element("span", {}, `${title} `, this.#readouts[name]),
        input(name, "input", { type: "range", "aria-label": title, ...limits, value: load[name] }),
      );
    const fields = [
      field("Model", input("model", "select", {}, ...options(models.map((model) => model.name))), { class: "wide" }),
      field("GPU", input("gpu", "select", {}, ...options(gpus.map((gpu) => gpu.name)))),
      field("Layout", input("layout", "select")),
      slider("batch", "Batch", { min: 1, max: load.batch }),
      field("Context", input("context", "input", { type: "number", min: 1, value: load.context, required: "" })),
      slider("acceptance", "Acceptance", { min: 0, max: 1, step: "any" }),
      field("Depth", input("depth", "select")),
      field("Price of a GPU-hour", input("price", "input", { type: "number", min: 0, step: "any", value: price ?? "" })),
    ];
    return element("div", { class: "controls" }, ...fields);
  }

  #figures() {
    const fields = Object.entries(this.data.figures).map(([name, { help, low, high }]) => {
      this.#assumed[name] = element("input", { type: "number", name, min: low, max: high, step: "any", required: "" });
      return field(`${name}: ${help}`, this.#assumed[name]);
    });
    this.#assumed.draft_layers.disabled = true; // the drafter's shapes were counted with it
    return element("div", { class: "controls" }, ...fields);
  }

  // Refills the controls that depend on the one that changed.
  #follow(changed) {
    const inputs = this.#inputs;
    const layouts = this.#model.layouts[this.#gpu.name];
    if (changed === "gpu") {
      for (const [name, input] of Object.entries(this.#assumed)) input.value = this.#gpu[name];
    }
    if (changed === "gpu" || changed === "model") {
      inputs.layout.replaceChildren(...options(layouts.map(({ target }) => `tp ${target.tp}, pp ${target.pp}`)));
      inputs.layout.value = layouts.findIndex((layout) => layout.chosen);
      inputs.context.max = this.#model.longest;
      inputs.context.value = Math.min(inputs.context.valueAsNumber || 1, this.#model.longest);
    }
    const { deepest } = layouts[inputs.layout.value];
    inputs.batch.max = deepest.length;
    const most = deepest[inputs.batch.value - 1];
    if (changed === "model" || inputs.depth.length !== most + 2) {
      const wanted = changed === "model" || !inputs.depth.length ? this.#model.depth : parseInt(inputs.depth.value);
      const depths = upTo(most + 1).map((count) => element("option", {}, count - 1));
      inputs.depth.replaceChildren(element("option", {}, "best"), ...depths);
      inputs.depth.value = Number.isInteger(wanted) ? Math.min(wanted, most) : "best";
    }
    return layouts[inputs.layout.value];
  }

  #update(changed) {
    const [layout, inputs] = [this.#follow(changed), this.#inputs];
    if (changed === "acceptance") inputs.acceptance.step = 0.01; // until then it holds the command's exact value
    const load = Object.fromEntries(["batch", "context", "acceptance"].map((name) => [name, inputs[name].valueAsNumber]));
    for (const [name, readout] of Object.entries(this.#readouts)) readout.textContent = load[name];
    this.#caption.replaceChildren(element("b", {}, "Predicted, not measured"), `, with ${this.#model.drafter}.`);
    const wrong = [inputs.context, inputs.price, ...Object.values(this.#assumed)].find((input) => !input.checkValidity());
    if (wrong) {
      const problem = `${wrong.name}: ${wrong.validationMessage}`;
      this.#results.replaceChildren(element("p", { class: "problem", role: "alert" }, problem));
      return;
    }
    const assumed = Object.fromEntries(Object.entries(this.#assumed).map(([name, input]) => [name, input.valueAsNumber]));
    this.#show(new Prediction(layout, this.#gpu, assumed), load);
  }

  #show(prediction, load) {
    const fit = fitTiles(prediction, load);
    if (prediction.streams(load.context) < load.batch) {
      const advice = "It doesn't fit. Try more GPUs, a smaller batch or a shorter context.";
      this.#results.replaceChildren(element("div", { class: "tiles" }, ...fit), element("p", { class: "problem" }, advice));
      return;
    }
    const { depth, price } = this.#inputs;
    const speed = depth.value === "best" ? prediction.best(load) : prediction.speed(load, Number(depth.value));
    const charts = [ruleChart, shapeChart, batchChart].map((draw) => draw(prediction, load, speed, this.data.rule_holds));
    this.#results.replaceChildren(
      element("div", { class: "tiles" }, ...speedTiles(prediction, load, speed, price.valueAsNumber), ...fit),
      stackedBar(`A round takes ${shown(1e3 * speed.seconds)} ms`, speed.parts, speed.seconds),
      element("div", { class: "columns" }, ...charts),
    );
  }
}

export const showRoofline = (root, data) => new RooflineView(root, data);
