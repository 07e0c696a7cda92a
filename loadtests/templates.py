"""Round-trips the real chat templates of our families: what a template writes for an answer must parse back as it.

The templates are those in llama.cpp's source. Each gets SmolLM2's vocabulary, with its own tags added as tokens.
"""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import transformers
import typer

from loadtests.llama_cpp import DEFAULT_FOLDER, LlamaCpp
from loadtests.models import SMALL_MODEL
from loadtests.report import LoadTestReport
from raydec.core.errors import RequestError
from raydec.core.request import RequestLimits, RequestUpdate, SpeculationStats
from raydec.core.sampling import SamplingParams
from raydec.inputs.processor import InputProcessor
from raydec.inputs.request import ChatInput, GenerationRequest
from raydec.inputs.tools import ToolChoice, ToolDefinition
from raydec.text.grammar_compiler import GrammarCompiler
from raydec.text.stream import Delta, TextStream
from raydec.text.tokenizer import Tokenizer

_OUR_FAMILIES = re.compile(
    r"^Qwen-|Qwen3-Coder|Qwen3\.5|Kimi-K2|gpt-oss|Laguna|granite-4|GLM-4|DeepSeek-V3\.1|Llama-3\.[123]|Mistral-(Nemo|Small)"
)
_TAG = re.compile(
    r"<\|[\w]+\|>|<\uff5c[^\uff5c]+\uff5c>|</?(?:think|tool_call|assistant)>|\[/?[A-Z_]{4,}\]"  # in real vocabularies
)
# The tags at which the model stops, by a part of the template's name, where the template ends no turn with one.
_END_TAGS = {"GLM": ("<|user|>", "<|observation|>")}
_QUESTION = {"role": "user", "content": "What is in a.py?"}
_ARGUMENTS = {"line": 12, "path": 'a "b".py'}
_PARAMETERS = {"type": "object", "properties": {"line": {"type": "integer"}, "path": {"type": "string"}}}
_TOOLS = [ToolDefinition("read", "Reads a file.", _PARAMETERS, strict=True)]
_CALL = {"id": "call_1", "type": "function", "function": {"name": "read", "arguments": _ARGUMENTS}}
_TEXT_ANSWER = {"role": "assistant", "content": "Hello."}
_CALL_ANSWER = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


def _tokenizer(template: str, folder: Path) -> Tokenizer:
    base = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    base.add_tokens(sorted(set(_TAG.findall(template))), special_tokens=True)
    base.save_pretrained(folder)
    return Tokenizer(folder, chat_template=template)


def _round_trip(tokenizer: Tokenizer, end_tokens: set[int], answer: dict[str, Any]) -> tuple[Delta, bool]:
    """Returns the parsed answer, and whether a grammar that enforces the tools lets the template's own text through."""
    limits = RequestLimits(len(tokenizer.vocabulary()), 1 << 15, tuple(end_tokens))
    grammars = GrammarCompiler(tokenizer.serialize_for_grammars(), limits)
    processor = InputProcessor(tokenizer, limits, grammars)
    choice = ToolChoice(required="tool_calls" in answer)
    chat = ChatInput([_QUESTION], _TOOLS, choice, reasoning_effort="none")
    request = processor.process(GenerationRequest(id="", input=chat, sampling=SamplingParams()))
    prompt, sampling = request.prompts[0]
    whole = ChatInput([_QUESTION, answer], _TOOLS, reasoning_effort="none", add_generation_prompt=False)
    prompt_text, whole_text = (tokenizer.decode(it, False) for it in (prompt, processor.tokenize(whole)))
    pairs = enumerate(zip(prompt_text, whole_text, strict=False))
    shared = prompt_text[: next((index for index, (a, b) in pairs if a != b), len(prompt_text))]
    shared = re.sub(r"<[^<>]*$", "", shared)  # two tags may start alike
    tokens = tokenizer.encode(whole_text[len(shared) :], add_special_tokens=False)
    tokens = tokens[: next((index for index, token in enumerate(tokens) if token in end_tokens), len(tokens))]

    stream = TextStream(tokenizer, sampling, [], request.parser_options)
    parsed = stream.push(RequestUpdate("", [*tokens, min(end_tokens)], [], SpeculationStats(), 0, "stop"))
    matcher = grammars.compile(request.grammar or "").result().deep_copy()
    return parsed, bool(matcher.consume_tokens(tokens) and matcher.is_accepting())


def main(folder: Path = DEFAULT_FOLDER) -> None:
    """Check each template with an answer in text and with a tool call."""
    report = LoadTestReport("templates", "run on llama.cpp's copies of the templates, with no model")
    for path in sorted(LlamaCpp(folder).templates_folder.glob("*.jinja")):
        if not _OUR_FAMILIES.search(path.stem):
            continue
        if ".append(" in path.read_text("utf-8"):
            report.note(path.stem, "skipped, since this copy changes a list, which transformers' Jinja forbids")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer = _tokenizer(path.read_text("utf-8"), Path(scratch))
        end_tags = [tag for part, tags in _END_TAGS.items() if part in path.stem for tag in tags]
        end_tokens = tokenizer.stop_tokens({tokenizer.vocabulary()[tag] for tag in end_tags})
        try:
            text, text_is_allowed = _round_trip(tokenizer, end_tokens, _TEXT_ANSWER)
            call, call_is_allowed = _round_trip(tokenizer, end_tokens, _CALL_ANSWER)
        except RequestError as error:
            report.check(path.stem, str(error), False)
            continue
        calls = [(each.name, json.loads(each.arguments)) for each in call.tool_calls]
        found = [text.text, call.text, calls, text_is_allowed, call_is_allowed]
        expected = ["Hello.", "", [("read", _ARGUMENTS)], True, True]
        report.check(path.stem, "as written" if found == expected else found, found == expected)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
