"""Divides an answer into the blocks that the Responses and Messages formats send one after another."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from raydec.api.backend import Usage
from raydec.api.streaming import Json, ResponseBuilder
from raydec.text.stream import Delta

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: BlockKind
    name: str  # of the function that it calls
    text: str = ""  # for a call, its arguments


def _pieces(delta: Delta) -> Iterator[tuple[BlockKind, str | None, str]]:
    """Yields (kind, name, text) in the order of writing. A name begins a call."""
    yield "reasoning", None, delta.reasoning
    yield from (("call", None, call.arguments) for call in delta.tool_calls if call.name is None)
    yield "text", None, delta.text
    yield from (("call", call.name, call.arguments) for call in delta.tool_calls if call.name is not None)


class BlockResponseBuilder(ResponseBuilder):
    """Renders a request's one choice. A subclass supplies the events of each moment, and the whole body."""

    def __init__(self, streaming: bool, shows_reasoning: bool = True) -> None:
        self.streaming = streaming
        self._shows_reasoning = shows_reasoning
        self._blocks: list[Block] = []
        self._last = Delta()
        self._has_started = False

    def body(self, deltas: dict[int, Delta], usage: Usage) -> Json:
        self._take(deltas[0])
        return self._whole_body(usage)

    def events(self, deltas: dict[int, Delta], get_usage: Callable[[], Usage]) -> bytes:
        return self._encode(self._start_once(get_usage) + self._take(deltas[0]))

    def final_events(self, get_usage: Callable[[], Usage]) -> bytes:
        return self._encode(self._end_open_block() + self._on_end(get_usage()))

    def keep_alive(self, get_usage: Callable[[], Usage]) -> bytes:
        """It is an event, since these formats' clients time out on a stream that has only comments."""
        return self._encode(self._start_once(get_usage) or [self._idle_event()])

    def _start_once(self, get_usage: Callable[[], Usage]) -> list[Json]:
        had_started = self._has_started
        self._has_started = True
        return [] if had_started else self._on_start(get_usage())

    def _take(self, delta: Delta) -> list[Json]:
        """Adds new output to the blocks, and returns its events."""
        events = []
        for kind, name, text in _pieces(delta):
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
