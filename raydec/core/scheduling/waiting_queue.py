"""The order in which waiting requests start, in a router and in an engine.

A lower priority value goes first. Among equals, a short prompt overtakes a long one, but only until the long one has
waited for a few times its own length in other prompts' tokens. Whatever the priorities, the request that has waited
longest gets one turn in every few, so none starves.
"""

import bisect
import itertools
from collections.abc import Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

MAX_TURNS_OVERTAKEN = 3  # after this many turns in a row have gone to others, the oldest request gets one
_OVERTAKING_TOKENS_PER_TOKEN = 4
_START_COST_TOKENS = 16  # so that waiting earns rank behind prompts that are wholly cached too

T = TypeVar("T", bound=Hashable)


class QueuePosition(NamedTuple):
    """A request's place in the order. It keeps this when it is preempted or fails over."""

    priority: int
    due: int  # in prompt tokens that the queue has let through
    arrival: int


class WaitingQueue(Generic[T]):
    """Iterates over its items in the order in which they should start."""

    def __init__(self) -> None:
        self._positions: dict[T, QueuePosition] = {}
        self._by_arrival: dict[int, T] = {}
        self._sorted_positions: list[QueuePosition] = []
        self._sorted_arrivals: list[int] = []
        self._arrivals = itertools.count()
        self._num_started_tokens = 0
        self._num_turns_overtaken = 0

    def __len__(self) -> int:
        return len(self._positions)

    def __contains__(self, item: T) -> bool:
        return item in self._positions

    def __iter__(self) -> Iterator[T]:
        """The queue must not change while this is in use."""
        first = None
        if self._positions and self._num_turns_overtaken >= MAX_TURNS_OVERTAKEN:
            first = self._sorted_arrivals[0]
            yield self._by_arrival[first]
        for position in self._sorted_positions:
            if position.arrival != first:
                yield self._by_arrival[position.arrival]

    def most_urgent(self) -> T | None:
        """Returns the item that is first by priority, even when it is the oldest one's turn."""
        return self._by_arrival[self._sorted_positions[0].arrival] if self._positions else None

    def new_position(self, priority: int, num_uncached_tokens: int) -> QueuePosition:
        due = self._num_started_tokens + _OVERTAKING_TOKENS_PER_TOKEN * num_uncached_tokens
        return QueuePosition(priority, due, next(self._arrivals))

    def add(self, item: T, position: QueuePosition) -> None:
        self._positions[item] = position
        self._by_arrival[position.arrival] = item
        bisect.insort(self._sorted_positions, position)
        bisect.insort(self._sorted_arrivals, position.arrival)

    def start(self, item: T, num_uncached_tokens: int) -> None:
        """Removes an item that has had its turn."""
        is_oldest = self._positions[item].arrival == self._sorted_arrivals[0]
        self._num_turns_overtaken = 0 if is_oldest else self._num_turns_overtaken + 1
        self._num_started_tokens += num_uncached_tokens + _START_COST_TOKENS
        self.remove(item)

    def remove(self, item: T) -> None:
        position = self._positions.pop(item)
        del self._by_arrival[position.arrival]
        del self._sorted_positions[bisect.bisect_left(self._sorted_positions, position)]
        del self._sorted_arrivals[bisect.bisect_left(self._sorted_arrivals, position.arrival)]
        if not self._positions:
            self._num_turns_overtaken = 0
