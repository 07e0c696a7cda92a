"""A router's choice of replica for each queued stream, by cached prefix and load, and of streams to preempt for it.

Streams wait here rather than in a replica, so that their order holds across replicas and a new replica gets work at
once.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from raydec.core.routing.fair_queue import FairQueue, QueueEntry
from raydec.core.routing.quarantine import HEALTHY_OUTPUT_TOKENS, PoisonRequestDetector
from raydec.core.scheduling.prefix_index import extend_prefix_hashes

_PREFIX_HASH_TOKENS = 32  # the granularity at which the router matches prompts against what it has sent before
_STREAM_COST_TOKENS = 16  # a running stream weighs as much as this many tokens of prefill
_MAX_PENDING_PREFILL_STEPS = 2  # a replica gets enough prompt tokens to fill its next step, and no long backlog
_OVERTAKING_LENGTH_RATIO = 2  # a prompt is sure to be prefilled before one that is this many times as long

# Takes a running stream off its replica, and queues it again.
Preempt = Callable[[QueueEntry], None]


@dataclass
class _ReplicaLoad:
    """What one router knows of one replica's load."""

    free_cache_tokens: int = 0
    num_streams_of_other_routers: int = 0
    entries: set[QueueEntry] = field(default_factory=set)
    pending_prefill: int = 0  # summed over `entries`
    quarantined_entry: QueueEntry | None = None
    # An estimate of the replica's prefix cache, from the prompts sent to it. The least recently used comes first.
    cached_prefixes: OrderedDict[bytes, None] = field(default_factory=OrderedDict)

    @property
    def num_streams(self) -> int:
        return len(self.entries) + self.num_streams_of_other_routers

    def uncached_tokens(self, entry: QueueEntry) -> int:
        num_cached = 0
        for prefix_hash in entry.prefix_hashes:
            if prefix_hash not in self.cached_prefixes:
                break
            num_cached += _PREFIX_HASH_TOKENS
        return entry.num_tokens - num_cached

    def prefill_ahead_of(self, entry: QueueEntry, num_uncached_tokens: int) -> int:
        """The pending prefill that the replica's scheduler wouldn't let this stream overtake."""
        if not self.pending_prefill:
            return 0
        overtakes = (entry.priority, _OVERTAKING_LENGTH_RATIO * num_uncached_tokens)
        return sum(each.pending_prefill for each in self.entries if (each.priority, each.pending_prefill) < overtakes)


