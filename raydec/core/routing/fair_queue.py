"""A router's queue, which shares the capacity among callers and says who may preempt whom.

Each caller has a `WaitingQueue`. While any stream waits, a counter adds up the tokens that each caller is served,
divided by its share, and the caller with the lowest goes first. This is the virtual token counter of Sheng and others,
"Fairness in Serving Large Language Models" (2024).
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from raydec.core.routing.caller import DEFAULT_CALLER, Caller
from raydec.core.routing.quarantine import FailureHistory
from raydec.core.scheduling.scheduler import PROTECTED_OUTPUT_TOKENS
from raydec.core.scheduling.waiting_queue import QueuePosition, WaitingQueue

_PROMPT_TOKENS_PER_OUTPUT_TOKEN = 4  # what an output token counts as
_MAX_LEAD_TOKENS = 4096  # a caller's priority counts against other callers until its counter is this far ahead
_MAX_REQUEST_SHARE = 0.5  # of all slots, that the choices of one request may keep while other requests wait

K = TypeVar("K")


@dataclass(eq=False)
class QueueEntry:
    """The dispatcher's state for one stream, which lasts across failovers and preemptions."""

    prompt: list[int]
    priority: int = 0
    cache_salt: bytes = b""
    caller: Caller = DEFAULT_CALLER
    request_id: str = ""  # the choices of one request share it
    prefix_hashes: list[bytes] = field(default_factory=list)
    position: QueuePosition | None = None
    num_uncached_tokens: int = 0  # on the replica that had most of its prompt, when it was queued
    num_output_tokens: int = 0
    replica: str | None = None  # None while it is queued
    pending_prefill: int = 0  # tokens that its replica must still compute before it can return one
    history: FailureHistory = field(default_factory=FailureHistory)
    num_output_tokens_at_dispatch: int = 0
    was_preempted: bool = False

    @property
    def num_tokens(self) -> int:
        return len(self.prompt) + self.num_output_tokens

    @property
    def is_protected(self) -> bool:
        """Whether it has been preempted, and has made too little progress since for that to happen again."""
        progress = self.num_output_tokens - self.num_output_tokens_at_dispatch
        return self.was_preempted and progress < PROTECTED_OUTPUT_TOKENS


def _decrement(counter: Counter[K], key: K) -> None:
    counter[key] -= 1
    if not counter[key]:
        del counter[key]


