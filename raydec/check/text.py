"""Checks a model's tokenizer against transformers, and that what its chat template writes is parsed back."""

import json
import re
from pathlib import Path
from typing import Any

from raydec.check.finding import Finding
from raydec.core.errors import RequestError
from raydec.core.request import RequestLimits, RequestUpdate, SpeculationStats
from raydec.core.sampling import SamplingParams
from raydec.inputs.processor import InputProcessor
from raydec.inputs.request import ChatInput, GenerationRequest
from raydec.inputs.tools import ToolChoice, ToolDefinition
from raydec.text.files import as_plain_utf8
from raydec.text.grammar_compiler import GrammarCompiler
from raydec.text.parsers.chat_format import END_THINK, ParserState
from raydec.text.stream import TextStream
from raydec.text.tiktoken_model import TIKTOKEN_FILE
from raydec.text.tokenizer import Tokenizer

# Tokenizer classes differ on combining marks, digits, runs of whitespace and normalisation.
_SAMPLES = (
    "It's 1234567 km.",
    "สวัสดีครับ ภาษาไทย",
    "नमस्ते दुनिया",
    "你好世界 🎉",
    "def f():\n\t  return\r\n\n",
    " e\u0301",
)
_QUESTION = {"role": "user", "content": "What is in a.py?"}
_ARGUMENTS = {"line": 12, "path": 'a "b".py'}
_PARAMETERS = {"type": "object", "properties": {"line": {"type": "integer"}, "path": {"type": "string"}}}
_TOOL = ToolDefinition("read", "Reads a file.", _PARAMETERS, strict=True)
_CALL = {"id": "call_1", "type": "function", "function": {"name": "read", "arguments": _ARGUMENTS}}
_MAX_PROMPT_TOKENS = 1 << 15


def check_tokenizer(tokenizer: Tokenizer, folder: Path, chat_template: str | None) -> Finding:
    from transformers import AutoTokenizer

    if (folder / TIKTOKEN_FILE).exists():
        return Finding("tokenizer", "skipped", "transformers would need the code in the model's repository")
    try:
        with as_plain_utf8(folder) as readable:
            theirs = AutoTokenizer.from_pretrained(readable, trust_remote_code=False)
    except Exception as error:  # each file format raises errors of its own
        return Finding("tokenizer", "skipped", f"transformers can't load it alone: {' '.join(str(error).split()):.200}")
    for text in _SAMPLES:
        if tokenizer.encode(text) != theirs.encode(text):
            return Finding("tokenizer", "failed", f"its tokens for {text!r} differ from transformers'")
    if tokenizer.has_chat_template:
        options = {"chat_template": chat_template, "add_generation_prompt": True, "return_dict": False}
        if tokenizer.encode_chat([_QUESTION]) != theirs.apply_chat_template([_QUESTION], **options):
            return Finding("tokenizer", "failed", "its tokens for a chat differ from transformers'")
    return Finding("tokenizer", "ok", "it gives transformers' tokens")


def _round_trip(processor: InputProcessor, grammars: GrammarCompiler, answer: dict[str, Any]) -> str | None:
    """Has the template write an answer, and takes that as the model's output. Returns what went wrong, if anything."""
    tokenizer = processor.tokenizer
    tools = [_TOOL] if tokenizer.chat_format.renders_tools else []
    chat = ChatInput([_QUESTION], tools, ToolChoice(required="tool_calls" in answer), reasoning_effort="none")
    request = processor.process(GenerationRequest(id="", input=chat, sampling=SamplingParams()))
    prompt, sampling = request.prompts[0]
    options = request.parser_options
    if options and options.initial_state is ParserState.REASONING:  # this model can't be told not to reason
        answer = answer | {"reasoning_content": "It is short."}
    whole = ChatInput([_QUESTION, answer], tools, reasoning_effort="none", add_generation_prompt=False)
    prompt_text, whole_text = (tokenizer.decode(each, False) for each in (prompt, processor.tokenize(whole)))
    pairs = enumerate(zip(prompt_text, whole_text, strict=False))
    shared = prompt_text[: next((index for index, (a, b) in pairs if a != b), len(prompt_text))]
    written = whole_text[len(re.sub(r"<[^<>]*$", "", shared)) :]  # two tags may start alike
    if options and options.initial_state is ParserState.CONTENT:  # a template may close the reasoning in two ways
        written = written.removeprefix(END_THINK)
    tokens = tokenizer.encode(written, add_special_tokens=False)
    tokens = tokens[: next((index for index, it in enumerate(tokens) if it in sampling.stop_token_ids), len(tokens))]

    stream = TextStream(tokenizer, sampling, [], options)
    parsed = stream.push(RequestUpdate("", [*tokens, 0], [], SpeculationStats(), 0, "stop"))
    calls = [(call.name, call.arguments) for call in parsed.tool_calls]
    expected_calls = [(_TOOL.name, json.dumps(_ARGUMENTS))] if "tool_calls" in answer else []
    if (parsed.text.lstrip(" "), calls) != (answer["content"], expected_calls):
        return f"it writes {written!r:.200}, which is read as the text {parsed.text!r:.200} and the calls {calls}"
    if request.grammar:
        matcher = grammars.compile(request.grammar).result().deep_copy()
        if not (matcher.consume_tokens(tokens) and matcher.is_accepting()):
            return f"it writes {written!r:.200}, which the grammar of a strict tool forbids"
    return None


def check_template(tokenizer: Tokenizer, limits: RequestLimits) -> Finding:
    if not tokenizer.has_chat_template:
        return Finding("template", "skipped", "there is none, so only /v1/completions works")
    limits = RequestLimits(limits.vocab_size, _MAX_PROMPT_TOKENS, limits.eos_tokens)
    grammars = GrammarCompiler(tokenizer.serialize_for_grammars(), limits)
    processor = InputProcessor(tokenizer, limits, grammars)
    answers: list[dict[str, Any]] = [{"role": "assistant", "content": "Hello."}]
    if tokenizer.chat_format.renders_tools:
        answers.append({"role": "assistant", "content": "", "tool_calls": [_CALL]})
    try:
        problem = next(filter(None, (_round_trip(processor, grammars, answer) for answer in answers)), None)
    except RequestError as error:
        problem = str(error)
    if problem:
        return Finding("template", "failed", problem)
    tools = "and so is a tool call" if len(answers) > 1 else "but it has no tool calls that raydec can parse"
    return Finding("template", "ok", f"an answer is parsed back, {tools}")
