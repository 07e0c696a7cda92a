"""Writes the grammar of one answer, in llguidance's Lark: its reasoning, its tool calls and its format."""

import json
import re
from dataclasses import dataclass
from typing import Any

from raydec.core.errors import RequestError
from raydec.text.parsers import chat_format as tags
from raydec.text.parsers.chat_format import ChatFormat, ParserOptions, ParserState, Tool, ToolCallFormat
from raydec.text.parsers.parameters import branches, choices, standalone

# As chat templates write JSON. Free whitespace would let a model wander, and would leave fewer tokens forced.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY, _NEWLINE = "/(?s:.*)/", r'"\n"'
MAX_SUBSCHEMAS, MAX_PATTERN_LENGTH, _MOST_GRAMMAR_BYTES = 5000, 4096, 8 << 20
_NOTES = {"description", "title", "default", "examples", "$comment", "deprecated"}
_RAW_STRING_KEYS = _NOTES | {"type", "enum", "const", "minLength", "maxLength"}
_RAW_OBJECT_KEYS = _NOTES | {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
    "$schema",
}


@dataclass(frozen=True)
class OutputFormat:
    """One of the three is set."""

    schema: dict[str, Any] | None = None
    regex: str | None = None
    choices: list[str] | None = None


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _either(options: list[str]) -> str:
    return f"({' | '.join(options)})"


def _check_size(schema: dict[str, Any]) -> None:
    """llguidance's stack and time grow with these."""
    nodes: list[Any] = [schema]
    for node in nodes:
        children = node.values() if isinstance(node, dict) else node
        nodes += [child for child in children if isinstance(child, dict | list)]
    objects = [node for node in nodes if isinstance(node, dict)]
    if len(objects) > MAX_SUBSCHEMAS:
        raise RequestError("tools", f"a schema may hold up to {MAX_SUBSCHEMAS} objects")
    for node in objects:
        for pattern in (
            node.get("pattern"),
            *(keys if isinstance(keys := node.get("patternProperties"), dict) else ()),
        ):
            if isinstance(pattern, str) and len(pattern) > MAX_PATTERN_LENGTH:
                raise RequestError("tools", f"a pattern may have up to {MAX_PATTERN_LENGTH} characters")


