"""The tool and reasoning parser: splits a model's answer into reasoning, content and tool calls as it is generated."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field

from raydec.text.parsers import chat_format as tags
from raydec.text.parsers.chat_format import ChatFormat, InvokeTags, ParserOptions, ParserState, ToolCallFormat
from raydec.text.parsers.reader import IncrementalReader, Parsing, Sink
from raydec.text.parsers.unquoted_arguments import argument_to_json, argument_types

_AROUND_NAMES = " \n\"'"  # in an XML attribute


@dataclass
class ToolCallDelta:
    """A fragment of one tool call."""

    index: int  # which of the answer's tool calls it belongs to
    name: str | None  # set on a call's first fragment only
    arguments: str = ""  # the next piece of the arguments' JSON


@dataclass
class ParsedText:
    """A stretch of an answer, split into its parts."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)  # at most one fragment of each call

    def append_text(self, later: "ParsedText") -> None:
        """Appends the stretch that follows this one, and joins fragments of the same tool call."""
        self.text += later.text
        self.reasoning += later.reasoning
        for fragment in later.tool_calls:
            if self.tool_calls and self.tool_calls[-1].index == fragment.index:
                last = self.tool_calls[-1]
                self.tool_calls[-1] = ToolCallDelta(last.index, last.name, last.arguments + fragment.arguments)
            else:
                self.tool_calls.append(fragment)


class _TrimmingSink:
    """Removes the whitespace that a chat format puts around its tags.

    It drops the newlines that follow a tag, and holds back trailing whitespace in case another tag comes next.
    """

    def __init__(self, sink: Sink, after_tag: bool) -> None:
        self._sink = sink
        self._after_tag = after_tag
        self._pending = ""

    def __call__(self, text: str) -> None:
        text = text.lstrip("\n") if self._after_tag else self._pending + text
        if text:
            self._after_tag = False
        trimmed = text.rstrip()
        self._sink(trimmed)
        self._pending = text[len(trimmed) :]

    def flush(self, keeps_last_newline: bool) -> None:
        self._sink(self._pending if keeps_last_newline else self._pending.removesuffix("\n"))
        self._pending = ""


def _decode_json_string(pieces: list[str]) -> str | None:
    """Joins the pieces of a JSON value, and decodes it. Returns None unless it is a valid string."""
    text = "".join(pieces)
    if text.startswith('"'):
        with suppress(ValueError):
            return str(json.loads(text)).encode(errors="replace").decode()  # an escape may be a lone surrogate
    return None


