"""A router's queue, and its choice of replica for each request.

Requests wait here, not in a replica, so that priority holds and a new replica gets work at once.
"""

import heapq
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from raydec.core.blame import TRIAL_TOKENS, History, Judge
from raydec.core.pages import extend_digests

_BLOCK = 32  # tokens of prefix that one digest adds
_STREAM_PRICE = 16  # what a running stream counts for, in tokens of prefill


@dataclass(eq=False)
class Ticket:
    """One stream's claim on a replica, across all of its attempts."""

    rank: tuple[int, int]  # priority, then arrival
    prompt: list[int]
    produced: int = 0
    replica: str | None = None
    unread: int = 0  # tokens that its replica must read before it yields one
    history: History = field(default_factory=History)
    produced_before: int = 0  # this attempt
    digests: list[bytes] = field(default_factory=list)

    def __lt__(self, other: "Ticket") -> bool:
        return self.rank < other.rank


@dataclass
class _Book:
    """What one router knows of one replica."""

    free_tokens: int  # in its cache
    foreign_streams: int = 0  # other routers'
    tickets: set[Ticket] = field(default_factory=set)
    unread: int = 0
    on_trial: Ticket | None = None
    prefixes: OrderedDict[bytes, None] = field(default_factory=OrderedDict)

    @property
    def streams(self) -> int:
        return len(self.tickets) + self.foreign_streams


class Dispatcher:
    def __init__(self, max_running: int, max_batch_tokens: int) -> None:
        self._max_running = max_running
        self._cache_tokens = 1  # the most that any replica has had free: on a GPU, only its ranks know the size
        self._most_unread = 2 * max_batch_tokens  # enough to keep the next step full
        self._books: dict[str, _Book] = {}
        self._queue: list[Ticket] = []
        self.judge = Judge()

    @property
    def queued(self) -> int:
        return len(self._queue)

    def streams_a_replica(self) -> float:
        return (self.queued + sum(book.streams for book in self._books.values())) / max(len(self._books), 1)

    def set_replicas(self, loads: dict[str, tuple[int, int]]) -> None:
        """The replicas that take work, each with its free cache tokens and other routers' streams."""
        self._books = {name: self._books.get(name) or _Book(0) for name in loads}
        for name, book in self._books.items():
            book.free_tokens, book.foreign_streams = loads[name]
            self._cache_tokens = max(self._cache_tokens, book.free_tokens)

    def drop_replica(self, name: str) -> None:
        self._books.pop(name, None)

    def enqueue(self, ticket: Ticket) -> None:
        heapq.heappush(self._queue, ticket)

    def assign(self) -> Iterator[Ticket]:
        """Takes from the queue, best first, while some replica has room. Suspects wait aside for a trial."""
        aside = []
        while self._queue:
            ticket = self._queue[0]
            needed = len(ticket.prompt) + ticket.produced
            roomy = {name: book for name, book in self._books.items() if self._has_room(book, needed)}
            if not roomy:
                break
            heapq.heappop(self._queue)
            if ticket.history.suspect:
                roomy = {name: book for name, book in roomy.items() if not book.on_trial}
            if not roomy:
                aside.append(ticket)
                continue
            extend_digests(ticket.digests, ticket.prompt, _BLOCK, len(ticket.prompt) // _BLOCK)
            self._place(ticket, min(roomy, key=lambda name: self._price(roomy[name], ticket)))
            yield ticket
        for ticket in aside:
            self.enqueue(ticket)

    def progress(self, ticket: Ticket, tokens: int, finished: bool = False) -> None:
        ticket.produced += tokens
        cleared = finished or ticket.produced - ticket.produced_before >= TRIAL_TOKENS
        if cleared:
            self.judge.acquit(ticket.history)
        if (book := self._books.get(ticket.replica or "")) and ticket in book.tickets:
            book.unread -= ticket.unread
            if cleared and book.on_trial is ticket:
                book.on_trial = None
        ticket.unread = 0

    def withdraw(self, ticket: Ticket) -> None:
        """Takes it out of the queue, or off its replica."""
        if ticket.replica is None and ticket in self._queue:
            self._queue.remove(ticket)
            heapq.heapify(self._queue)
        elif (book := self._books.get(ticket.replica or "")) and ticket in book.tickets:
            book.tickets.remove(ticket)
            book.unread -= ticket.unread
            if book.on_trial is ticket:
                book.on_trial = None
        ticket.replica = None

    def _has_room(self, book: _Book, needed: int) -> bool:
        if not book.streams:
            return True
        if book.on_trial and book.on_trial.history.failed_trials:
            return False  # a retrial is kept short, so that chance is unlikely to fail it, and risks few others
        fits = needed <= book.free_tokens - book.unread
        return fits and book.streams < self._max_running and book.unread < self._most_unread

    def _unread(self, book: _Book, ticket: Ticket) -> int:
        hits = next(
            (at for at, digest in enumerate(ticket.digests) if digest not in book.prefixes), len(ticket.digests)
        )
        return len(ticket.prompt) + ticket.produced - hits * _BLOCK

    def _price(self, book: _Book, ticket: Ticket) -> float:
        """The work between this request and its first token, dearer as the cache fills."""
        fullness = 1 - book.free_tokens / self._cache_tokens
        return (self._unread(book, ticket) + book.unread + _STREAM_PRICE * book.streams) * (1 + fullness**2)

    def _place(self, ticket: Ticket, name: str) -> None:
        book = self._books[name]
        ticket.replica, ticket.unread, ticket.produced_before = name, self._unread(book, ticket), ticket.produced
        book.tickets.add(ticket)
        book.unread += ticket.unread
        if ticket.history.suspect:
            book.on_trial = ticket
        for digest in reversed(ticket.digests):  # as in the cache, a prefix outlives what followed it
            book.prefixes[digest] = None
            book.prefixes.move_to_end(digest)
        while len(book.prefixes) > self._cache_tokens // _BLOCK:
            book.prefixes.popitem(last=False)