class _Writer:
    """A method returns an expression, and adds the rules that it needs."""

    def __init__(self, chat_format: ChatFormat, turn: ParserOptions) -> None:
        self._chat_format, self._turn, self._bytes = chat_format, turn, 0
        self.rules = [f"TEXT: {_ANY}", r"BREAK: /\n{1,2}/"]

    def _rule(self, body: str, lazy: bool = False) -> str:
        name = f"r{len(self.rules)}"
        self.rules.append(f"{name}{'[lazy]' * lazy}: {body}")
        return name

    def _tag(self, tag: str) -> str:
        return f"<[{self._chat_format.tokens[tag]}]>" if tag in self._chat_format.tokens else _literal(tag)

    def _through(self, tag: str) -> str:
        """Any text, up to and with the tag."""
        return (
            f"TEXT {self._tag(tag)}" if tag in self._chat_format.tokens else self._rule(f"TEXT {_literal(tag)}", True)
        )

    def _json(self, schema: dict[str, Any]) -> str:
        _check_size(schema)
        self._bytes += len(text := json.dumps(schema | {"x-guidance": _SPACING}))
        if self._bytes > _MOST_GRAMMAR_BYTES:
            raise RequestError("tools", f"with their references, the schemas pass {_MOST_GRAMMAR_BYTES >> 20} MiB")
        return self._rule(f"%json {text}")

    def format(self, wanted: OutputFormat) -> str:
        from llguidance import regex_to_lark

        if wanted.schema is not None:
            return self._json(wanted.schema)
        if wanted.regex is not None:
            _check_size({"pattern": wanted.regex})
            return self._rule(f"/{regex_to_lark(wanted.regex, 'dw')}/")
        return self._rule(_either(list(map(_literal, wanted.choices or ()))))

    def answer(self, content: str | None) -> str:
        """`content` is None where any text will do."""
        chat_format, turn = self._chat_format, self._turn
        if chat_format.dialect is ToolCallFormat.HARMONY:
            return self._harmony(content or "TEXT")
        options, calls = [] if turn.must_call else [content or "TEXT"], self._calls() if turn.tools else ""
        if turn.tools:
            lead = self._tag if turn.must_call or content else self._through
            options += [f"{lead(opener)} {calls}" for opener in chat_format.call_openers]
        body = self._rule(_either(options))
        # Free text takes its own leading newlines, and two lexemes that overlap would be told apart too early.
        spaced = f"BREAK? {body}" if chat_format.thinks and (turn.must_call or content) else body
        if turn.opening is ParserState.CONTENT:
            return spaced
        thought = [f"{self._through(tags.END_THINK)} {spaced}"]
        if turn.tools and chat_format.dialect is ToolCallFormat.KIMI:
            thought.append(f"{self._through(tags.SECTION)} {calls}")
        if turn.opening is ParserState.REASONING:
            return _either(thought)
        return f"{self._tag(tags.THINK)} {_either(thought)} | {body}"

    def _calls(self) -> str:
        """What follows an opener."""
        dialect, tools = self._chat_format.dialect, self._turn.tools.values()
        write = {
            ToolCallFormat.KIMI: self._kimi_call,
            ToolCallFormat.LAGUNA: self._keyed_call,
            ToolCallFormat.QWEN_XML: self._xml_call,
        }
        call = self._rule(_either([write.get(dialect, self._json_call)(tool) for tool in tools]))  # type: ignore[arg-type]
        if dialect is ToolCallFormat.GRANITE:
            more = self._more(f'", " {call}')
            return f'"[" {call} {more} "]"'
        if dialect is ToolCallFormat.KIMI:
            return f"{call} {self._more(call)} {self._tag(tags.END_SECTION)}"
        pad = "" if dialect is ToolCallFormat.LAGUNA else _NEWLINE
        call = f"{pad} {call} {pad} {self._tag(tags.END_CALL)}"
        return f"{call} {self._more(f'{_NEWLINE}? {self._tag(tags.CALL)} {call}')} {_NEWLINE}?"

    def _more(self, call: str) -> str:
        return "" if self._turn.one_call else f"({call})*"

    def _arguments(self, tool: Tool) -> str:
        return self._json({"type": "object"} | (tool.parameters if tool.strict else {}))

    def _json_call(self, tool: Tool) -> str:
        head = f'{{"name": {_literal(tool.name)}, "arguments": '
        return f'{_literal(head)} {self._arguments(tool)} "}}"'

    def _kimi_call(self, tool: Tool) -> str:
        opener, middle, closer = map(self._tag, (tags.KIMI_CALL, tags.KIMI_ARGUMENTS, tags.END_KIMI_CALL))
        label = _literal(f"functions.{tool.name}:")
        return f"{opener} {label} /[0-9]{{1,4}}/ {middle} {self._arguments(tool)} {closer}"

    def _xml_call(self, tool: Tool) -> str:
        head = f'{self._tag(tags.PARAMETER)} {{key}} ">" {_NEWLINE}'
        parameters = self._parameters(tool, head, "\n", tags.END_PARAMETER, _NEWLINE)
        opener, closer = self._tag(tags.FUNCTION), self._tag(tags.END_FUNCTION)
        return f"{opener} {_literal(tool.name + '>')} {_NEWLINE} {parameters} {closer}"

    def _keyed_call(self, tool: Tool) -> str:
        gap = f"{_NEWLINE}?"
        head = f"{self._tag(tags.KEY)} {{key}} {self._tag(tags.END_KEY)} {gap} {self._tag(tags.VALUE)}"
        return f"{_literal(tool.name)} {gap} {self._parameters(tool, head, '', tags.END_VALUE, gap)}"

    def _parameters(self, tool: Tool, head: str, pad: str, closer: str, gap: str) -> str:
        """Each is `head` with its key, then its value, `pad`, `closer` and `gap`."""
        if not tool.strict:
            return f"({head.format(key='/[^<>]+/')} {self._through(closer)} {gap})*"
        schema = tool.parameters
        properties, required = schema.get("properties", {}), schema.get("required", [])
        self._refuse(tool, set(schema) - _RAW_OBJECT_KEYS)
        if isinstance(schema.get("additionalProperties"), dict):
            self._refuse(tool, {"additionalProperties"})
        if not (
            isinstance(properties, dict) and isinstance(required, list) and all(k in list(properties) for k in required)
        ):
            raise RequestError("tools", f"{tool.name}: each of `required` must be among its `properties`")
        parts = []
        for key, own in properties.items():
            self._check_apart(tool, key, options := branches(own, schema))
            values = [self._value(tool, option, pad, closer) for option in options]
            parts.append(f"({head.format(key=_literal(key))} {_either(values)} {gap}){'?' * (key not in required)}")
        return " ".join(parts)

    def _value(self, tool: Tool, schema: dict[str, Any], pad: str, closer: str) -> str:
        spelt = closer not in self._chat_format.tokens
        end = _literal(pad + closer) if spelt else f"{_literal(pad)} {self._tag(closer)}"
        if schema.get("type", "string") != "string":
            return f"{self._json(standalone(schema, tool.parameters))} {end}"
        self._refuse(tool, set(schema) - _RAW_STRING_KEYS)
        if values := choices(schema):
            return _either([self._raw(_literal(value), pad, closer) for value in values if isinstance(value, str)])
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if type(least) is not int or (most != "" and type(most) is not int):
            raise RequestError("tools", f"{tool.name}: minLength and maxLength must be integers")
        text = f"/(?s:.{{{least},{most}}})/"
        escaped = re.escape(closer).replace("/", r"\/")
        return self._raw(f"({text} & ~/(?s:.*){escaped}(?s:.*)/)" if spelt else text, pad, closer)

    def _raw(self, text: str, pad: str, closer: str) -> str:
        """One lexeme with what ends it, since the lexer never gives back what a value could have taken."""
        if closer in self._chat_format.tokens:
            return f"{self._terminal(f'{text} {_literal(pad)}')} {self._tag(closer)}"
        return self._terminal(f"{text} {_literal(pad + closer)}")

    def _terminal(self, body: str) -> str:
        self.rules.append(f"T{len(self.rules)}: {body}")
        return f"T{len(self.rules) - 1}"

    def _check_apart(self, tool: Tool, key: str, options: list[dict[str, Any]]) -> None:
        """Free text can spell any other value, so beside it no other branch's rules would hold."""
        if not options:
            raise RequestError("tools", f"{tool.name}: no value fits {key!r:.40}")
        others = [option for option in options if option.get("type", "string") != "string"]
        if any(option not in others and not choices(option) for option in options):
            for option in others:
                self._refuse(tool, set(option) - _NOTES - {"type", "minLength", "maxLength"})

    @staticmethod
    def _refuse(tool: Tool, keys: set[str]) -> None:
        if keys:
            problem = f"this model writes arguments unquoted, where strict can't enforce {min(keys)!r:.40}"
            raise RequestError("tools", f"{tool.name}: {problem}")

    def _harmony(self, content: str) -> str:
        if self._turn.opening is ParserState.CONTENT:
            return content
        channel, message = self._tag(tags.CHANNEL), self._tag(tags.MESSAGE)
        as_json = f'(" "? {self._tag(tags.CONSTRAIN)} "json" | " json")?'
        options = [] if self._turn.must_call else [f'{channel} "final" {as_json} {message} {content}']
        for tool in self._turn.tools.values():
            to = _literal(f" to=functions.{tool.name}")
            header = f'({channel} "commentary" {to} | {to} {channel} "commentary")'
            options.append(f"{header} {as_json} {message} {self._arguments(tool)}")
        asides = '"analysis"' if content != "TEXT" else '("analysis" | "commentary")'  # commentary is content too
        aside = f'{channel} {asides} {message} {self._through(tags.END)} {self._tag(tags.START)} "assistant"'
        return f"({aside})* {_either(options)}"


def needs_grammar(turn: ParserOptions, wanted: OutputFormat | None) -> bool:
    return bool(wanted or turn.must_call or turn.narrowed or any(tool.strict for tool in turn.tools.values()))


def write_grammar(chat_format: ChatFormat, turn: ParserOptions, wanted: OutputFormat | None) -> str:
    writer = _Writer(chat_format, turn)
    start = writer.answer(writer.format(wanted) if wanted else None)
    return "\n".join([f"start: {start}", *writer.rules])
