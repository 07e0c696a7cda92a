"""A router's queue, and its choice of replica for each request.

Requests wait here, not in a replica, so that priority holds and a new replica gets work at once.
"""

import heapq
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from raydec.core.routing.quarantine import TRIAL_TOKENS, FailureHistory, PoisonRequestDetector
from raydec.core.scheduling.page_pool import extend_prefix_hashes

_BLOCK = 32  # tokens of prefix that one digest adds
_STREAM_PRICE = 16  # what a running stream counts for, in tokens of prefill


@dataclass(eq=False)
class QueueEntry:
    """One stream's claim on a replica, across all of its attempts."""

    sort_key: tuple[int, int]  # priority, then arrival
    prompt: list[int]
    num_output_tokens: int = 0
    replica: str | None = None
    pending_prefill: int = 0  # tokens that its replica must read before it yields one
    history: FailureHistory = field(default_factory=FailureHistory)
    produced_before: int = 0  # this attempt
    prefix_hashes: list[bytes] = field(default_factory=list)

    def __lt__(self, other: "QueueEntry") -> bool:
        return self.sort_key < other.sort_key


@dataclass
class _ReplicaLoad:
    """What one router knows of one replica."""

    free_tokens: int  # in its cache
    foreign_streams: int = 0  # other routers'
    tickets: set[QueueEntry] = field(default_factory=set)
    pending_prefill: int = 0
    on_trial: QueueEntry | None = None
    prefixes: OrderedDict[bytes, None] = field(default_factory=OrderedDict)

    @property
    def streams(self) -> int:
        return len(self.tickets) + self.foreign_streams


class Dispatcher:
    def __init__(self, max_running: int, max_batch_tokens: int) -> None:
        self._max_running = max_running
        self._cache_tokens = 1  # the most that any replica has had free: on a GPU, only its ranks know the size
        self._most_unread = 2 * max_batch_tokens  # enough to keep the next step full
        self._books: dict[str, _ReplicaLoad] = {}
        self._queue: list[QueueEntry] = []
        self.poison_detector = PoisonRequestDetector()

    @property
    def queued(self) -> int:
        return len(self._queue)

    def streams_per_replica(self) -> float:
        return (self.queued + sum(book.streams for book in self._books.values())) / max(len(self._books), 1)

    def set_replicas(self, loads: dict[str, tuple[int, int]]) -> None:
        """The replicas that take work, each with its free cache tokens and other routers' streams."""
        self._books = {name: self._books.get(name) or _ReplicaLoad(0) for name in loads}
        for name, book in self._books.items():
            book.free_tokens, book.foreign_streams = loads[name]
            self._cache_tokens = max(self._cache_tokens, book.free_tokens)

    def drop_replica(self, name: str) -> None:
        self._books.pop(name, None)

    def enqueue(self, entry: QueueEntry) -> None:
        heapq.heappush(self._queue, entry)

    def assign(self) -> Iterator[QueueEntry]:
        """Takes from the queue, best first, while some replica has room. Suspects wait aside for a trial."""
        aside = []
        while self._queue:
            entry = self._queue[0]
            needed = len(entry.prompt) + entry.num_output_tokens
            roomy = {name: book for name, book in self._books.items() if self._has_room(book, needed)}
            if not roomy:
                break
            heapq.heappop(self._queue)
            if entry.history.suspect:
                roomy = {name: book for name, book in roomy.items() if not book.on_trial}
            if not roomy:
                aside.append(entry)
                continue
            extend_prefix_hashes(entry.prefix_hashes, entry.prompt, _BLOCK, len(entry.prompt) // _BLOCK)
            self._place(entry, min(roomy, key=lambda name: self._price(roomy[name], entry)))
            yield entry
        for entry in aside:
            self.enqueue(entry)

    def progress(self, entry: QueueEntry, tokens: int, finished: bool = False) -> None:
        entry.num_output_tokens += tokens
        cleared = finished or entry.num_output_tokens - entry.produced_before >= TRIAL_TOKENS
        if cleared:
            self.poison_detector.record_success(entry.history)
        if (book := self._books.get(entry.replica or "")) and entry in book.tickets:
            book.pending_prefill -= entry.pending_prefill
            if cleared and book.on_trial is entry:
                book.on_trial = None
        entry.pending_prefill = 0

    def withdraw(self, entry: QueueEntry) -> None:
        """Takes it out of the queue, or off its replica."""
        if entry.replica is None and entry in self._queue:
            self._queue.remove(entry)
            heapq.heapify(self._queue)
        elif (book := self._books.get(entry.replica or "")) and entry in book.tickets:
            book.tickets.remove(entry)
            book.pending_prefill -= entry.pending_prefill
            if book.on_trial is entry:
                book.on_trial = None
        entry.replica = None

    def _has_room(self, book: _ReplicaLoad, needed: int) -> bool:
        if not book.streams:
            return True
        if book.on_trial and book.on_trial.history.failed_trials:
            return False  # a retrial is kept short, so that chance is unlikely to fail it, and risks few others
        fits = needed <= book.free_tokens - book.pending_prefill
        return fits and book.streams < self._max_running and book.pending_prefill < self._most_unread

    def _unread(self, book: _ReplicaLoad, entry: QueueEntry) -> int:
        hits = next(
            (at for at, digest in enumerate(entry.prefix_hashes) if digest not in book.prefixes),
            len(entry.prefix_hashes),
        )
        return len(entry.prompt) + entry.num_output_tokens - hits * _BLOCK

    def _price(self, book: _ReplicaLoad, entry: QueueEntry) -> float:
        """The work between this request and its first token, dearer as the cache fills."""
        fullness = 1 - book.free_tokens / self._cache_tokens
        return (self._unread(book, entry) + book.pending_prefill + _STREAM_PRICE * book.streams) * (1 + fullness**2)

    def _place(self, entry: QueueEntry, name: str) -> None:
        book = self._books[name]
        entry.replica, entry.pending_prefill, entry.produced_before = (
            name,
            self._unread(book, entry),
            entry.num_output_tokens,
        )
        book.tickets.add(entry)
        book.pending_prefill += entry.pending_prefill
        if entry.history.suspect:
            book.on_trial = entry
        for digest in reversed(entry.prefix_hashes):  # as in the cache, a prefix outlives what followed it
            book.prefixes[digest] = None
            book.prefixes.move_to_end(digest)
        while len(book.prefixes) > self._cache_tokens // _BLOCK:
            book.prefixes.popitem(last=False)
