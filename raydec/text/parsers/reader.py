"""Parsing primitives for text that is still arriving.

Each reading method is a generator that yields when it needs more text, and returns its result. A parser calls it with
`yield from`, and so can be written as if the whole text were already there.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from raydec.text.parsers.chat_format import ChatFormat

T = TypeVar("T")
Parsing = Generator[None, None, T]  # a suspended parse that will return a T
Sink = Callable[[str], None]  # receives text as it is consumed


def _discard(text: str) -> None:
    pass


class IncrementalReader:
    """Consumes marked text (see `chat_format.py`). Callers name tags by spelling, and sinks never receive a marker."""

    def __init__(self, chat_format: ChatFormat) -> None:
        self._chat_format = chat_format
        self._markers = set(chat_format.marker_by_token.values())
        self._buffer = ""  # received, and not yet consumed
        self._ended = False
        self.captured: list[str] | None = None  # while this is a list, all consumed text is appended to it

    def feed(self, marked_text: str, ended: bool) -> None:
        self._buffer += marked_text
        self._ended = ended

    def _consume(self, num_chars: int, sink: Sink = _discard) -> None:
        text = self._chat_format.from_marked(self._buffer[:num_chars])
        self._buffer = self._buffer[num_chars:]
        if self.captured is not None:
            self.captured.append(text)
        if text:
            sink(text)

    def read_until(self, *tags: str, sink: Sink = _discard) -> Parsing[str | None]:
        """Consumes text up to and including the earliest of `tags`, and passes the text before the tag to `sink`.

        Returns the tag, or None if the text ended first.
        """
        tag_by_marker = {self._chat_format.marker(tag): tag for tag in tags}
        longest = max(map(len, tag_by_marker), default=0)
        while True:
            text = self._buffer
            matches = [(text.find(marker), marker) for marker in tag_by_marker if marker in text]
            if matches:
                start, marker = min(matches)
                self._consume(start, sink)
                self._consume(len(marker))
                return tag_by_marker[marker]
            if self._ended:
                self._consume(len(text), sink)
                return None
            # A suffix that could be the beginning of a tag stays in the buffer.
            num_safe = len(text)
            for start in range(max(len(text) - longest + 1, 0), len(text)):
                if any(marker.startswith(text[start:]) for marker in tag_by_marker):
                    num_safe = start
                    break
            self._consume(num_safe, sink)
            yield

    def collect_until(self, *tags: str) -> Parsing[tuple[str, str | None]]:
        """Like `read_until`, but returns the text before the tag as well as the tag."""
        pieces: list[str] = []
        tag = yield from self.read_until(*tags, sink=pieces.append)
        return "".join(pieces), tag

    def skip_whitespace(self, sink: Sink = _discard) -> Parsing[str]:
        """Consumes whitespace. Returns the next character without consuming it, or "" if the text has ended."""
        while True:
            self._consume(len(self._buffer) - len(self._buffer.lstrip()), sink)
            if self._buffer or self._ended:
                return self._buffer[:1]
            yield

    def accept(self, tag: str) -> Parsing[bool]:
        """Consumes `tag` if it comes next, and returns whether it did."""
        marker = self._chat_format.marker(tag)
        while len(self._buffer) < len(marker) and marker.startswith(self._buffer) and not self._ended:
            yield
        if not self._buffer.startswith(marker):
            return False
        self._consume(len(marker))
        return True

    def accept_after_space(self, tag: str) -> Parsing[bool]:
        """Consumes any whitespace, and then does as `accept` does."""
        yield from self.skip_whitespace()
        return (yield from self.accept(tag))

    def read_json_value(self, sink: Sink) -> Parsing[bool]:
        """Passes one JSON value to `sink` as it arrives, and returns whether the value was complete.

        Only brackets and quotes are tracked, so the value may still be invalid JSON.
        """
        yield from self.skip_whitespace()
        depth = 0
        in_string = False
        escaped = False
        while True:
            for index, character in enumerate(self._buffer):
                if in_string:  # a tag inside a string is part of the string
                    in_string = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                elif character in self._markers or (depth == 0 and character in ",}]"):
                    self._consume(index, sink)
                    return depth == 0
                elif character in "{[":
                    depth += 1
                elif character in "}]":
                    depth -= 1
                elif character == '"':
                    in_string = True
                if depth == 0 and not in_string and character in '"}]':
                    self._consume(index + 1, sink)
                    return True
            self._consume(len(self._buffer), sink)
            if self._ended:
                return False
            yield