class Dispatcher:
    """Queues streams, and assigns each to the replica that should return its first token soonest."""

    def __init__(self, max_running: int, max_batch_tokens: int) -> None:
        self.poison_detector = PoisonRequestDetector()
        self.queue = FairQueue()
        self.host_cache_tokens = 0  # that each replica keeps in host memory, beyond its KV cache
        self._max_running = max_running
        self._max_pending_prefill = _MAX_PENDING_PREFILL_STEPS * max_batch_tokens
        # On a GPU only the ranks know the KV cache's size, so it is taken as the most that any replica has had free.
        self._cache_tokens = 1
        self._loads: dict[str, _ReplicaLoad] = {}
        self._is_stuck = False  # nothing could be assigned, and nothing has happened since that could change that

    @property
    def queued(self) -> int:
        return len(self.queue)

    def set_replicas(self, reported: dict[str, tuple[int, int]]) -> None:
        """Sets the replicas that take work, each with its free KV cache tokens and its streams from other routers."""
        self._loads = {name: self._loads.get(name) or _ReplicaLoad() for name in reported}
        for name, load in self._loads.items():
            load.free_cache_tokens, load.num_streams_of_other_routers = reported[name]
            self._cache_tokens = max(self._cache_tokens, load.free_cache_tokens)
        self.queue.num_slots = self._max_running * len(self._loads)
        self._is_stuck = False

    def drop_replica(self, name: str) -> None:
        """Stops assigning streams to a replica, until `set_replicas` names it again."""
        self._loads.pop(name, None)

    def enqueue(self, entry: QueueEntry) -> None:
        num_hashes = len(entry.prompt) // _PREFIX_HASH_TOKENS
        extend_prefix_hashes(entry.prefix_hashes, entry.prompt, _PREFIX_HASH_TOKENS, num_hashes, entry.cache_salt)
        uncached = (load.uncached_tokens(entry) for load in self._loads.values())
        entry.num_uncached_tokens = min(uncached, default=entry.num_tokens)
        self.queue.add(entry)
        self._is_stuck = False

    def assign(self, preempt: Preempt | None = None) -> Iterator[QueueEntry]:
        """Assigns queued streams in order while some replica has room, and yields each one.

        With `preempt`, a stream may also take the room of those that `FairQueue.may_preempt` allows.
        """
        while not self._is_stuck:
            choice = self._choose(may_preempt=preempt is not None)
            if choice is None:
                self._is_stuck = True
                return
            entry, replica, victims = choice
            for victim in victims:
                assert preempt
                victim.was_preempted = True
                self._loads[replica].free_cache_tokens += victim.num_tokens - victim.pending_prefill
                preempt(victim)
            self._assign_to(entry, replica)
            yield entry

    def _choose(self, may_preempt: bool) -> tuple[QueueEntry, str, list[QueueEntry]] | None:
        """Returns the first stream that can start, its replica, and the streams that must leave that replica first."""
        cache_is_reserved = False  # for an earlier stream, which smaller ones would otherwise starve
        shortest_blocked: dict[tuple[str, int, bool], int] = {}
        far_ahead = self.queue.far_ahead_callers()
        for entry in self.queue.in_order():
            if shortest_blocked and entry.caller.name in far_ahead:
                break
            # Behind a blocked stream of its own kind, only a much shorter one can fare better.
            kind = (entry.caller.name, entry.priority, self.queue.request_has_too_many_slots(entry))
            if _OVERTAKING_LENGTH_RATIO * max(entry.num_uncached_tokens, 1) > shortest_blocked.get(kind, math.inf):
                continue
            loads = {name: load for name, load in self._loads.items() if self._takes_work(load, entry)}
            with_room = [name for name, load in loads.items() if self._has_room(load, entry)]
            if with_room and not cache_is_reserved:
                return entry, min(with_room, key=lambda name: self._cost(loads[name], entry)), []
            if may_preempt and self.queue.may_preempt_any(entry):
                victims = {name: found for name, load in loads.items() if (found := self._victims(load, entry))}
                if victims:
                    best = min(victims, key=lambda name: (-victims[name][-1].priority, self._cost(loads[name], entry)))
                    return entry, best, victims[best]
            if not entry.history.quarantined:
                shortest_blocked[kind] = entry.num_uncached_tokens
                cache_is_reserved |= any(load.num_streams < self._max_running for load in loads.values())
        return None

    def record_output(self, entry: QueueEntry, num_tokens: int, finished: bool = False) -> None:
        """Records output tokens of a running stream, which also show that its prefill is over."""
        entry.num_output_tokens += num_tokens
        self.queue.charge_output(entry, num_tokens)
        num_on_this_replica = entry.num_output_tokens - entry.num_output_tokens_at_dispatch
        healthy = finished or num_on_this_replica >= HEALTHY_OUTPUT_TOKENS
        if healthy:
            self.poison_detector.record_success(entry.history)
        if load := self._load_that_counts(entry):
            load.pending_prefill -= entry.pending_prefill
            if entry.pending_prefill or load.quarantined_entry is entry:
                self._is_stuck = False
            if healthy and load.quarantined_entry is entry:
                load.quarantined_entry = None
        entry.pending_prefill = 0

    def remove(self, entry: QueueEntry) -> None:
        """Takes a stream out of the queue, or off its replica."""
        self._is_stuck = False
        if entry in self.queue:
            self.queue.cancel(entry)
        elif entry.replica:
            self.queue.stop(entry)
        if load := self._load_that_counts(entry):
            load.entries.remove(entry)
            load.pending_prefill -= entry.pending_prefill
            if load.quarantined_entry is entry:
                load.quarantined_entry = None
        entry.replica = None

    def _load_that_counts(self, entry: QueueEntry) -> _ReplicaLoad | None:
        """Returns None if the stream's replica has been dropped since the stream was assigned to it."""
        load = self._loads.get(entry.replica or "")
        return load if load and entry in load.entries else None

    def _takes_work(self, load: _ReplicaLoad, entry: QueueEntry) -> bool:
        """A quarantined stream needs a replica that runs no other such stream."""
        quarantined = load.quarantined_entry
        # Taking no new work keeps a retry short, so it is unlikely to fail by accident and endangers few others.
        if quarantined and (entry.history.quarantined or quarantined.history.failures_in_quarantine):
            return False
        if load.pending_prefill < self._max_pending_prefill:
            return True
        return load.prefill_ahead_of(entry, load.uncached_tokens(entry)) < self._max_pending_prefill

    def _has_room(self, load: _ReplicaLoad, entry: QueueEntry, num_leaving: int = 0, num_freed_tokens: int = 0) -> bool:
        num_streams = load.num_streams - num_leaving
        num_free_tokens = load.free_cache_tokens - load.pending_prefill + num_freed_tokens
        return not num_streams or (num_streams < self._max_running and entry.num_tokens <= num_free_tokens)

    def _victims(self, load: _ReplicaLoad, entry: QueueEntry) -> list[QueueEntry]:
        """Returns the least urgent and newest streams that leave room for `entry`, or none if too few may go."""
        allowed = [each for each in load.entries if self.queue.may_preempt(entry, each)]
        victims = []
        num_freed_tokens = 0
        for victim in sorted(allowed, key=lambda each: (-each.priority, each.num_output_tokens)):
            victims.append(victim)
            num_freed_tokens += victim.num_tokens
            if self._has_room(load, entry, len(victims), num_freed_tokens):
                return victims
        return []

    def _cost(self, load: _ReplicaLoad, entry: QueueEntry) -> float:
        """Estimates the work before the stream's first token, in prefill tokens. A full KV cache doubles it."""
        num_uncached = load.uncached_tokens(entry)
        # It would share steps with a prompt that it overtakes, unless that prompt is the prefix that it hits.
        shares_prefix = num_uncached < entry.num_tokens / _OVERTAKING_LENGTH_RATIO
        pending_prefill = load.prefill_ahead_of(entry, num_uncached) if shares_prefix else load.pending_prefill
        work = num_uncached + pending_prefill + _STREAM_COST_TOKENS * load.num_streams
        cache_usage = 1 - load.free_cache_tokens / self._cache_tokens
        return work * (1 + cache_usage**2)

    def _assign_to(self, entry: QueueEntry, replica: str) -> None:
        load = self._loads[replica]
        entry.replica = replica
        entry.pending_prefill = load.uncached_tokens(entry)
        self.queue.start(entry)
        entry.num_output_tokens_at_dispatch = entry.num_output_tokens
        load.entries.add(entry)
        load.pending_prefill += entry.pending_prefill
        if entry.history.quarantined:
            load.quarantined_entry = entry
        # The replica's cache evicts the end of a prompt before its start, so the start is touched last.
        for prefix_hash in reversed(entry.prefix_hashes):
            load.cached_prefixes[prefix_hash] = None
            load.cached_prefixes.move_to_end(prefix_hash)
        while len(load.cached_prefixes) > (self._cache_tokens + self.host_cache_tokens) // _PREFIX_HASH_TOKENS:
            load.cached_prefixes.popitem(last=False)
