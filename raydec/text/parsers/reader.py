"""Reads text that is still arriving. A method is a generator, which yields when it needs more."""

from collections.abc import Callable, Generator
from typing import TypeVar

from raydec.text.parsers.chat_format import ChatFormat

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]


def _discard(text: str) -> None:
    pass


class Reader:
    """It is fed marked text. Tags are named by their spelling, and sinks get text that is spelt out."""

    def __init__(self, chat_format: ChatFormat) -> None:
        self._chat_format, self._marks = chat_format, set(chat_format.marks.values())
        self._unread = ""
        self.ended = False
        self.record: list[str] | None = None  # while set, all that is read

    def feed(self, marked: str, ended: bool) -> None:
        self._unread, self.ended = self._unread + marked, ended

    def _take(self, count: int, sink: Sink = _discard) -> None:
        text, self._unread = self._chat_format.spelt(self._unread[:count]), self._unread[count:]
        if self.record is not None:
            self.record.append(text)
        if text:
            sink(text)

    def until(self, *tags: str, sink: Sink = _discard) -> Reading[str | None]:
        """Reads through the first of the tags and returns it, or to the end. `sink` gets what lies before."""
        marks = {self._chat_format.mark(tag): tag for tag in tags}
        longest = max(map(len, marks), default=0)
        while True:
            text = self._unread
            if found := [(at, mark) for mark in marks if (at := text.find(mark)) >= 0]:
                at, mark = min(found)
                self._take(at, sink)
                self._take(len(mark))
                return marks[mark]
            if self.ended:
                self._take(len(text), sink)
                return None
            tails = range(max(len(text) - longest + 1, 0), len(text))
            self._take(next((at for at in tails if any(m.startswith(text[at:]) for m in marks)), len(text)), sink)
            yield

    def gather(self, *tags: str) -> Reading[tuple[str, str | None]]:
        pieces: list[str] = []
        tag = yield from self.until(*tags, sink=pieces.append)
        return "".join(pieces), tag

    def skip_space(self, sink: Sink = _discard) -> Reading[str]:
        """Returns the next character without reading it, or nothing at the end."""
        while True:
            self._take(len(self._unread) - len(self._unread.lstrip()), sink)
            if self._unread or self.ended:
                return self._unread[:1]
            yield

    def accept(self, tag: str) -> Reading[bool]:
        """Reads the tag, if it comes next."""
        mark = self._chat_format.mark(tag)
        while len(self._unread) < len(mark) and mark.startswith(self._unread) and not self.ended:
            yield
        found = self._unread.startswith(mark)
        self._take(len(mark) * found)
        return found

    def expect(self, tag: str) -> Reading[bool]:
        """The same, after any space."""
        yield from self.skip_space()
        return (yield from self.accept(tag))

    def json_value(self, sink: Sink) -> Reading[bool]:
        """Passes on one value as it is written, and says whether it was closed. It checks only brackets and quotes."""
        yield from self.skip_space()
        depth, quoted, escaped = 0, False, False
        while True:
            for at, character in enumerate(self._unread):
                if quoted:  # a tag inside a string is part of it
                    quoted, escaped = escaped or character != '"', not escaped and character == "\\"
                elif character in self._marks or (not depth and character in ",}]"):
                    self._take(at, sink)
                    return not depth
                else:
                    depth += (character in "{[") - (character in "}]")
                    quoted = character == '"'
                if not depth and not quoted and character in '"}]':
                    self._take(at + 1, sink)
                    return True
            self._take(len(self._unread), sink)
            if self.ended:
                return False
            yield
