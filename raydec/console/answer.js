// One streamed answer: its tokens by origin, a bar for each step, and its speed.

import { bar, element, percent, shown } from "./dom.js";

const LEAST_SCALE = 4; // drafts that a full bar stands for
const ROOMY_STEPS = 120;

export class Answer {
  text = "";
  #tokens = 0;
  #depths = [];
  #scale = LEAST_SCALE;
  #first = null; // when the first tokens came, and how many
  #seconds = 0;
  #speed = element("b", { class: "speed" }, "-");
  #counts = element("p", { class: "muted" }, "Waiting for the first token…");
  #bars = element("div", { class: "bars", role: "img", "aria-label": "The depth of each step" });
  #words = element("div", { class: "text", tabindex: 0, role: "region" });
  #problem = element("p", { class: "problem", role: "alert" });

  constructor(title) {
    const speed = element("p", {}, this.#speed, " tokens a second");
    const parts = [element("h2", {}, title), speed, this.#counts, this.#bars, this.#words, this.#problem];
    this.#words.ariaLabel = title;
    this.card = element("article", { class: "card answer" }, ...parts);
  }

  // After the first chunk, so that reading the prompt isn't counted. NaN until there is a second.
  get tokensPerSecond() {
    return this.#first ? (this.#tokens - this.#first.tokens) / this.#seconds : NaN;
  }

  add(choice) {
    const words = this.#words;
    const following = words.scrollHeight - words.scrollTop - words.clientHeight < 8;
    this.text += (choice.delta?.reasoning_content ?? "") + (choice.delta?.content ?? choice.text ?? "");
    if (!choice.steps?.length) return;
    choice.steps.forEach((step) => this.#addStep(step));
    this.#first ??= { at: performance.now(), tokens: this.#tokens };
    this.#seconds = (performance.now() - this.#first.at) / 1000;
    this.#speed.textContent = shown(this.tokensPerSecond);
    const steps = this.#depths.length;
    const deepest = Math.max(...this.#depths);
    const drafts = deepest ? `${shown(this.#tokens / steps)} a step, at depths of up to ${deepest}` : "no drafts";
    this.#counts.textContent = `${this.#tokens} tokens in ${steps} steps: ${drafts}`;
    if (following) words.scrollTop = words.scrollHeight;
  }

  fail(message) {
    this.#problem.textContent = message;
    this.#counts.hidden = !this.#tokens;
  }

  #addStep({ drafted, tokens }) {
    const accepted = tokens.filter((token) => token.drafted).length;
    const title = `Step ${this.#depths.push(drafted)}: depth ${drafted}, ${accepted} accepted`;
    const spans = tokens.map((token) => element("span", { class: token.drafted ? "token drafted" : "token" }, token.text));
    const step = element("span", { class: "step", title }, ...spans);
    const column = bar(drafted / this.#scale, accepted / (drafted || 1), title);
    column.classList.toggle("plain", !drafted);
    column.addEventListener("pointerenter", () => step.classList.add("marked"));
    column.addEventListener("pointerleave", () => step.classList.remove("marked"));
    this.#tokens += tokens.length;
    this.#words.append(step);
    this.#bars.append(column);
    this.#bars.classList.toggle("crowded", this.#depths.length > ROOMY_STEPS);
    if (drafted > this.#scale) {
      this.#scale = drafted;
      this.#depths.forEach((depth, at) => (this.#bars.children[at].style.height = percent(depth / drafted)));
    }
  }
}
