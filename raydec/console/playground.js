// Asks for an answer, and for the same one again with speculation off.

import { Answer } from "./answer.js";
import { stream } from "./api.js";
import { byId, element, shown } from "./dom.js";

const EXAMPLES = {
  "Editing: much to copy": `Rename the variable "t" to "total", and reply with only the code.

def summarize(orders, tax_rate):
    t = 0
    for order in orders:
        if order.cancelled:
            continue
        for line in order.lines:
            t += line.price * line.quantity
        t -= order.discount
    return {"orders": len(orders), "net": t, "gross": t * (1 + tax_rate)}`,
  "Code: some patterns": "Write a Python class for a queue, with push, pop, peek and size methods.",
  "Chat: little to guess": "Why is the sky blue, and why are sunsets red?",
};

let running = null; // stops the answer that is streaming
let last = null; // the request that was answered in full, and its answer

function request() {
  const route = byId("route").value;
  const text = byId("prompt").value;
  const body = {
    ...(route === "completions" ? { prompt: text } : { messages: [{ role: "user", content: text }] }),
    max_tokens: byId("max-tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    seed: Math.floor(Math.random() * 2 ** 31), // so that the rerun samples with the same noise
    stream: true,
  };
  return { path: `v1/${route}`, body };
}

function showButtons() {
  const focused = document.activeElement;
  byId("run").disabled = Boolean(running);
  byId("rerun").disabled = Boolean(running) || !last;
  byId("stop").disabled = !running;
  if (focused.disabled) byId(running ? "stop" : last ? "rerun" : "run").focus();
}

// Resolves to whether the answer is complete.
async function play({ path, body }, speculation, answer) {
  running = new AbortController();
  byId("verdict").textContent = "";
  showButtons();
  try {
    for await (const chunk of stream(path, { ...body, speculation: { detail: true, ...speculation } }, running.signal)) {
      chunk.choices.forEach((choice) => answer.add(choice));
    }
    return true;
  } catch (error) {
    answer.fail(error.name === "AbortError" ? "Stopped." : error.message);
    return false;
  } finally {
    running = null;
  }
}

async function run(event) {
  event.preventDefault();
  if (running) return;
  const [asked, answer] = [request(), new Answer("With speculation")];
  byId("answers").replaceChildren(answer.card);
  last = (await play(asked, {}, answer)) ? { asked, answer } : null;
  showButtons();
}

function verdict(drafted, plain) {
  const ratio = drafted.tokensPerSecond / plain.tokensPerSecond;
  const text = drafted.text === plain.text ? "The same text." : "The texts differ, as approximate settings allow.";
  return Number.isFinite(ratio) ? `${text} Speculation ran at ${shown(ratio)} times the speed.` : text;
}

async function rerun() {
  const plain = new Answer("Speculation off");
  byId("answers").replaceChildren(last.answer.card, plain.card);
  if (await play(last.asked, { max_depth: 0 }, plain)) byId("verdict").textContent = verdict(last.answer, plain);
  showButtons();
}

export function setUpPlayground() {
  const showExample = () => (byId("prompt").value = EXAMPLES[byId("example").value]);
  byId("example").append(...Object.keys(EXAMPLES).map((name) => element("option", {}, name)));
  byId("example").addEventListener("change", showExample);
  showExample();
  byId("ask").addEventListener("submit", run);
  byId("rerun").addEventListener("click", rerun);
  byId("stop").addEventListener("click", () => running.abort());
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("ask").requestSubmit();
  });
}
