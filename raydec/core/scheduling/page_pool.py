"""The pool of KV cache pages, and the prefix index over it."""

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from raydec.core.scheduling.state_slots import StateSlotPool
from raydec.core.scheduling.step_plan import StateUpdate


def extend_prefix_hashes(digests: list[bytes], tokens: list[int], size: int, count: int) -> None:
    """Grows `digests` to `count`. Digest i stands for all of `tokens[: (i + 1) * size]`."""
    for index in range(len(digests), count):
        content = array("i", tokens[index * size : (index + 1) * size]).tobytes()
        digests.append(hashlib.blake2b((digests[-1] if digests else b"") + content, digest_size=16).digest())


@dataclass
class PageTable:
    """One sequence's pages, and its slot if its model has use for one."""

    pages: list[int] = field(default_factory=list)
    prefix_hashes: list[bytes] = field(default_factory=list)
    published: int = 0  # leading pages that the index has been offered
    num_evicted: int = 0  # tokens after the first page whose pages it has let go
    state_slot: int | None = None
    fresh: bool = True
    num_committed: int = 0
    restore: int | None = None
    snapshot_boundaries: list[int] = field(default_factory=list)  # lengths ahead that deserve a snapshot, in order
    saving: tuple[int, int] | None = None  # a snapshot's slot and length, until its tokens are published


