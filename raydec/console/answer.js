// A card that shows one streamed answer: its text with accepted draft tokens marked, a bar per step, and its speed.

import { bar, element, formatNumber, percent } from "./dom.js";

const MIN_FULL_BAR_DEPTH = 4; // a full-height bar stands for at least this many draft tokens
const MAX_SPACED_BARS = 120; // more bars than this are packed closer together
const AUTOSCROLL_PIXELS = 8; // the text follows new tokens while it is scrolled to within this of its end

export class AnswerCard {
  text = ""; // with any reasoning
  content = "";
  #numTokens = 0;
  #depths = []; // the draft tokens that each step verified
  #fullBarDepth = MIN_FULL_BAR_DEPTH;
  #firstChunk = null; // when it arrived, and how many tokens it had
  #decodeSeconds = 0;
  #speed = element("b", { class: "speed" }, "-");
  #counts = element("p", { class: "muted" }, "Waiting for the first token…");
  #bars = element("div", { class: "bars", role: "img", "aria-label": "The depth of each step" });
  #textBox = element("div", { class: "text", tabindex: 0, role: "region" });
  #ending = element("p", { class: "note muted" });
  #problem = element("p", { class: "problem", role: "alert" });

  constructor(title) {
    const speed = element("p", {}, this.#speed, " tokens per second");
    const parts = [element("h2", {}, title), speed, this.#counts, this.#bars, this.#textBox, this.#ending, this.#problem];
    this.#textBox.ariaLabel = title;
    this.card = element("article", { class: "card answer" }, ...parts);
  }

  // The decode speed, counted from the first chunk so that prefill is left out. It is NaN until a second chunk arrives.
  get tokensPerSecond() {
    return this.#firstChunk ? (this.#numTokens - this.#firstChunk.tokens) / this.#decodeSeconds : NaN;
  }

  get hasDrafts() {
    return this.#depths.some(Boolean);
  }

  // Appends one streamed choice, which must have been requested with `speculation.detail`.
  add(choice) {
    const textBox = this.#textBox;
    const scrolledToEnd = textBox.scrollHeight - textBox.scrollTop - textBox.clientHeight < AUTOSCROLL_PIXELS;
    const content = choice.delta?.content ?? choice.text ?? "";
    this.text += (choice.delta?.reasoning_content ?? "") + content;
    this.content += content;
    if (choice.finish_reason === "length") this.#ending.textContent = "Cut short: it reached Max tokens, or the end of the context.";
    if (!choice.steps?.length) return;
    choice.steps.forEach((step) => this.#addStep(step));
    this.#firstChunk ??= { at: performance.now(), tokens: this.#numTokens };
    this.#decodeSeconds = (performance.now() - this.#firstChunk.at) / 1000;
    this.#speed.textContent = formatNumber(this.tokensPerSecond);
    const steps = this.#depths.length;
    const maxDepth = Math.max(...this.#depths);
    const drafts = maxDepth ? `${formatNumber(this.#numTokens / steps)} per step, at depths of up to ${maxDepth}` : "no drafts";
    this.#counts.textContent = `${this.#numTokens} tokens in ${steps} steps: ${drafts}`;
    if (scrolledToEnd) textBox.scrollTop = textBox.scrollHeight;
  }

  fail(message) {
    this.#problem.textContent = message;
    this.#counts.hidden = !this.#numTokens;
  }

  // `drafted` is the number of draft tokens that the step verified, and `tokens` are those that it output.
  #addStep({ drafted, tokens }) {
    const accepted = tokens.filter((token) => token.drafted).length;
    this.#depths.push(drafted);
    const title = `Step ${this.#depths.length}: depth ${drafted}, ${accepted} accepted`;
    const spans = tokens.map((token) => element("span", { class: token.drafted ? "token drafted" : "token" }, token.text));
    const step = element("span", { class: "step", title }, ...spans);
    const column = bar(drafted / this.#fullBarDepth, accepted / (drafted || 1), title);
    column.classList.toggle("plain", !drafted);
    column.addEventListener("pointerenter", () => step.classList.add("marked"));
    column.addEventListener("pointerleave", () => step.classList.remove("marked"));
    this.#numTokens += tokens.length;
    this.#textBox.append(step);
    this.#bars.append(column);
    this.#bars.classList.toggle("crowded", this.#depths.length > MAX_SPACED_BARS);
    if (drafted > this.#fullBarDepth) {
      this.#fullBarDepth = drafted;
      this.#depths.forEach((depth, index) => (this.#bars.children[index].style.height = percent(depth / drafted)));
    }
  }
}
