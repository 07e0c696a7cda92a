"""Allocates the KV cache's pages to sequences, and shares them between sequences that have a common prefix."""

import bisect
import itertools
from collections import OrderedDict

from raydec.core.scheduling.host_tier import HostTier
from raydec.core.scheduling.page_table import PageTable
from raydec.core.scheduling.prefix_index import PrefixIndex, extend_prefix_hashes
from raydec.core.scheduling.state_slots import StateSlotPool
from raydec.core.scheduling.step_plan import HostCopies, StateUpdate

# An eviction saves this many of the next pages to go, or this share of the host's tier, so that few steps copy any.
_MAX_PAGES_SAVED_AHEAD = 64
_MAX_SHARE_SAVED_AHEAD = 0.125


class PagePool:
    """Hands out reference-counted page ids, as vLLM's `KVCacheManager` and `BlockPool` do. The ranks hold the tensors.

    A page is in one of three states. It is in use while any page table holds it. After that it is evictable if it is
    in the prefix index, where a later prompt can still hit it, and otherwise it is empty. Up to `num_host_pages`
    evicted pages are kept in host memory, and a prompt that hits one gets it copied back.

    `state_slots` is given for a model that keeps state besides pages. A sequence then gets a state slot with its pages.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        prefix_cache: bool = True,
        state_slots: StateSlotPool | None = None,
        num_host_pages: int = 0,
    ) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self._state_slots = state_slots
        self._prefix_cache_enabled = prefix_cache
        self._prefix_index = PrefixIndex(page_size)
        self._host_tier = HostTier(num_host_pages)
        self._ref_counts = [0] * num_pages
        self._empty = list(reversed(range(num_pages)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._free_table_ids: list[int] = []
        self._num_table_ids = 0

    @property
    def num_free(self) -> int:
        """How many pages can be allocated, counting the evictable ones."""
        return len(self._empty) + len(self._evictable)

    def max_length(self, page_table: PageTable) -> int:
        """Returns the number of tokens that a sequence could grow to if it took every free page."""
        return (len(page_table.pages) + self.num_free) * self.page_size + page_table.num_evicted

    def allocate(self, page_table: PageTable, tokens: list[int], use_prefix_cache: bool = True) -> int | None:
        """Gives a new sequence pages for all of `tokens`, starting with the longest cached prefix.

        Returns how many tokens were cached, or None if there is no room. The last token never counts as cached,
        since a forward pass must compute its logits.
        """
        hits = self._longest_match(page_table, tokens) if use_prefix_cache else []
        num_matched = len(hits)
        if self._state_slots:
            del hits[self._state_slots.num_resumable_pages(page_table.prefix_hashes, num_matched) :]
        num_cached_tokens = len(hits) * self.page_size

        # These take nothing from the free pages.
        num_hits_in_use = sum(1 for page in hits if page is not None and self._ref_counts[page])
        if self._pages_for(len(tokens)) - num_hits_in_use > self.num_free:
            return None

        if self._state_slots:
            if not self._state_slots.num_free:
                return None
            self._state_slots.allocate(page_table, len(hits), self.page_size)
            if self._prefix_cache_enabled and self._state_slots.num_snapshot_slots:
                # Later prompts are likeliest to resume where this one diverges from a cached one, or at its end.
                boundaries = {num_matched * self.page_size, self._num_cacheable_pages(tokens) * self.page_size}
                page_table.snapshot_boundaries = sorted(length for length in boundaries if length > num_cached_tokens)

        # A new list, by which `RemoteDrafter` tells that a preempted sequence has new pages.
        page_table.pages = self._hold_hits(hits, page_table.prefix_hashes)
        page_table.num_indexed_pages = len(hits)
        self.grow(page_table, len(tokens))
        return num_cached_tokens

    def num_cached_pages(self, page_table: PageTable, tokens: list[int]) -> int:
        """Returns how many leading pages of a waiting sequence are in the prefix cache."""
        return len(self._longest_match(page_table, tokens))

    def share_upcoming_pages(
        self, leader: PageTable, leader_tokens: list[int], follower: PageTable, tokens: list[int], num_cached_pages: int
    ) -> int:
        """Returns how many leading pages `follower` will hit once `leader` has prefilled them, or 0 if that is no more.

        If a hit needs a snapshot, the leader is made to save one there.
        """
        slots = self._state_slots
        needs_snapshot = slots is not None and slots.hits_need_snapshots
        if not self._prefix_cache_enabled or (slots and needs_snapshot and not slots.num_snapshot_slots):
            return 0
        num_shared = num_cached_pages
        while num_shared < min(len(leader_tokens) // self.page_size, self._num_cacheable_pages(tokens)):
            for table, its_tokens in ((leader, leader_tokens), (follower, tokens)):
                extend_prefix_hashes(table.prefix_hashes, its_tokens, self.page_size, num_shared + 1, table.cache_salt)
            if leader.prefix_hashes[num_shared] != follower.prefix_hashes[num_shared]:
                break
            num_shared += 1
        if num_shared <= max(num_cached_pages, leader.num_indexed_pages):
            return 0
        boundary = num_shared * self.page_size
        if needs_snapshot and boundary > leader.num_committed and boundary not in leader.snapshot_boundaries:
            bisect.insort(leader.snapshot_boundaries, boundary)
        return num_shared

    def grow(self, page_table: PageTable, length: int) -> bool:
        """Adds pages until the table covers `length` tokens. Returns False, and adds none, if too few are free."""
        if length > self.max_length(page_table):
            return False
        for _ in range(self._pages_for(length - page_table.num_evicted) - len(page_table.pages)):
            page_table.pages.append(self._take_page())
        return True

    def shrink(self, page_table: PageTable, length: int) -> None:
        """Frees the pages past `length` tokens. The last goes first, so a cached prefix is evicted from its end."""
        while len(page_table.pages) > self._pages_for(length - page_table.num_evicted):
            self._free_page(page_table.pages.pop())
        page_table.num_indexed_pages = min(page_table.num_indexed_pages, len(page_table.pages))
        page_table.num_sent_pages = min(page_table.num_sent_pages, len(page_table.pages))

    def take_unsent_pages(self, page_table: PageTable) -> tuple[int, list[int]]:
        """Returns the index of the first page that the ranks lack, and the pages from there on.

        They count as sent, under the `table_id` that this gives the table if it has none.
        """
        if page_table.table_id is None:
            page_table.table_id = self._free_table_ids.pop() if self._free_table_ids else self._num_table_ids
            self._num_table_ids = max(self._num_table_ids, page_table.table_id + 1)
        first_page = page_table.num_sent_pages
        page_table.num_sent_pages = len(page_table.pages)
        return first_page, page_table.pages[first_page:]

    def release(self, page_table: PageTable) -> None:
        """Frees all of a sequence's pages, and its state slot."""
        self.shrink(page_table, page_table.num_evicted)
        if page_table.table_id is not None:
            self._free_table_ids.append(page_table.table_id)
            page_table.table_id = None
        if self._state_slots:
            self._state_slots.release(page_table)

    def evict_before(self, page_table: PageTable, position: int) -> None:
        """Frees the pages before the one that holds `position`, except the first, which stays as an attention sink.

        A draft model uses this to attend to a bounded window of a long sequence.
        """
        num_pages = (position - page_table.num_evicted) // self.page_size - 1
        if num_pages > 0:
            for page in page_table.pages[1 : 1 + num_pages]:
                self._free_page(page)
            del page_table.pages[1 : 1 + num_pages]
            page_table.num_evicted += num_pages * self.page_size
            page_table.num_sent_pages = 0

    def cache_full_pages(self, page_table: PageTable, tokens: list[int], num_computed: int) -> None:
        """Adds the full pages of the first `num_computed` tokens to the prefix cache, with any snapshot among them.

        Those tokens must be final, so they may not include unverified drafts.
        """
        if not self._prefix_cache_enabled or page_table.num_evicted:
            return
        num_full_pages = num_computed // self.page_size
        if num_full_pages <= page_table.num_indexed_pages and not page_table.pending_snapshot:
            return
        extend_prefix_hashes(page_table.prefix_hashes, tokens, self.page_size, num_full_pages, page_table.cache_salt)
        if self._state_slots:
            self._state_slots.cache_snapshot(page_table, num_computed, self.page_size)
        for index in range(page_table.num_indexed_pages, num_full_pages):
            self._prefix_index.add(page_table.prefix_hashes[index], page_table.pages[index])
        page_table.num_indexed_pages = num_full_pages

    def cache_scheduled_pages(self, page_table: PageTable, tokens: list[int], end: int) -> None:
        """Caches the pages of a prefill chunk as soon as it is scheduled, unless a hit needs a state slot's contents.

        Plans run in order, and each layer stores a whole batch's keys before any row attends. So even another sequence
        in the same plan may read them.
        """
        if self._state_slots is None:
            self.cache_full_pages(page_table, tokens, end)

    def take_host_copies(self) -> tuple[HostCopies | None, HostCopies | None] | None:
        """Returns what the next plan must carry as `Segment.host_copies`."""
        pages = self._host_tier.take_copies()
        snapshots = self._state_slots.host_tier.take_copies() if self._state_slots else None
        return (pages, snapshots) if pages or snapshots else None

    def prefill_chunk_end(self, page_table: PageTable, end: int) -> int:
        """Returns where a prefill chunk should stop: at `end`, or at a snapshot boundary that it would overshoot.

        A forward pass can snapshot a boundary only if it ends within a page of it.
        """
        boundaries = page_table.snapshot_boundaries
        if boundaries and boundaries[0] + self.page_size < end:
            return boundaries[0]
        return end

    def plan_state_update(self, page_table: PageTable, num_final_tokens: int) -> StateUpdate | None:
        """Plans what a forward pass does with the sequence's state slot, if any. See `StateSlotPool.plan_update`."""
        if self._state_slots is None or page_table.state_slot is None:
            return None
        return self._state_slots.plan_update(page_table, num_final_tokens, self.page_size)

    def audit(self, page_tables: list[PageTable]) -> None:
        """Asserts that every page is accounted for exactly once, given the page tables of all running sequences."""
        ref_counts = [0] * self.num_pages
        for page_table in page_tables:
            for page in page_table.pages:
                ref_counts[page] += 1
        assert ref_counts == self._ref_counts, "the reference counts disagree with the page tables"
        unused = [page for page in range(self.num_pages) if not ref_counts[page]]
        assert sorted([*self._empty, *self._evictable]) == unused
        assert all(page in self._prefix_index for page in self._evictable)
        assert not any(page in self._prefix_index for page in self._empty)
        self._prefix_index.audit()
        if self._state_slots:
            self._state_slots.audit(page_tables)

    def _pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)  # rounds up

    def _num_cacheable_pages(self, tokens: list[int]) -> int:
        return (len(tokens) - 1) // self.page_size

    def _longest_match(self, page_table: PageTable, tokens: list[int]) -> list[int | None]:
        return self._prefix_index.longest_match(
            page_table.prefix_hashes, tokens, self._num_cacheable_pages(tokens), page_table.cache_salt, self._host_tier
        )

    def _hold_hits(self, hits: list[int | None], prefix_hashes: list[bytes]) -> list[int]:
        """Returns the pages of a prefix hit, with a newly loaded one for each that was only in host memory."""
        # All are held before any page is taken, which could evict one. The prefix's start ends up most recently used.
        for index, page in reversed(list(enumerate(hits))):
            if page is None:
                self._host_tier.pin(prefix_hashes[index])
            else:
                self._ref_counts[page] += 1
                self._evictable.pop(page, None)
        pages = []
        for page, prefix_hash in zip(hits, prefix_hashes, strict=False):
            if page is None:
                page = self._take_page()
                self._host_tier.load(prefix_hash, page)
                self._prefix_index.add(prefix_hash, page)
            pages.append(page)
        return pages

    def _save_next_evictions(self) -> None:
        num_pages = 1
        if self._prefix_index.hash_of(next(iter(self._evictable))) not in self._host_tier:
            num_pages += min(int(_MAX_SHARE_SAVED_AHEAD * self._host_tier.num_slots), _MAX_PAGES_SAVED_AHEAD)
        for page in itertools.islice(self._evictable, num_pages):
            self._host_tier.save(self._prefix_index.hash_of(page), page)

    def _take_page(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            self._save_next_evictions()
            page, _ = self._evictable.popitem(last=False)
            self._prefix_index.remove(page)
        self._ref_counts[page] = 1
        return page

    def _free_page(self, page: int) -> None:
        self._ref_counts[page] -= 1
        if self._ref_counts[page] == 0:
            if page in self._prefix_index:
                self._evictable[page] = None
            else:
                self._empty.append(page)
