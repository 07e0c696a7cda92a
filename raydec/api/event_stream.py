"""Turns a request's output into server-sent events with ids, from the start or from after an earlier event.

A resumed request is generated again from its first token. Nothing is sent until every choice has caught up, and its
tokens are known to be those that the client has.
"""

import zlib
from array import array
from collections.abc import Callable
from functools import partial, reduce
from operator import xor

from raydec.api.backend import ApiError, Usage
from raydec.api.event_id import END_SUFFIX, RETRY_SUFFIX, Phase, Position, StreamIdentity, unresumable
from raydec.api.response_builder import EVENT_END, ResponseBuilder
from raydec.text.stream import Delta

_OTHER_TOKENS = "this deployment now gives other tokens for it"


def _extend_checksum(checksum: int, tokens: list[int]) -> int:
    return zlib.crc32(array("I", tokens), checksum)


class EventStream:
    """Without an `identity`, events have no ids."""

    def __init__(
        self, builder: ResponseBuilder, num_choices: int, identity: StreamIdentity | None, resumed: Position | None
    ) -> None:
        self._builder = builder
        self._identity = identity
        self._position = resumed or Position(0, "first", 0, 0, 0, (0,) * num_choices, 0)
        self._num_tokens = [0] * num_choices  # that have been rendered
        self._checksums = list(range(num_choices))  # of those tokens; they start apart, so that none cancels another
        self._unrendered: dict[int, Delta] = {}
        self._has_opened = self._position.phase != "first"
        self._must_replay = self._has_opened
        self.is_catching_up = self._has_opened
        self.has_ended = False
        if len(self._position.num_tokens) != num_choices:
            raise unresumable("Last-Event-ID has another number of choices")

    def add(self, deltas: dict[int, Delta]) -> None:
        """Takes what `RequestOutput.next` returned. Raises ApiError if a resumed stream has other tokens this time."""
        for index, delta in deltas.items():
            self._unrendered.setdefault(index, Delta()).extend(delta)
        if self.is_catching_up:
            self._check_progress(has_ended=not deltas)
        self.has_ended = not deltas

    def _check_progress(self, has_ended: bool) -> None:
        counts = self._position.num_tokens
        outputs = [self._unrendered.get(index, Delta()) for index in range(len(counts))]
        behind = [output for output, count in zip(outputs, counts, strict=True) if len(output.tokens) < count]
        if behind and (has_ended or any(output.finish_reason for output in behind)):
            raise unresumable(_OTHER_TOKENS)
        if behind:
            return
        checksums = (_extend_checksum(index, outputs[index].tokens[:count]) for index, count in enumerate(counts))
        if reduce(xor, checksums) != self._position.tokens_checksum:
            raise unresumable(_OTHER_TOKENS)
        self.is_catching_up = False

    def new_events(self, get_usage: Callable[[], Usage]) -> bytes:
        """Returns the events for all that has been added, which may be none."""
        if self.is_catching_up:
            return b""
        events = []
        if not self._has_opened:
            self._has_opened = True
            events.append(self._batch("first", partial(self._builder.first_events, get_usage), self._sent_of("first")))
        if self._must_replay:
            self._must_replay = False
            events.append(self._replay(get_usage))
        events += [self._output(index, delta, get_usage) for index, delta in self._unrendered.items()]
        self._unrendered = {}
        return b"".join(events)

    def final_events(self, get_usage: Callable[[], Usage]) -> bytes:
        return self._batch("final", partial(self._builder.final_events, get_usage), self._sent_of("final"))

    def keep_alive(self, get_usage: Callable[[], Usage]) -> bytes:
        return self._aside(partial(self._builder.keep_alive, get_usage))

    def error_events(self, error: ApiError) -> bytes:
        return self._aside(
            partial(self._builder.error_events, error), RETRY_SUFFIX if error.status == 503 else END_SUFFIX
        )

    def _sent_of(self, phase: Phase) -> int:
        return self._position.batch_events if self._position.phase == phase else 0

    def _replay(self, get_usage: Callable[[], Usage]) -> bytes:
        """Takes the builder through the output that the client has. Returns the unsent events of the last batch."""
        position = self._position
        last_batch = None
        for index, count in enumerate(position.num_tokens):
            if not count:
                continue
            output = self._unrendered.pop(index)
            num_whole = count - position.batch_tokens if index == position.choice else count
            if num_whole:
                self._builder.events({index: self._count(index, output.section(0, num_whole))}, get_usage)
            if num_whole < count:
                last_batch = output.section(num_whole, count)
            if count < len(output.tokens):
                self._unrendered[index] = output.section(count, len(output.tokens))
        return self._output(position.choice, last_batch, get_usage, position.batch_events) if last_batch else b""

    def _count(self, index: int, delta: Delta) -> Delta:
        self._num_tokens[index] += len(delta.tokens)
        self._checksums[index] = _extend_checksum(self._checksums[index], delta.tokens)
        return delta

    def _output(self, index: int, delta: Delta, get_usage: Callable[[], Usage], num_sent: int = 0) -> bytes:
        render = partial(self._builder.events, {index: self._count(index, delta)}, get_usage)
        return self._batch("output", render, num_sent, index, len(delta.tokens))

    def _batch(
        self, phase: Phase, render: Callable[[], bytes], num_sent: int, choice: int = 0, num_tokens: int = 0
    ) -> bytes:
        """Renders one batch, and returns its events after the first `num_sent`."""
        first_number = self._position.num_events - num_sent
        self._builder.next_event_number = first_number
        events = render().split(EVENT_END)[:-1]
        tokens = (tuple(self._num_tokens), reduce(xor, self._checksums))
        unsent = []
        for count, event in enumerate(events[num_sent:], num_sent + 1):
            self._position = Position(first_number + count, phase, choice, num_tokens, count, *tokens)
            unsent.append(self._with_id(event, END_SUFFIX if phase == "final" and count == len(events) else ""))
        return b"".join(unsent)

    def _aside(self, render: Callable[[], bytes], suffix: str = "") -> bytes:
        """Renders events that a resumed stream doesn't repeat. A comment passes unchanged."""
        self._builder.next_event_number = self._position.num_events
        *events, comment = render().split(EVENT_END)
        rendered = []
        for count, event in enumerate(events, 1):
            self._position = self._position._replace(num_events=self._position.num_events + 1)
            rendered.append(self._with_id(event, suffix if suffix == RETRY_SUFFIX or count == len(events) else ""))
        return b"".join(rendered) + comment

    def _with_id(self, event: bytes, suffix: str) -> bytes:
        id_line = f"id: {self._identity.event_id(self._position)}{suffix}\n" if self._identity else ""
        return id_line.encode() + event + EVENT_END