class OutputParser:
    """Parses one answer incrementally. The result doesn't depend on how the text is divided among calls to `push`.

    The `_parse_*` methods are generators that suspend when the reader runs out of text (see `reader.py`).
    """

    def __init__(self, chat_format: ChatFormat, options: ParserOptions) -> None:
        self._chat_format = chat_format
        self._options = options
        self._reader = IncrementalReader(chat_format)
        self._parsed = ParsedText()  # since the last push
        self._num_calls_started = 0
        self._num_calls_completed = 0
        is_harmony = chat_format.tool_call_format is ToolCallFormat.HARMONY
        self._parsing = self._parse_harmony() if is_harmony else self._parse_answer()

    @property
    def has_complete_calls(self) -> bool:
        """Whether the answer has at least one tool call, and none that is unfinished."""
        return 0 < self._num_calls_started == self._num_calls_completed

    @property
    def finished(self) -> bool:
        """Whether the answer must end here, because it has made the only tool call that it may."""
        return self._options.single_tool_call and self.has_complete_calls

    def push(self, marked_text: str, ended: bool) -> ParsedText:
        """Takes the next piece of marked text (see `chat_format.py`), and returns all that can now be sent."""
        self._reader.feed(marked_text, ended)
        next(self._parsing, None)
        parsed = self._parsed
        self._parsed = ParsedText()
        return parsed

    def _emit_content(self, text: str) -> None:
        self._parsed.text += text

    def _emit_reasoning(self, text: str) -> None:
        self._parsed.reasoning += text

    def _start_call(self, name: str) -> None:
        self._parsed.tool_calls.append(ToolCallDelta(self._num_calls_started, name))
        self._num_calls_started += 1
        self._reader.captured = None  # the text since the opener is a tool call, and won't be needed as content

    def _emit_arguments(self, text: str) -> None:
        if not self._parsed.tool_calls:
            self._parsed.tool_calls.append(ToolCallDelta(self._num_calls_started - 1, name=None))
        self._parsed.tool_calls[-1].arguments += text

    def _end_call(self, complete: bool) -> Parsing[None]:
        """Ends the current tool call. If no other may follow, parsing never resumes."""
        if complete:
            self._num_calls_completed += 1
        while self.finished:
            yield

    def _parse_answer(self) -> Parsing[None]:
        """Parses every format but Harmony: optional reasoning, and then content with tool calls in it."""
        reader = self._reader
        openers = self._chat_format.tool_call_openers if self._options.tools else ()
        continues_content = self._options.continues_message and self._options.initial_state is ParserState.CONTENT
        content = _TrimmingSink(self._emit_content, self._chat_format.has_think_tags and not continues_content)
        tag = yield from self._parse_reasoning(content, openers)
        if openers and self._chat_format.tool_call_format is ToolCallFormat.LLAMA:
            yield from self._parse_bare_call(content)
        if tag not in openers:
            tag = yield from reader.read_until(*openers, sink=content)
        while tag:
            captured = [tag]
            reader.captured = captured
            yield from self._parse_tool_calls()
            if reader.captured is not None:  # no function name followed the opener, so it was ordinary content
                content("".join(captured))
            else:
                content = _TrimmingSink(self._emit_content, after_tag=True)
            reader.captured = None
            tag = yield from reader.read_until(*openers, sink=content)
        if not self._num_calls_started:
            content.flush(keeps_last_newline=not self._chat_format.ends_with_newline)

    def _parse_bare_call(self, content: Sink) -> Parsing[None]:
        """An answer that starts with a JSON object is a call if that names a tool, and is otherwise content."""
        captured: list[str] = []
        self._reader.captured = captured
        yield from self._parse_json_call(only_offered=True)
        if self._reader.captured is not None:
            content("".join(captured))
        self._reader.captured = None

    def _parse_reasoning(self, content: Sink, openers: tuple[str, ...]) -> Parsing[str | None]:
        """Parses the reasoning section, if the answer has one. Returns the tag that ended it."""
        reader = self._reader
        if self._options.initial_state is ParserState.CONTENT:
            return None
        if self._options.initial_state is ParserState.UNDECIDED:
            whitespace: list[str] = []
            yield from reader.skip_whitespace(whitespace.append)
            if not (yield from reader.accept(tags.THINK)):
                content("".join(whitespace))
                return None
        closers = [tags.END_THINK]
        if self._chat_format.tool_call_format is ToolCallFormat.KIMI:
            closers += openers  # Kimi may call a tool without closing its reasoning
        reasoning = _TrimmingSink(self._emit_reasoning, after_tag=not self._options.continues_message)
        return (yield from reader.read_until(*closers, sink=reasoning))

    def _parse_tool_calls(self) -> Parsing[None]:
        """Parses the tool calls that follow one opener."""
        reader = self._reader
        match self._chat_format.tool_call_format:
            case ToolCallFormat.KIMI | ToolCallFormat.DEEPSEEK:
                _, end_section, call, arguments, end_call = self._chat_format.tool_call_format.value
                while (yield from reader.accept_after_space(call)):
                    yield from self._parse_named_call(arguments, end_call)
                yield from reader.accept(end_section)
            case ToolCallFormat.MISTRAL:
                yield from self._parse_mistral_call()
            case ToolCallFormat.LAGUNA:
                yield from self._parse_laguna_call()
            case _ if invoke_tags := self._chat_format.invoke_tags:
                while (yield from reader.accept_after_space(invoke_tags.invoke)):
                    yield from self._parse_invoke(invoke_tags)
                yield from reader.accept(invoke_tags.end_section)
            case ToolCallFormat.QWEN_XML:
                while (yield from reader.accept_after_space(tags.FUNCTION)):
                    yield from self._parse_xml_call()
                yield from reader.accept(tags.END_CALL)
            case _:
                yield from self._parse_json_calls()

    def _parse_mistral_call(self) -> Parsing[None]:
        """Parses `NAME`, perhaps an id, and the arguments as JSON. Nothing closes the call."""
        name, tag = yield from self._reader.collect_until(tags.MISTRAL_CALL_ID, tags.MISTRAL_ARGUMENTS)
        if tag == tags.MISTRAL_CALL_ID:
            tag = yield from self._reader.read_until(tags.MISTRAL_ARGUMENTS)
        if tag:
            self._start_call(name.strip())
            yield from self._end_call((yield from self._reader.read_json_value(self._emit_arguments)))

    def _parse_named_call(self, separator: str, closer: str) -> Parsing[None]:
        """Parses `NAME` or Kimi's `functions.NAME:INDEX`, and then the arguments as JSON."""
        call_id, tag = yield from self._reader.collect_until(separator)
        if tag:
            self._start_call(re.sub(r"^functions\.|:\d+$", "", call_id.strip()))
            yield from self._parse_json_arguments(closer)

    def _parse_json_arguments(self, closer: str) -> Parsing[None]:
        """Parses a call's arguments, written as one JSON value or left out, and consumes the `closer` tag."""
        if (yield from self._reader.accept_after_space(closer)):
            self._emit_arguments("{}")
            yield from self._end_call(complete=True)
        else:
            complete = yield from self._reader.read_json_value(self._emit_arguments)
            yield from self._end_call(complete)
            yield from self._reader.read_until(closer)

    def _parse_json_calls(self) -> Parsing[None]:
        """Parses one JSON call or a list of them. Small models miscount brackets, so extra closing ones are skipped."""
        reader = self._reader
        yield from reader.accept_after_space("[")
        while (yield from self._parse_json_call()):
            while (yield from reader.accept_after_space("}")):
                pass
            if not (yield from reader.accept_after_space(",")):
                break
        while (yield from reader.accept_after_space("]")) or (yield from reader.accept_after_space("}")):
            pass
        yield from reader.accept_after_space(tags.END_CALL)

    def _parse_json_call(self, only_offered: bool = False) -> Parsing[bool]:
        """Parses an object with a name and arguments, in either order. Returns whether it was a whole tool call."""
        reader = self._reader
        has_name = False
        has_arguments = False
        pending_arguments: str | None = None  # arguments can't be sent before the name
        has_member = yield from reader.accept_after_space("{")
        while has_member:
            key_pieces: list[str] = []
            if not (yield from reader.read_json_value(key_pieces.append)):
                return False
            if not (yield from reader.accept_after_space(":")):
                return False
            key = _decode_json_string(key_pieces)
            is_arguments = key in ("arguments", "parameters") and not has_arguments
            streamed = is_arguments and has_name and (yield from reader.skip_whitespace()) == "{"
            value_pieces: list[str] = []
            if not (yield from reader.read_json_value(self._emit_arguments if streamed else value_pieces.append)):
                return False

            if is_arguments:
                has_arguments = True
                if not streamed and value_pieces != ["null"]:
                    # Some models write the arguments as a string that holds the object.
                    pending_arguments = _decode_json_string(value_pieces) or "".join(value_pieces)
            elif key == "name" and not has_name and (name := _decode_json_string(value_pieces)):
                if only_offered and name not in self._options.tools:
                    return False
                has_name = True
                self._start_call(name)
            if has_name and pending_arguments is not None:
                self._emit_arguments(pending_arguments)
                pending_arguments = None
            has_member = yield from reader.accept_after_space(",")
        if has_name:
            if not has_arguments:
                self._emit_arguments("{}")
            yield from reader.accept_after_space("}")
            yield from self._end_call(complete=True)
        return has_name

    def _parse_xml_call(self) -> Parsing[None]:
        """Parses `NAME>`, any number of `<parameter=KEY>VALUE</parameter>`, and `</function>`."""
        reader = self._reader
        name, tag = yield from reader.collect_until(">")
        if not tag:
            return
        name = name.strip()
        self._start_call(name)
        first = True
        tag = yield from reader.read_until(tags.PARAMETER, tags.END_FUNCTION)
        while tag == tags.PARAMETER:
            key, _ = yield from reader.collect_until(">")
            # One newline at each end of a value belongs to the format. Any others belong to the value.
            yield from reader.accept("\n")
            yield from self._parse_unquoted_argument(name, key.strip(), first, tags.END_PARAMETER, strip_newline=True)
            first = False
            tag = yield from reader.read_until(tags.PARAMETER, tags.END_FUNCTION)
        yield from self._end_unquoted_call(has_arguments=not first, complete=tag is not None)

    def _parse_invoke(self, invoke_tags: InvokeTags) -> Parsing[None]:
        """Parses `"NAME">`, any number of `<parameter name="KEY">VALUE</parameter>`, and `</invoke>`.

        DeepSeek follows the key with `string="true"` or `string="false"`.
        """
        reader = self._reader
        name, tag = yield from reader.collect_until(">")
        if not tag:
            return
        name = name.strip(_AROUND_NAMES)
        self._start_call(name)
        first = True
        tag = yield from reader.read_until(invoke_tags.parameter, invoke_tags.end_invoke)
        while tag == invoke_tags.parameter:
            attributes, _ = yield from reader.collect_until(">")
            key, _, is_string = (each.strip(_AROUND_NAMES) for each in attributes.partition('" string='))
            closer = invoke_tags.end_parameter
            yield from self._parse_unquoted_argument(name, key, first, closer, said_string=is_string == "true")
            first = False
            tag = yield from reader.read_until(invoke_tags.parameter, invoke_tags.end_invoke)
        yield from self._end_unquoted_call(has_arguments=not first, complete=tag is not None)

    def _parse_laguna_call(self) -> Parsing[None]:
        """Parses `NAME`, any number of `<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`, and `</tool_call>`."""
        reader = self._reader
        name, tag = yield from reader.collect_until(tags.KEY, tags.END_CALL)
        if not tag or len(name.split()) != 1:
            return
        name = name.strip()
        self._start_call(name)
        first = True
        while tag == tags.KEY:
            key, _ = yield from reader.collect_until(tags.END_KEY)
            if (yield from reader.read_until(tags.VALUE)):
                yield from self._parse_unquoted_argument(name, key.strip(), first, tags.END_VALUE)
                first = False
            tag = yield from reader.read_until(tags.KEY, tags.END_CALL)
        yield from self._end_unquoted_call(has_arguments=not first, complete=tag is not None)

    def _end_unquoted_call(self, has_arguments: bool, complete: bool) -> Parsing[None]:
        """Closes the arguments' object. A truncated call's is left open, so that no client takes it for complete."""
        if complete:
            self._emit_arguments("}" if has_arguments else "{}")
        yield from self._end_call(complete)

    def _parse_unquoted_argument(
        self, tool_name: str, key: str, first: bool, closer: str, strip_newline: bool = False, said_string: bool = False
    ) -> Parsing[None]:
        """Emits the value before the `closer` tag as a member of a JSON object.

        A value that can only be a string is streamed. Any other is buffered, because its type depends on all of its
        text. `strip_newline` drops one newline from the end of the value. `said_string` means that the model
        marked it as a string, which settles what the schema leaves open, unless a grammar has enforced that.
        """
        tool = self._options.tools.get(tool_name)
        types = argument_types(key, tool.parameters) if tool else set()
        if said_string and (not types or "string" in types) and not (tool and tool.strict):
            types = {"string"}
        separator = "{" if first else ", "
        self._emit_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
        if types == {"string"}:
            yield from self._parse_unquoted_string(closer, strip_newline)
            return
        text, tag = yield from self._reader.collect_until(closer)
        if strip_newline:
            text = text.removesuffix("\n")
        self._emit_arguments(argument_to_json(text, types) if tag else "")

    def _parse_unquoted_string(self, closer: str, strip_newline: bool) -> Parsing[None]:
        pending_newline = ""  # held back until it is known not to be the value's last character

        def emit_escaped(text: str) -> None:
            nonlocal pending_newline
            text = pending_newline + text
            pending_newline = ""
            if strip_newline and text.endswith("\n"):
                text = text[:-1]
                pending_newline = "\n"
            self._emit_arguments(json.dumps(text, ensure_ascii=False)[1:-1])

        self._emit_arguments('"')
        if (yield from self._reader.read_until(closer, sink=emit_escaped)):
            self._emit_arguments('"')

    def _parse_harmony(self) -> Parsing[None]:
        """Parses a series of messages, each with a header that names its channel and perhaps a function to call."""
        reader = self._reader
        if self._options.initial_state is ParserState.CONTENT:
            yield from reader.read_until(tags.END, sink=self._emit_content)
        while True:
            header, tag = yield from reader.collect_until(tags.MESSAGE)
            if not tag:
                return
            function = re.search(r"to=functions\.([^\s<]+)", header)
            if function and self._options.tools:
                self._start_call(function[1])
                yield from self._parse_json_arguments(tags.END)
            else:
                is_reasoning = "to=" in header or re.search(rf"{re.escape(tags.CHANNEL)}\s*analysis", header)
                sink = self._emit_reasoning if is_reasoning else self._emit_content
                yield from reader.read_until(tags.END, sink=sink)
