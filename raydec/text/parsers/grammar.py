"""Writes the grammar that constrains one answer: its reasoning, its tool calls and its output format.

The grammar is in llguidance's variant of Lark. There, `<[N]>` is the token with id N, `%json {...}` is any JSON value
that fits a schema, a name in capitals is a terminal (one lexeme), and a name in lower case is a rule.

Errors here name the field `tools`. The input processor substitutes the right one when an output format is at fault.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from raydec.core.errors import RequestError
from raydec.text.parsers import chat_format as tags
from raydec.text.parsers.chat_format import ChatFormat, InvokeTags, ParserOptions, ParserState, Tool, ToolCallFormat
from raydec.text.parsers.enforceable import SchemaRewriter
from raydec.text.parsers.patterns import FORMATS, as_full_match
from raydec.text.parsers.schema_limits import check_complexity
from raydec.text.parsers.unquoted_arguments import Schema, enum_values, expand_branches, self_contained

_MAX_TOTAL_SCHEMA_BYTES = 8 << 20  # of all the schemas in one grammar

# JSON is spaced as chat templates write it. Free whitespace would let a model wander, and would force fewer tokens.
_JSON_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NEWLINE = r'"\n"'
_QUOTE = r'"\""'
_ANY_KEY = '/[^<>"]+/'

# The schema keywords that constrain nothing.
_ANNOTATIONS = {
    *("description", "title", "default", "examples", "$comment", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "contentSchema", "discriminator"),
}
# The keywords that can be enforced where arguments are unquoted: on a string, and on the arguments' object.
_UNQUOTED_STRING_KEYWORDS = _ANNOTATIONS | {"type", "enum", "const", "minLength", "maxLength", "pattern", "format"}
_UNQUOTED_OBJECT_KEYWORDS = _ANNOTATIONS | {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
    "$schema",
}
# The lexer is greedy, so a string is ruled out as soon as it starts like another value.
_NUMBER_LOOKALIKE = r"\s*-?\d+(\.\d+)?([eE][+-]?\d+)?\s*([\n<](?s:.*))?"
_LOOKALIKES = {
    "integer": _NUMBER_LOOKALIKE,
    "number": _NUMBER_LOOKALIKE,
    "boolean": r"\s*([tT]rue|[fF]alse)\s*([\n<](?s:.*))?",
    "array": r"\s*\[(?s:.*)",
    "object": r"\s*\{(?s:.*)",
}


@dataclass(frozen=True)
class OutputFormat:
    """A constraint on an answer's content. Exactly one of the first four fields is set."""

    schema: Schema | None = None  # the content is JSON that fits this schema
    regex: str | None = None
    choices: list[str] | None = None
    grammar: str | None = None  # in GBNF or Lark
    strict: bool = False  # whether a schema is refused if any of it can't be enforced


def write_grammar(
    chat_format: ChatFormat,
    options: ParserOptions,
    output_format: OutputFormat | None,
    waived: frozenset[str] = frozenset(),
) -> tuple[str, set[str]]:
    """Returns the grammar of a whole answer, and the keywords of the output format's schema that it leaves out.

    `waived` is as `SchemaRewriter` takes it. Raises RequestError if a schema is too large or can't be enforced.
    """
    writer = _GrammarWriter(chat_format, options, waived)
    content = writer.formatted_content(output_format) if output_format else None
    start = writer.answer(content)
    return "\n".join([f"start: {start}", *writer.rules]), writer.left_out


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would silently drop it
        raise RequestError("tools", "a regular expression ends in a lone backslash")
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'  # \d and \w match only ASCII


def _as_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return str(any_to_lark(grammar))
    except Exception as error:  # the converter raises several types
        raise RequestError("tools", f"is neither Lark with a `start` rule nor valid GBNF: {error!s:.200}") from None


def _string_patterns(schema: Schema) -> tuple[list[str], set[str]]:
    """Returns the expressions that all of a string must match, and the keywords that can't be enforced on bare text."""
    required = schema.get("allOf", [])
    parts = [schema, *required] if isinstance(required, list) else [schema]
    if not all(isinstance(part, dict) and part.keys() <= {"type", "pattern"} for part in parts[1:]):
        return [], {"allOf"}
    patterns = [as_full_match(part["pattern"]) for part in parts if isinstance(part.get("pattern"), str)]
    if isinstance(schema.get("format"), str):
        patterns.append(FORMATS[schema["format"]])
    return patterns, set(schema) - _UNQUOTED_STRING_KEYWORDS - {"allOf"}


