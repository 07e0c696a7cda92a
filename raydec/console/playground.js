// The playground view: streams a completion, and can rerun the same request with speculation off for comparison.

import { AnswerCard } from "./answer.js";
import { streamChunks } from "./api.js";
import { byId, element, formatNumber } from "./dom.js";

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

let running = null; // the AbortController of the request that is streaming, if any
let lastCompleted = null; // the last request that finished, and its answer

function requestFromForm() {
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

function updateButtons() {
  const focused = document.activeElement;
  byId("run").disabled = Boolean(running);
  byId("rerun").disabled = Boolean(running) || !lastCompleted;
  byId("stop").disabled = !running;
  if (!focused.disabled) return;
  // The focused button was just disabled, so keyboard focus moves to the next useful one.
  if (running) byId("stop").focus();
  else if (lastCompleted) byId("rerun").focus();
  else byId("run").focus();
}

// Streams a response into an answer card. Resolves to whether it finished, rather than failed or was stopped.
async function streamInto({ path, body }, speculation, answer) {
  running = new AbortController();
  byId("verdict").textContent = "";
  updateButtons();
  try {
    const withStepDetail = { ...body, speculation: { detail: true, ...speculation } };
    for await (const chunk of streamChunks(path, withStepDetail, running.signal)) {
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
  const request = requestFromForm();
  const answer = new AnswerCard("With speculation");
  byId("answers").replaceChildren(answer.card);
  const finished = await streamInto(request, {}, answer);
  lastCompleted = finished ? { request, answer } : null;
  updateButtons();
}

function describeComparison(drafted, plain) {
  const ratio = drafted.tokensPerSecond / plain.tokensPerSecond;
  const text = drafted.text === plain.text ? "The same text." : "The texts differ, which the server's approximate settings allow.";
  return Number.isFinite(ratio) ? `${text} Speculation ran at ${formatNumber(ratio)} times the speed.` : text;
}

async function rerun() {
  const plain = new AnswerCard("Speculation off");
  byId("answers").replaceChildren(lastCompleted.answer.card, plain.card);
  const finished = await streamInto(lastCompleted.request, { max_depth: 0 }, plain);
  if (finished) byId("verdict").textContent = describeComparison(lastCompleted.answer, plain);
  updateButtons();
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