class FairQueue:
    """Orders the queued streams, and counts the slots that the running ones hold."""

    def __init__(self) -> None:
        self.num_slots = 0  # of all the replicas together
        self._queues: dict[str, WaitingQueue[QueueEntry]] = {}  # by caller name
        self._waiting_callers: dict[str, Caller] = {}
        self._served: dict[str, float] = {}  # the counters, by caller name
        self._slots_by_caller = Counter[str]()
        self._slots_by_request = Counter[str]()
        self._slots_by_priority = Counter[int]()
        self._num_queued = 0

    def __len__(self) -> int:
        return self._num_queued

    def __contains__(self, entry: QueueEntry) -> bool:
        return entry in self._queues.get(entry.caller.name, ())

    def is_below_share(self, caller: Caller, num_places: int) -> bool:
        """Returns whether a caller has less than its share of this many places, among the callers that are waiting."""
        shares = {name: each.share for name, each in self._waiting_callers.items()} | {caller.name: caller.share}
        return len(self._queues.get(caller.name, ())) < num_places * caller.share / sum(shares.values())

    def add(self, entry: QueueEntry) -> None:
        name = entry.caller.name
        if name not in self._waiting_callers:
            # A caller can't save up credit while it asks for nothing.
            least = min((self._served[each] for each in self._waiting_callers), default=0.0)
            self._served[name] = max(self._served.get(name, 0.0), least - _MAX_LEAD_TOKENS)
        self._waiting_callers[name] = entry.caller
        queue = self._queues.setdefault(name, WaitingQueue())
        entry.position = entry.position or queue.new_position(entry.priority, entry.num_uncached_tokens)
        queue.add(entry, entry.position)
        self._num_queued += 1

    def far_ahead_callers(self) -> set[str]:
        """Returns the waiting callers that are so far ahead of another that priority doesn't help them."""
        least = min((self._served[name] for name in self._waiting_callers), default=0.0)
        return {name for name in self._waiting_callers if self._served[name] - least >= _MAX_LEAD_TOKENS}

    def in_order(self) -> Iterator[QueueEntry]:
        """Yields the queued streams, best claim first. The queue must not change meanwhile."""
        far_ahead = self.far_ahead_callers()

        def claim(name: str) -> tuple[float, float]:
            priority = math.inf if name in far_ahead else next(iter(self._queues[name])).priority
            return priority, self._served[name]

        for name in sorted(self._waiting_callers, key=claim):
            held_back = []
            for entry in self._queues[name]:
                if self.request_has_too_many_slots(entry):
                    held_back.append(entry)
                else:
                    yield entry
            yield from held_back

    def cancel(self, entry: QueueEntry) -> None:
        self._queues[entry.caller.name].remove(entry)
        self._count_departure(entry)

    def start(self, entry: QueueEntry) -> None:
        """Moves a stream from the queue to a slot, and charges its caller for the prefill."""
        self._queues[entry.caller.name].start(entry, entry.pending_prefill)
        self._charge(entry, entry.pending_prefill)
        self._count_departure(entry)
        self._slots_by_caller[entry.caller.name] += 1
        self._slots_by_request[entry.request_id] += 1
        self._slots_by_priority[entry.priority] += 1

    def stop(self, entry: QueueEntry) -> None:
        """Frees a running stream's slot."""
        _decrement(self._slots_by_caller, entry.caller.name)
        _decrement(self._slots_by_request, entry.request_id)
        _decrement(self._slots_by_priority, entry.priority)

    def charge_output(self, entry: QueueEntry, num_tokens: int) -> None:
        if self._num_queued:
            self._charge(entry, _PROMPT_TOKENS_PER_OUTPUT_TOKEN * num_tokens)

    def _charge(self, entry: QueueEntry, num_tokens: int) -> None:
        name = entry.caller.name
        self._served[name] = self._served.get(name, 0.0) + num_tokens / entry.caller.share

    def _count_departure(self, entry: QueueEntry) -> None:
        self._num_queued -= 1
        if not self._queues[entry.caller.name]:
            del self._waiting_callers[entry.caller.name]
        if not self._num_queued:  # what a caller uses while nobody waits costs the others nothing
            self._served.clear()

    def request_has_too_many_slots(self, entry: QueueEntry) -> bool:
        return self._slots_by_request[entry.request_id] > max(_MAX_REQUEST_SHARE * self.num_slots, 1)

    def may_preempt_any(self, entry: QueueEntry) -> bool:
        """A quick test, which is false only if `may_preempt` would be for every running stream."""
        return (
            max(self._slots_by_priority, default=entry.priority) > entry.priority
            or any(name != entry.caller.name for name in self._slots_by_caller)
            or len(self._slots_by_request) < self._slots_by_caller.total()
        )

    def may_preempt(self, entry: QueueEntry, victim: QueueEntry) -> bool:
        """Returns whether a queued stream may take a running one's slot. The victim can then never take it back."""
        if victim.is_protected:
            return False
        if victim.caller.name != entry.caller.name:
            return self._may_preempt_another_caller(entry, victim)
        if victim.priority != entry.priority:
            return entry.priority < victim.priority
        slots = self._slots_by_request
        return self.request_has_too_many_slots(victim) and slots[entry.request_id] + 1 < slots[victim.request_id]

    def _may_preempt_another_caller(self, entry: QueueEntry, victim: QueueEntry) -> bool:
        """Shares come before priorities, or a caller could take every slot by marking its requests urgent."""
        ours = entry.caller
        theirs = victim.caller
        our_slots = self._slots_by_caller[ours.name]
        their_slots = self._slots_by_caller[theirs.name]
        our_lead = self._served[ours.name] - self._served.get(theirs.name, 0.0)
        if entry.priority < victim.priority:
            return our_slots / ours.share < their_slots / theirs.share and our_lead < _MAX_LEAD_TOKENS
        return (our_slots + 1) / ours.share <= (their_slots - 1) / theirs.share and our_lead <= 0