def _any_of(expressions: list[str]) -> str:
    return f"({' | '.join(expressions)})"


def _refuse_keywords(tool: Tool, keywords: set[str]) -> None:
    """Raises if a strict tool's schema uses any `keywords`, which can't be enforced on unquoted arguments."""
    if keywords:
        problem = f"this model writes arguments without quotes, so strict mode can't enforce {min(keywords)!r:.40}"
        raise RequestError("tools", f"{tool.name}: {problem}")


def _is_string(schema: Schema) -> bool:
    """A schema that names no type is treated as a string's."""
    return bool(schema.get("type", "string") == "string")


def _lookalikes(branches: list[Schema]) -> list[str]:
    """Returns expressions for the strings that would be read as a value of one of the constrained branches.

    Without quotes a string can spell any other value, so those branches' constraints hold only if it doesn't.
    """
    constrained = [branch for branch in branches if set(branch) - _ANNOTATIONS - {"type", "minLength", "maxLength"}]
    types = dict.fromkeys(str(branch.get("type")) for branch in constrained)
    return [_LOOKALIKES[name] for name in types if name in _LOOKALIKES]


class _GrammarWriter:
    """Builds one grammar. Each method returns a Lark expression, and adds to `rules` the definitions that it uses."""

    def __init__(self, chat_format: ChatFormat, options: ParserOptions, waived: frozenset[str]) -> None:
        self.left_out: set[str] = set()
        self._chat_format = chat_format
        self._waived = waived
        tools = {
            name: replace(tool, parameters=self._enforceable(tool.parameters, strict=True)) if tool.strict else tool
            for name, tool in options.tools.items()
        }
        self._options = replace(options, tools=tools)
        self._schema_bytes = 0
        self.rules = ["TEXT: /(?s:.*)/", r"BREAK: /\n{1,3}/"]

    def formatted_content(self, output_format: OutputFormat) -> str:
        if output_format.schema is not None:
            return self._json(self._enforceable(output_format.schema, output_format.strict))
        if output_format.grammar is not None:
            return self._rule(f"%lark {{\n{_as_lark(output_format.grammar)}\n}}")
        if output_format.regex is not None:
            check_complexity({"pattern": output_format.regex})
            return self._rule(_regex(output_format.regex))
        return self._rule(_any_of([_literal(choice) for choice in output_format.choices or ()]))

    def answer(self, content: str | None) -> str:
        """Matches the whole answer. `content` is the expression for its content, or None to allow any text."""
        chat_format = self._chat_format
        options = self._options
        if chat_format.tool_call_format is ToolCallFormat.HARMONY:
            return self._harmony_answer(content)

        allows_free_text = content is None and not options.tool_call_required
        alternatives = [] if options.tool_call_required else [content or "TEXT"]
        tool_calls = ""
        if options.tools:
            tool_calls = self._tool_calls()
            if chat_format.tool_call_format is ToolCallFormat.LLAMA and content is None:
                # Its calls need no tag. Beside an output format they do, since both could start with a brace.
                not_json = self._terminal(r"TEXT & ~/\s*\{(?s:.*)/")
                return f"{self._tag(tags.PYTHON_TAG)}? {tool_calls}" + (f" | {not_json}" if allows_free_text else "")
            for opener in chat_format.tool_call_openers:
                lead_in = self._text_through(opener) if allows_free_text else self._tag(opener)
                alternatives.append(f"{lead_in} {tool_calls}")
        body = self._rule(_any_of(alternatives))

        # Newlines may follow the reasoning. Free text matches them itself, and must not be given a BREAK too: the
        # lexer would have to choose between the two overlapping lexemes too early.
        after_reasoning = f"BREAK? {body}" if chat_format.has_think_tags and not allows_free_text else body
        if options.initial_state is ParserState.CONTENT:
            return after_reasoning
        from_reasoning = [f"{self._text_through(tags.END_THINK)} {after_reasoning}"]
        if options.tools and chat_format.tool_call_format is ToolCallFormat.KIMI:
            # Kimi may call a tool without closing its reasoning.
            from_reasoning.append(f"{self._text_through(tags.SECTION)} {tool_calls}")
        if options.initial_state is ParserState.REASONING:
            return _any_of(from_reasoning)
        return f"{self._tag(tags.THINK)} {_any_of(from_reasoning)} | {body}"

    def _harmony_answer(self, content: str | None) -> str:
        """Matches any number of preliminary messages, and then the final message or one tool call."""
        if self._options.initial_state is ParserState.CONTENT:
            return content or "TEXT"
        channel = self._tag(tags.CHANNEL)
        message = self._tag(tags.MESSAGE)
        content_type = f'(" "? {self._tag(tags.CONSTRAIN)} "json" | " json")?'
        last_messages = []
        if not self._options.tool_call_required:
            last_messages.append(f'{channel} "final" {content_type} {message} {content or "TEXT"}')
        for tool in self._options.tools.values():
            recipient = _literal(f" to=functions.{tool.name}")
            header = f'({channel} "commentary" {recipient} | {recipient} {channel} "commentary")'
            last_messages.append(f"{header} {content_type} {message} {self._json_arguments(tool)}")
        # Commentary reaches the client as content, so an output format rules it out.
        channel_names = '"analysis"' if content else '("analysis" | "commentary")'
        text = self._text_through(tags.END)
        preliminary = f'{channel} {channel_names} {message} {text} {self._tag(tags.START)} "assistant"'
        return f"({preliminary})* {_any_of(last_messages)}"

    def _rule(self, body: str, lazy: bool = False) -> str:
        """Defines a rule, and returns its name. A lazy rule ends at its first match."""
        name = f"r{len(self.rules)}"
        self.rules.append(f"{name}[lazy]: {body}" if lazy else f"{name}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        """Defines a terminal, and returns its name."""
        name = f"T{len(self.rules)}"
        self.rules.append(f"{name}: {body}")
        return name

    def _has_token(self, tag: str) -> bool:
        return tag in self._chat_format.tag_tokens

    def _tag(self, tag: str) -> str:
        """Matches a tag: its token if it has one, and otherwise its spelling around any DSML token."""
        if self._has_token(tag):
            return f"<[{self._chat_format.tag_tokens[tag]}]>"
        before, dsml, after = tag.partition(tags.DSML)
        return f"{_literal(before)} {self._tag(dsml)} {_literal(after)}" if after else _literal(tag)

    def _text_through(self, tag: str) -> str:
        """Matches any text, up to and including the first `tag`."""
        if self._has_token(tag):
            return f"TEXT {self._tag(tag)}"
        if after := tag.partition(tags.DSML)[2]:
            return f"{self._text_through(tags.DSML)} {_literal(after)}"
        return self._rule(f"TEXT {_literal(tag)}", lazy=True)

    def _enforceable(self, schema: Schema, strict: bool) -> Schema:
        check_complexity(schema)
        rewriter = SchemaRewriter(schema, frozenset() if strict else self._waived)
        rewritten: Schema = rewriter.rewrite(schema)
        if strict and rewriter.left_out:
            keywords = ", ".join(sorted(rewriter.left_out))
            raise RequestError("tools", f"a strict schema must be enforced whole, and this one's {keywords} can't be")
        self.left_out |= rewriter.left_out
        return rewritten

    def _json(self, schema: Schema) -> str:
        check_complexity(schema)
        text = json.dumps(schema | {"x-guidance": _JSON_SPACING})
        self._schema_bytes += len(text)
        if self._schema_bytes > _MAX_TOTAL_SCHEMA_BYTES:
            limit = f"{_MAX_TOTAL_SCHEMA_BYTES >> 20} MiB"
            raise RequestError("tools", f"the schemas, with all that they refer to, are over the limit of {limit}")
        return self._rule(f"%json {text}")

    def _tool_calls(self) -> str:
        """Matches the tool calls that follow an opener."""
        tool_call_format = self._chat_format.tool_call_format
        call_writers: dict[ToolCallFormat | None, Callable[[Tool], str]] = {
            ToolCallFormat.KIMI: self._kimi_call,
            ToolCallFormat.DEEPSEEK: self._deepseek_call,
            ToolCallFormat.MISTRAL: self._mistral_call,
            ToolCallFormat.LAGUNA: self._laguna_call,
            ToolCallFormat.QWEN_XML: self._xml_call,
            ToolCallFormat.MINIMAX: self._minimax_call,
            ToolCallFormat.DEEPSEEK_DSML: self._dsml_call,
        }
        write_call = call_writers.get(tool_call_format, self._json_call)
        call = self._rule(_any_of([write_call(tool) for tool in self._options.tools.values()]))
        if tool_call_format is ToolCallFormat.LLAMA:
            return call
        if invoke_tags := self._chat_format.invoke_tags:
            return f"{_NEWLINE} {call} {self._further_calls(call)} {self._tag(invoke_tags.end_section)}"
        if tool_call_format is ToolCallFormat.MISTRAL:
            return f"{call} {self._further_calls(f'{self._tag(tags.MISTRAL_CALLS)} {call}')}"
        if tool_call_format in (ToolCallFormat.GRANITE, ToolCallFormat.MISTRAL_JSON):
            further = self._further_calls(f'", " {call}')
            return f'"[" {call} {further} "]"'
        if tool_call_format in (ToolCallFormat.KIMI, ToolCallFormat.DEEPSEEK):
            return f"{call} {self._further_calls(call)} {self._tag(tool_call_format.value[1])}"
        padding = "" if tool_call_format is ToolCallFormat.LAGUNA else _NEWLINE
        closed_call = f"{padding} {call} {padding} {self._tag(tags.END_CALL)}"
        further = self._further_calls(f"{_NEWLINE}? {self._tag(tags.CALL)} {closed_call}")
        return f"{closed_call} {further} {_NEWLINE}?"

    def _further_calls(self, call: str) -> str:
        return "" if self._options.single_tool_call else f"({call})*"

    def _json_arguments(self, tool: Tool) -> str:
        """Matches a JSON object, which must fit the tool's schema only if the tool is strict."""
        return self._json({"type": "object"} | (tool.parameters if tool.strict else {}))

    def _json_call(self, tool: Tool) -> str:
        tool_call_format = self._chat_format.tool_call_format
        key = "parameters" if tool_call_format is ToolCallFormat.LLAMA else "arguments"
        prefix = f'{{"name": {_literal(tool.name)}, "{key}": '
        call_id = r'/, "id": "[a-zA-Z0-9]{9}"/?' if tool_call_format is ToolCallFormat.MISTRAL_JSON else ""
        return f'{_literal(prefix)} {self._json_arguments(tool)} {call_id} "}}"'

    def _deepseek_call(self, tool: Tool) -> str:
        _, _, call, separator, end_call = map(self._tag, tags.DEEPSEEK_TAGS)
        return f"{call} {_literal(tool.name)} {separator} {self._json_arguments(tool)} {end_call}"

    def _mistral_call(self, tool: Tool) -> str:
        call_id = f"({self._tag(tags.MISTRAL_CALL_ID)} /[a-zA-Z0-9]{{9}}/)?"
        return f"{_literal(tool.name)} {call_id} {self._tag(tags.MISTRAL_ARGUMENTS)} {self._json_arguments(tool)}"

    def _kimi_call(self, tool: Tool) -> str:
        call_id = f"{_literal(f'functions.{tool.name}:')} /[0-9]{{1,4}}/"
        arguments = f"{self._tag(tags.KIMI_ARGUMENTS)} {self._json_arguments(tool)}"
        return f"{self._tag(tags.KIMI_CALL)} {call_id} {arguments} {self._tag(tags.END_KIMI_CALL)}"

    def _xml_call(self, tool: Tool) -> str:
        prefix = f'{self._tag(tags.PARAMETER)} {{key}} ">" {_NEWLINE}'
        arguments = self._unquoted_arguments(tool, prefix, padding="\n", closer=tags.END_PARAMETER, separator=_NEWLINE)
        name = _literal(f"{tool.name}>")
        return f"{self._tag(tags.FUNCTION)} {name} {_NEWLINE} {arguments} {self._tag(tags.END_FUNCTION)}"

    def _invoke(self, tool: Tool, invoke_tags: InvokeTags, arguments: str) -> str:
        name = _literal(f'"{tool.name}">\n')
        return f"{self._tag(invoke_tags.invoke)} {name} {arguments} {self._tag(invoke_tags.end_invoke)} {_NEWLINE}"

    def _minimax_call(self, tool: Tool) -> str:
        prefix = f'{self._tag(tags.MINIMAX_TAGS.parameter)} {_QUOTE} {{key}} {_QUOTE} ">"'
        arguments = self._unquoted_arguments(tool, prefix, "", tags.MINIMAX_TAGS.end_parameter, separator=_NEWLINE)
        return self._invoke(tool, tags.MINIMAX_TAGS, arguments)

    def _dsml_call(self, tool: Tool) -> str:
        prefix = f'{self._tag(tags.DSML_TAGS.parameter)} {_QUOTE} {{key}} /" string="(true|false)">/'
        before, dsml, after = tags.DSML_TAGS.end_parameter.partition(tags.DSML)
        arguments = self._unquoted_arguments(tool, prefix, before, closer=dsml, separator=_literal(f"{after}\n"))
        return self._invoke(tool, tags.DSML_TAGS, arguments)

    def _laguna_call(self, tool: Tool) -> str:
        separator = f"{_NEWLINE}?"
        prefix = f"{self._tag(tags.KEY)} {{key}} {self._tag(tags.END_KEY)} {separator} {self._tag(tags.VALUE)}"
        arguments = self._unquoted_arguments(tool, prefix, padding="", closer=tags.END_VALUE, separator=separator)
        return f"{_literal(tool.name)} {separator} {arguments}"

    def _unquoted_arguments(self, tool: Tool, prefix: str, padding: str, closer: str, separator: str) -> str:
        """Matches a call's arguments, each written as: prefix, value, padding, closer, separator.

        `prefix` and `separator` are expressions, and `prefix` has `{key}` in place of the argument's name. `padding`
        is literal text, and `closer` is a tag.
        """
        if not tool.strict:
            return f"({prefix.format(key=_ANY_KEY)} {self._text_through(closer)} {separator})*"
        schema = tool.parameters
        _refuse_keywords(tool, set(schema) - _UNQUOTED_OBJECT_KEYWORDS)
        if isinstance(schema.get("additionalProperties"), dict):
            _refuse_keywords(tool, {"additionalProperties"})
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        well_formed = isinstance(properties, dict) and isinstance(required, list)
        if not well_formed or not all(isinstance(key, str) and key in properties for key in required):
            raise RequestError("tools", f"{tool.name}: each name in `required` must be among its `properties`")

        arguments = []
        for key, property_schema in properties.items():
            if property_schema is False and key not in required:
                continue
            branches = expand_branches(property_schema, schema)
            if not branches:
                raise RequestError("tools", f"{tool.name}: no value fits {key!r:.40}")
            lookalikes = _lookalikes(branches)
            values = [self._unquoted_value(tool, branch, lookalikes, padding, closer) for branch in branches]
            argument = f"({prefix.format(key=_literal(key))} {_any_of(values)} {separator})"
            arguments.append(argument if key in required else f"{argument}?")
        return " ".join(arguments)

    def _unquoted_value(self, tool: Tool, schema: Schema, lookalikes: list[str], padding: str, closer: str) -> str:
        """Matches one value, its padding and the closing tag. A string is bare text, and any other value is JSON."""
        if not _is_string(schema):
            value = self._json(self_contained(schema, tool.parameters))
            if self._has_token(closer):
                return f"{value} {_literal(padding)} {self._tag(closer)}"
            return f"{value} {_literal(padding + closer)}"

        patterns, other_keywords = _string_patterns(schema)
        _refuse_keywords(tool, other_keywords)
        if values := enum_values(schema):
            literals = [_literal(value) for value in values if isinstance(value, str)]
            return _any_of([self._unquoted_string(literal, padding, closer) for literal in literals])
        min_length = schema.get("minLength", 0)
        max_length = schema.get("maxLength", "")  # an empty upper bound in the regular expression
        if type(min_length) is not int or (max_length != "" and type(max_length) is not int):
            raise RequestError("tools", f"{tool.name}: minLength and maxLength must be integers")
        text = f"/(?s:.{{{min_length},{max_length}}})/"
        if conditions := [*map(_regex, patterns), *(f"~{_regex(each)}" for each in lookalikes)]:
            text = f"({' & '.join([text, *conditions])})"
        if not self._has_token(closer):  # the text must not contain the tag's spelling
            escaped_closer = re.escape(closer).replace("/", r"\/")
            text = f"({text} & ~/(?s:.*){escaped_closer}(?s:.*)/)"
        return self._unquoted_string(text, padding, closer)

    def _unquoted_string(self, text: str, padding: str, closer: str) -> str:
        """Makes one lexeme of a string and the characters that end it.

        The lexer is greedy and never backtracks, so a lexeme for the string alone would swallow those characters.
        """
        if self._has_token(closer):
            terminal = self._terminal(f"{text} {_literal(padding)}")
            return f"{terminal} {self._tag(closer)}"
        return self._terminal(f"{text} {_literal(padding + closer)}")
