// The playground view: a conversation, whose last answer can be rerun with speculation off for comparison.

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

const OWN_TEXT = "Your own text"; // an entry among the examples, for what was typed before one was picked

let running = null; // the AbortController of the request that is streaming, if any
let turns = []; // each has its question, request, answer and elements, and whether it finished
let ownText = "";

const isChat = (turn) => "messages" in turn.request.body;

function requestFromForm() {
  const route = byId("route").value;
  const text = byId("prompt").value;
  const history = turns.filter(isChat).flatMap(({ question, answer }) => [
    { role: "user", content: question },
    { role: "assistant", content: answer.content },
  ]);
  const body = {
    ...(route === "completions" ? { prompt: text } : { messages: [...history, { role: "user", content: text }] }),
    max_tokens: byId("max-tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    seed: Math.floor(Math.random() * 2 ** 31), // so that the rerun samples with the same noise
    stream: true,
  };
  return { path: `v1/${route}`, body };
}

function updateButtons() {
  const focused = document.activeElement;
  const canRerun = Boolean(turns.at(-1)?.finished);
  byId("run").disabled = Boolean(running);
  byId("rerun").disabled = Boolean(running) || !canRerun;
  byId("stop").disabled = !running;
  byId("clear").disabled = Boolean(running) || !turns.length;
  if (!focused.disabled) return;
  // The focused button was just disabled, so keyboard focus moves to the next useful one.
  byId(running ? "stop" : canRerun ? "rerun" : "run").focus({ preventScroll: true });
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
  turns = turns.filter((turn) => turn.finished || turn.answer.text);
  const question = byId("prompt").value;
  const answer = new AnswerCard("With speculation");
  const cards = element("div", { class: "columns" }, answer.card);
  const section = element("section", {}, element("p", { class: "question" }, question), cards);
  const turn = { question, request: requestFromForm(), answer, cards, section, finished: false };
  turns.push(turn);
  byId("conversation").replaceChildren(...turns.map((each) => each.section));
  byId("prompt").value = "";
  section.scrollIntoView({ block: "nearest" });
  turn.finished = await streamInto(turn.request, {}, answer);
  if (!turn.finished && !answer.text) byId("prompt").value ||= question; // so that it can be sent again
  updateButtons();
}

function describeComparison(drafted, plain) {
  const ratio = drafted.tokensPerSecond / plain.tokensPerSecond;
  const text = drafted.text === plain.text ? "The same text." : "The texts differ, which the server's approximate settings allow.";
  if (!drafted.hasDrafts) return `${text} Nothing was drafted, so there are no speeds to compare.`;
  return Number.isFinite(ratio) ? `${text} Speculation ran at ${formatNumber(ratio)} times the speed.` : text;
}

async function rerun() {
  const { request, answer, cards } = turns.at(-1);
  const plain = new AnswerCard("Speculation off");
  cards.replaceChildren(answer.card, plain.card);
  plain.card.scrollIntoView({ block: "nearest" });
  const finished = await streamInto(request, { max_depth: 0 }, plain);
  if (finished) byId("verdict").textContent = describeComparison(answer, plain);
  updateButtons();
}

function clear() {
  turns = [];
  byId("conversation").replaceChildren();
  byId("verdict").textContent = "";
  byId("prompt").focus();
  updateButtons();
}

function showExample() {
  const typed = byId("prompt").value;
  if (typed && !Object.values(EXAMPLES).includes(typed)) {
    if (!ownText) byId("example").append(element("option", {}, OWN_TEXT));
    ownText = typed;
  }
  byId("prompt").value = EXAMPLES[byId("example").value] ?? ownText;
}

export function setUpPlayground() {
  byId("example").append(...Object.keys(EXAMPLES).map((name) => element("option", {}, name)));
  byId("example").addEventListener("change", showExample);
  showExample();
  byId("clear").addEventListener("click", clear);
  byId("ask").addEventListener("submit", run);
  byId("rerun").addEventListener("click", rerun);
  byId("stop").addEventListener("click", () => running.abort());
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("ask").requestSubmit();
  });
}
