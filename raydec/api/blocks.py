"""Divides an answer into the blocks that the Responses and Messages formats send one after another."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from raydec.api.backend import Usage
from raydec.api.response_builder import Json, ResponseBuilder
from raydec.text.parsers.parser import ParsedText
from raydec.text.stream import Delta

BlockKind = Literal["reasoning", "text", "call"]
_Part = tuple[BlockKind, str | None, str]  # (kind, name, text); a name begins a call


@dataclass
class Block:
    index: int
    kind: BlockKind
    name: str  # of the function that it calls
    text: str = ""  # for a call, its arguments


def _parts(delta: ParsedText) -> Iterator[_Part]:
    yield "reasoning", None, delta.reasoning
    yield from (("call", None, call.arguments) for call in delta.tool_calls if call.name is None)
    yield "text", None, delta.text
    yield from (("call", call.name, call.arguments) for call in delta.tool_calls if call.name is not None)


def _parts_token_by_token(delta: Delta) -> list[_Part]:
    """Text that follows a call stays behind it, so a stream has the same blocks however its tokens were batched."""
    merged: list[_Part] = []
    for kind, name, text in (part for piece in delta.pieces for part in _parts(piece)):
        if name is None and merged and merged[-1][0] == kind:
            merged[-1] = (kind, merged[-1][1], merged[-1][2] + text)
        elif text or name is not None:
            merged.append((kind, name, text))
    return merged


class BlockResponseBuilder(ResponseBuilder):
    """Renders a request's one choice. A subclass supplies the events of each moment, and the whole body."""

    def __init__(self, streaming: bool, shows_reasoning: bool = True) -> None:
        self.streaming = streaming
        self._shows_reasoning = shows_reasoning
        self._blocks: list[Block] = []
        self._last = Delta()

    def body(self, deltas: dict[int, Delta], usage: Usage) -> Json:
        self._take(deltas[0])
        return self._whole_body(usage)

    def first_events(self, get_usage: Callable[[], Usage]) -> bytes:
        return self._encode(self._on_start(get_usage()))

    def events(self, deltas: dict[int, Delta], get_usage: Callable[[], Usage]) -> bytes:
        return self._encode(self._take(deltas[0]))

    def final_events(self, get_usage: Callable[[], Usage]) -> bytes:
        return self._encode(self._end_open_block() + self._on_end(get_usage()))

    def keep_alive(self, get_usage: Callable[[], Usage]) -> bytes:
        """It is an event, since these formats' clients time out on a stream that has only comments."""
        return self._encode([self._idle_event()])

    def _take(self, delta: Delta) -> list[Json]:
        """Adds new output to the blocks, and returns its events."""
        events = []
        for kind, name, text in _parts_token_by_token(delta) if self.streaming else _parts(delta):
            if (not text and name is None) or (kind == "reasoning" and not self._shows_reasoning):
                continue
            if name is not None or not self._blocks or self._blocks[-1].kind != kind:
                events += self._end_open_block()
                self._blocks.append(Block(len(self._blocks), kind, name or ""))
                events += self._on_block_start(self._blocks[-1])
            self._blocks[-1].text += text
            events += self._on_block_text(self._blocks[-1], text) if text else []
        self._last = delta
        if delta.finish_reason and not self._blocks:  # clients expect an empty answer to have a text
            self._blocks.append(Block(0, "text", ""))
            events += self._on_block_start(self._blocks[0])
        return events

    def _end_open_block(self) -> list[Json]:
        return self._on_block_end(self._blocks[-1]) if self._blocks else []

    @abstractmethod
    def _whole_body(self, usage: Usage) -> Json: ...

    @abstractmethod
    def _encode(self, events: list[Json]) -> bytes: ...

    @abstractmethod
    def _on_start(self, usage: Usage) -> list[Json]: ...

    @abstractmethod
    def _idle_event(self) -> Json: ...

    @abstractmethod
    def _on_block_start(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _on_block_text(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _on_block_end(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _on_end(self, usage: Usage) -> list[Json]: ...