class PagePool:
    """A page is held, blank, or idle: unheld, but still findable by its prefix until it is reused."""

    def __init__(
        self, pages: int, page_size: int, prefix_cache: bool = True, slots: StateSlotPool | None = None
    ) -> None:
        self.num_pages, self.page_size, self.state_slots = pages, page_size, slots
        self._prefix_cache = prefix_cache
        self._holders = [0] * pages
        self._blank = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def allocate(self, page_table: PageTable, tokens: list[int], reuse: bool = True) -> int | None:
        """Takes pages for all of `tokens`. Returns how many are cached already, or None if there's no room.

        The last token never counts as cached, since its logits are needed.
        """
        hits: list[int] = []
        for index in range((len(tokens) - 1) // self.page_size if reuse else 0):
            extend_prefix_hashes(page_table.prefix_hashes, tokens, self.page_size, index + 1)
            if (page := self._page_of.get(page_table.prefix_hashes[index])) is None:
                break
            hits.append(page)
        shared, snapshot = len(hits), None
        if self.state_slots and self.state_slots.hits_need_snapshots:
            while hits and (snapshot := self.state_slots.find(page_table.prefix_hashes[len(hits) - 1])) is None:
                hits.pop()
        if self._pages_for(len(tokens)) - sum(self._holders[page] > 0 for page in hits) > self.num_free:
            return None
        if self.state_slots:
            if not self.state_slots.free:
                return None
            page_table.state_slot, page_table.fresh = self.state_slots.free.pop(), True
            page_table.num_committed, page_table.restore = len(hits) * self.page_size, snapshot
            # Where this prompt parts from an earlier one, and where a repeat or a next turn would resume.
            marks = (
                {shared, (len(tokens) - 1) // self.page_size}
                if self._prefix_cache and self.state_slots.snapshots
                else ()
            )
            page_table.snapshot_boundaries = sorted(mark * self.page_size for mark in marks if mark > len(hits))
        for page in hits:
            self._holders[page] += 1
            self._idle.pop(page, None)
        page_table.pages, page_table.published = hits, len(hits)
        self.grow(page_table, len(tokens))
        return page_table.published * self.page_size

    def release(self, page_table: PageTable) -> None:
        self.shrink(page_table, page_table.num_evicted)
        if self.state_slots and page_table.state_slot is not None:
            self.state_slots.free.append(page_table.state_slot)
            if page_table.saving:
                self.state_slots.finish_snapshot(page_table.saving[0], None)
        page_table.state_slot = page_table.saving = None

    def chunk_end(self, page_table: PageTable, end: int) -> int:
        """Where a prefill chunk should stop instead: a snapshot can be of up to a page ago."""
        return (
            page_table.snapshot_boundaries[0]
            if page_table.snapshot_boundaries and page_table.snapshot_boundaries[0] + self.page_size < end
            else end
        )

    def plan_state_update(self, page_table: PageTable, certain: int) -> StateUpdate | None:
        """For a pass after which the first `certain` tokens are computed, and will not be taken back."""
        if self.state_slots is None or page_table.state_slot is None:
            return None
        to_absorb, save = certain, None
        while page_table.snapshot_boundaries and page_table.snapshot_boundaries[0] <= certain:
            mark = page_table.snapshot_boundaries.pop(0)
            if (
                certain - mark <= self.page_size
                and not page_table.saving
                and (save := self.state_slots.reserve()) is not None
            ):
                to_absorb, page_table.saving = mark, (save, mark)
        move = StateUpdate(
            page_table.state_slot, page_table.num_committed, to_absorb, page_table.fresh, page_table.restore, save
        )
        page_table.num_committed, page_table.fresh, page_table.restore = to_absorb, False, None
        return move

    def max_length(self, page_table: PageTable) -> int:
        """The length that `holding` could grow to."""
        return (len(page_table.pages) + self.num_free) * self.page_size + page_table.num_evicted

    def grow(self, page_table: PageTable, length: int) -> bool:
        if length > self.max_length(page_table):
            return False
        for _ in range(self._pages_for(length - page_table.num_evicted) - len(page_table.pages)):
            if self._blank:
                page = self._blank.pop()
            else:
                page, _ = self._idle.popitem(last=False)
                del self._page_of[self._digest_of.pop(page)]
            self._holders[page] = 1
            page_table.pages.append(page)
        return True

    def _release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page] == 0:
            if page in self._digest_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def shrink(self, page_table: PageTable, length: int) -> None:
        """Lets go from the end, so that a prefix outlives what followed it."""
        while len(page_table.pages) > self._pages_for(length - page_table.num_evicted):
            self._release(page_table.pages.pop())
        page_table.published = min(page_table.published, len(page_table.pages))

    def evict_before(self, page_table: PageTable, oldest: int) -> None:
        """Lets go of the pages between the first one and the one with token `oldest`."""
        if (count := (oldest - page_table.num_evicted) // self.page_size - 1) > 0:
            for page in page_table.pages[1 : 1 + count]:
                self._release(page)
            del page_table.pages[1 : 1 + count]
            page_table.num_evicted += count * self.page_size

    def cache_full_pages(self, page_table: PageTable, tokens: list[int], computed: int) -> None:
        """Offers the index each full page of the first `computed` tokens, which must be final, and their snapshot."""
        full = computed // self.page_size
        if not self._prefix_cache or page_table.num_evicted or (full <= page_table.published and not page_table.saving):
            return
        extend_prefix_hashes(page_table.prefix_hashes, tokens, self.page_size, full)
        if self.state_slots and page_table.saving and page_table.saving[1] <= computed:
            self.state_slots.finish_snapshot(
                page_table.saving[0], page_table.prefix_hashes[page_table.saving[1] // self.page_size - 1]
            )
            page_table.saving = None
        for index in range(page_table.published, full):
            digest, page = page_table.prefix_hashes[index], page_table.pages[index]
            if self._page_of.setdefault(digest, page) == page:
                self._digest_of[page] = digest
        page_table.published = full

    def audit(self, page_tables: list[PageTable]) -> None:
        """Fails unless every page is accounted for exactly once."""
        holders = [0] * self.num_pages
        for page_table in page_tables:
            for page in page_table.pages:
                holders[page] += 1
        assert holders == self._holders, "holder counts differ from the holdings"
        assert sorted([*self._blank, *self._idle]) == [page for page in range(self.num_pages) if not holders[page]]
        assert {page: digest for digest, page in self._page_of.items()} == self._digest_of
        assert all(page in self._digest_of for page in self._idle)
        assert not any(page in self._digest_of for page in self._blank)
        if self.state_slots:
            reserved = [page_table.saving[0] for page_table in page_tables if page_table.saving]
            self.state_slots.audit(
                reserved + [page_table.state_slot for page_table in page_tables if page_table.state_slot is not None]
            )
