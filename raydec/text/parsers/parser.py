"""Splits an answer into reasoning, content and tool calls as it arrives."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field

from raydec.text.parsers import chat_format as tags
from raydec.text.parsers.chat_format import ChatFormat, ParserOptions, ParserState, ToolCallFormat
from raydec.text.parsers.parameters import as_json, types_of
from raydec.text.parsers.reader import Reader, Reading, Sink


@dataclass
class ToolCallDelta:
    index: int
    name: str | None  # on a call's first piece
    arguments: str = ""


@dataclass
class ParsedText:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)  # at most one piece of each

    def add(self, later: "ParsedText") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        for piece in later.calls:
            if self.calls and (last := self.calls[-1]).index == piece.index:
                self.calls[-1] = ToolCallDelta(last.index, last.name, last.arguments + piece.arguments)
            else:
                self.calls.append(piece)


class _Trimmer:
    """Drops the newlines that follow a tag, and holds back the space that may come before the next."""

    def __init__(self, sink: Sink, after_tag: bool) -> None:
        self._sink, self._after_tag, self._held = sink, after_tag, ""

    def __call__(self, text: str) -> None:
        text = text.lstrip("\n") if self._after_tag else self._held + text
        self._after_tag = self._after_tag and not text
        self._sink(solid := text.rstrip())
        self._held = text[len(solid) :]

    def release(self) -> None:
        self._sink(self._held)
        self._held = ""


def _string(written: list[str]) -> str | None:
    with suppress(ValueError):
        if (text := "".join(written)).startswith('"'):
            return str(json.loads(text)).encode(errors="replace").decode()  # an escape may be half of a pair
    return None


class OutputParser:
    def __init__(self, chat_format: ChatFormat, turn: ParserOptions) -> None:
        self._chat_format, self._turn, self._reader, self._parts = chat_format, turn, Reader(chat_format), ParsedText()
        self._calls, self._closed_calls = 0, 0
        self._reading = self._read_harmony() if chat_format.dialect is ToolCallFormat.HARMONY else self._read_answer()

    @property
    def called(self) -> bool:
        """It has made a call, and left none unfinished."""
        return 0 < self._calls == self._closed_calls

    @property
    def over(self) -> bool:
        return self._turn.one_call and self.called

    def push(self, marked: str, ended: bool) -> ParsedText:
        self._reader.feed(marked, ended)
        next(self._reading, None)
        parts, self._parts = self._parts, ParsedText()
        return parts

    def _say(self, text: str) -> None:
        self._parts.text += text

    def _think(self, text: str) -> None:
        self._parts.reasoning += text

    def _open(self, name: str) -> None:
        self._parts.calls.append(ToolCallDelta(self._calls, name))
        self._calls, self._reader.record = self._calls + 1, None

    def _argue(self, text: str) -> None:
        if not self._parts.calls:
            self._parts.calls.append(ToolCallDelta(self._calls - 1, None))
        self._parts.calls[-1].arguments += text

    def _close(self, whole: bool = True) -> Reading[None]:
        self._closed_calls += whole
        while self.over:
            yield

    def _read_answer(self) -> Reading[None]:
        reader, opening = self._reader, self._turn.opening
        openers = self._chat_format.call_openers if self._turn.tools else ()
        content, tag = _Trimmer(self._say, self._chat_format.thinks), None
        if opening is ParserState.FRESH:
            space: list[str] = []
            yield from reader.skip_space(space.append)
            if (yield from reader.accept(tags.THINK)):
                opening = ParserState.REASONING
            else:
                content("".join(space))
        if opening is ParserState.REASONING:
            early = (
                openers if self._chat_format.dialect is ToolCallFormat.KIMI else ()
            )  # it may call without closing its thought
            tag = yield from reader.until(tags.END_THINK, *early, sink=_Trimmer(self._think, True))
        while tag in openers or (tag := (yield from reader.until(*openers, sink=content))):
            record = reader.record = [tag]
            yield from self._read_calls()
            if reader.record is not None:  # no name came, so it was only text
                content("".join(record))
            else:
                content = _Trimmer(self._say, True)
            reader.record = tag = None
        if not self._calls:
            content.release()

    def _read_calls(self) -> Reading[None]:
        """What follows an opener."""
        reader = self._reader
        match self._chat_format.dialect:
            case ToolCallFormat.KIMI:
                while (yield from reader.expect(tags.KIMI_CALL)):
                    label, tag = yield from reader.gather(tags.KIMI_ARGUMENTS)
                    if tag:
                        self._open(re.sub(r"^functions\.|:\d+$", "", label.strip()))
                        yield from self._read_json_arguments(tags.END_KIMI_CALL)
                yield from reader.accept(tags.END_SECTION)
            case ToolCallFormat.LAGUNA:
                yield from self._read_keyed_call()
            case ToolCallFormat.QWEN_XML:
                while (yield from reader.expect(tags.FUNCTION)):
                    yield from self._read_xml_call()
                yield from reader.accept(tags.END_CALL)
            case _:
                yield from reader.expect("[")
                while (yield from self._read_json_call()):
                    while (yield from reader.expect("}")):
                        pass  # a brace too many: small models miscount
                    if not (yield from reader.expect(",")):
                        break
                while (yield from reader.expect("]")) or (yield from reader.expect("}")):
                    pass  # the list's end, and any bracket too many
                yield from reader.expect(tags.END_CALL)

    def _read_json_arguments(self, closer: str) -> Reading[None]:
        if (yield from self._reader.expect(closer)):
            self._argue("{}")
            yield from self._close()
        else:
            yield from self._close((yield from self._reader.json_value(self._argue)))
            yield from self._reader.until(closer)

    def _read_json_call(self) -> Reading[bool]:
        """An object with a name and arguments, in either order."""
        reader, named, argued, early = self._reader, False, False, list[str]()
        more = yield from reader.expect("{")
        while more:
            key, value = list[str](), list[str]()
            if not (yield from reader.json_value(key.append)) or not (yield from reader.expect(":")):
                return False
            arguments = _string(key) in ("arguments", "parameters") and not argued
            direct = arguments and named and (yield from reader.skip_space()) == "{"
            if not (yield from reader.json_value(self._argue if direct else value.append)):
                return False
            if arguments:  # some models quote the whole object
                argued, early = True, [] if direct or value == ["null"] else [_string(value) or "".join(value)]
            elif _string(key) == "name" and not named and (name := _string(value)):
                named = True
                self._open(name)
            if named and early:
                self._argue(early.pop())
            more = yield from reader.expect(",")
        if named:
            if not argued:
                self._argue("{}")
            yield from reader.expect("}")
            yield from self._close()
        return named

    def _read_xml_call(self) -> Reading[None]:
        reader, lead = self._reader, "{"
        name, tag = yield from reader.gather(">")
        if not tag:
            return
        self._open(name := name.strip())
        while (tag := (yield from reader.until(tags.PARAMETER, tags.END_FUNCTION))) == tags.PARAMETER:
            key, _ = yield from reader.gather(">")
            yield from reader.accept("\n")  # one newline at each end is markup, and any more is the value's
            yield from self._read_value(name, key.strip(), lead, tags.END_PARAMETER, last_newline=False)
            lead = ", "
        yield from self._close_object(lead, tag is not None)

    def _read_keyed_call(self) -> Reading[None]:
        reader, lead = self._reader, "{"
        name, tag = yield from reader.gather(tags.KEY, tags.END_CALL)
        if not tag or len(name.split()) != 1:
            return
        self._open(name := name.strip())
        while tag == tags.KEY:
            key, _ = yield from reader.gather(tags.END_KEY)
            if (yield from reader.until(tags.VALUE)):
                yield from self._read_value(name, key.strip(), lead, tags.END_VALUE, last_newline=True)
                lead = ", "
            tag = yield from reader.until(tags.KEY, tags.END_CALL)
        yield from self._close_object(lead, tag is not None)

    def _close_object(self, lead: str, whole: bool) -> Reading[None]:
        if whole:  # arguments that were cut short must not parse as if they were all there
            self._argue("{}" if lead == "{" else "}")
        yield from self._close(whole)

    def _read_value(self, tool: str, key: str, lead: str, closer: str, last_newline: bool) -> Reading[None]:
        """A string goes out as it comes. Anything else must be whole before its type is known."""
        types = types_of(key, self._turn.tools[tool].parameters) if tool in self._turn.tools else set()
        self._argue(f"{lead}{json.dumps(key, ensure_ascii=False)}: ")
        if types != {"string"}:
            written, tag = yield from self._reader.gather(closer)
            self._argue(as_json(written if last_newline else written.removesuffix("\n"), types) if tag else "")
            return
        held = ""

        def escape(text: str) -> None:
            nonlocal held
            text, held = (held + text, "") if last_newline or text[-1] != "\n" else (held + text[:-1], "\n")
            self._argue(json.dumps(text, ensure_ascii=False)[1:-1])

        self._argue('"')
        if (yield from self._reader.until(closer, sink=escape)):
            self._argue('"')

    def _read_harmony(self) -> Reading[None]:
        """Messages, each with a header that names its channel and perhaps a function."""
        reader = self._reader
        if self._turn.opening is ParserState.CONTENT:
            yield from reader.until(tags.END, sink=self._say)
        while True:
            header, tag = yield from reader.gather(tags.MESSAGE)
            if not tag:
                return
            function = re.search(r"to=functions\.([^\s<]+)", header)
            if function and self._turn.tools:
                self._open(function[1])
                yield from self._read_json_arguments(tags.END)
            else:
                private = "to=" in header or re.search(rf"{re.escape(tags.CHANNEL)}\s*analysis", header)
                yield from reader.until(tags.END, sink=self._think if private else self._say)
