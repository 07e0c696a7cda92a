"""The pool of KV cache pages, and the prefix index over it."""

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from raydec.core.plan import StateMove
from raydec.core.slots import SlotPool


def extend_digests(digests: list[bytes], tokens: list[int], size: int, count: int) -> None:
    """Grows `digests` to `count`. Digest i stands for all of `tokens[: (i + 1) * size]`."""
    for index in range(len(digests), count):
        content = array("i", tokens[index * size : (index + 1) * size]).tobytes()
        digests.append(hashlib.blake2b((digests[-1] if digests else b"") + content, digest_size=16).digest())


@dataclass
class Holding:
    """One sequence's pages, and its slot if its model has use for one."""

    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    published: int = 0  # leading pages that the index has been offered
    skipped: int = 0  # tokens after the first page whose pages it has let go
    slot: int | None = None
    fresh: bool = True
    absorbed: int = 0
    restore: int | None = None
    landmarks: list[int] = field(default_factory=list)  # lengths ahead that deserve a snapshot, in order
    saving: tuple[int, int] | None = None  # a snapshot's slot and length, until its tokens are published


class PagePool:
    """A page is held, blank, or idle: unheld, but still findable by its prefix until it is reused."""

    def __init__(self, pages: int, page_size: int, prefix_cache: bool = True, slots: SlotPool | None = None) -> None:
        self.size, self.page_size, self.slots = pages, page_size, slots
        self._prefix_cache = prefix_cache
        self._holders = [0] * pages
        self._blank = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def open(self, holding: Holding, tokens: list[int], reuse: bool = True) -> int | None:
        """Takes pages for all of `tokens`. Returns how many are cached already, or None if there's no room.

        The last token never counts as cached, since its logits are needed.
        """
        hits: list[int] = []
        for index in range((len(tokens) - 1) // self.page_size if reuse else 0):
            extend_digests(holding.digests, tokens, self.page_size, index + 1)
            if (page := self._page_of.get(holding.digests[index])) is None:
                break
            hits.append(page)
        shared, snapshot = len(hits), None
        if self.slots and self.slots.hits_need_snapshots:
            while hits and (snapshot := self.slots.find(holding.digests[len(hits) - 1])) is None:
                hits.pop()
        if self._pages_for(len(tokens)) - sum(self._holders[page] > 0 for page in hits) > self.free:
            return None
        if self.slots:
            if not self.slots.free:
                return None
            holding.slot, holding.fresh = self.slots.free.pop(), True
            holding.absorbed, holding.restore = len(hits) * self.page_size, snapshot
            # Where this prompt parts from an earlier one, and where a repeat or a next turn would resume.
            marks = {shared, (len(tokens) - 1) // self.page_size} if self._prefix_cache and self.slots.snapshots else ()
            holding.landmarks = sorted(mark * self.page_size for mark in marks if mark > len(hits))
        for page in hits:
            self._holders[page] += 1
            self._idle.pop(page, None)
        holding.pages, holding.published = hits, len(hits)
        self.grow(holding, len(tokens))
        return holding.published * self.page_size

    def close(self, holding: Holding) -> None:
        self.shrink(holding, holding.skipped)
        if self.slots and holding.slot is not None:
            self.slots.free.append(holding.slot)
            if holding.saving:
                self.slots.settle(holding.saving[0], None)
        holding.slot = holding.saving = None

    def chunk_end(self, holding: Holding, end: int) -> int:
        """Where a prefill chunk should stop instead: a snapshot can be of up to a page ago."""
        return holding.landmarks[0] if holding.landmarks and holding.landmarks[0] + self.page_size < end else end

    def move(self, holding: Holding, certain: int) -> StateMove | None:
        """For a pass after which the first `certain` tokens are computed, and will not be taken back."""
        if self.slots is None or holding.slot is None:
            return None
        to_absorb, save = certain, None
        while holding.landmarks and holding.landmarks[0] <= certain:
            mark = holding.landmarks.pop(0)
            if certain - mark <= self.page_size and not holding.saving and (save := self.slots.reserve()) is not None:
                to_absorb, holding.saving = mark, (save, mark)
        move = StateMove(holding.slot, holding.absorbed, to_absorb, holding.fresh, holding.restore, save)
        holding.absorbed, holding.fresh, holding.restore = to_absorb, False, None
        return move

    def room(self, holding: Holding) -> int:
        """The length that `holding` could grow to."""
        return (len(holding.pages) + self.free) * self.page_size + holding.skipped

    def grow(self, holding: Holding, length: int) -> bool:
        if length > self.room(holding):
            return False
        for _ in range(self._pages_for(length - holding.skipped) - len(holding.pages)):
            if self._blank:
                page = self._blank.pop()
            else:
                page, _ = self._idle.popitem(last=False)
                del self._page_of[self._digest_of.pop(page)]
            self._holders[page] = 1
            holding.pages.append(page)
        return True

    def _release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page] == 0:
            if page in self._digest_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def shrink(self, holding: Holding, length: int) -> None:
        """Lets go from the end, so that a prefix outlives what followed it."""
        while len(holding.pages) > self._pages_for(length - holding.skipped):
            self._release(holding.pages.pop())
        holding.published = min(holding.published, len(holding.pages))

    def slide(self, holding: Holding, oldest: int) -> None:
        """Lets go of the pages between the first one and the one with token `oldest`."""
        if (count := (oldest - holding.skipped) // self.page_size - 1) > 0:
            for page in holding.pages[1 : 1 + count]:
                self._release(page)
            del holding.pages[1 : 1 + count]
            holding.skipped += count * self.page_size

    def publish(self, holding: Holding, tokens: list[int], computed: int) -> None:
        """Offers the index each full page of the first `computed` tokens, which must be final, and their snapshot."""
        full = computed // self.page_size
        if not self._prefix_cache or holding.skipped or (full <= holding.published and not holding.saving):
            return
        extend_digests(holding.digests, tokens, self.page_size, full)
        if self.slots and holding.saving and holding.saving[1] <= computed:
            self.slots.settle(holding.saving[0], holding.digests[holding.saving[1] // self.page_size - 1])
            holding.saving = None
        for index in range(holding.published, full):
            digest, page = holding.digests[index], holding.pages[index]
            if self._page_of.setdefault(digest, page) == page:
                self._digest_of[page] = digest
        holding.published = full

    def audit(self, holdings: list[Holding]) -> None:
        """Fails unless every page is accounted for exactly once."""
        holders = [0] * self.size
        for holding in holdings:
            for page in holding.pages:
                holders[page] += 1
        assert holders == self._holders, "holder counts differ from the holdings"
        assert sorted([*self._blank, *self._idle]) == [page for page in range(self.size) if not holders[page]]
        assert {page: digest for digest, page in self._page_of.items()} == self._digest_of
        assert all(page in self._digest_of for page in self._idle)
        assert not any(page in self._digest_of for page in self._blank)
        if self.slots:
            reserved = [holding.saving[0] for holding in holdings if holding.saving]
            self.slots.audit(reserved + [holding.slot for holding in holdings if holding.slot is not None])
