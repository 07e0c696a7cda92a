"""Allocates state slots, and keeps the snapshots that let a model with such state use the prefix cache.

A state slot holds the fixed-size state that a sequence keeps besides its pages: the rings of sliding-window layers,
recurrent state, and resident pages. Rings and recurrent state describe only the end of a sequence, so cached pages
alone cannot resume a prefix. That also takes a snapshot: a copy of the state slot as it was at the prefix's end.
"""

from collections import Counter, OrderedDict

from raydec.core.scheduling.host_tier import HostTier
from raydec.core.scheduling.page_table import PageTable, PendingSnapshot
from raydec.core.scheduling.step_plan import StateUpdate


class StateSlotPool:
    """Running sequences use the first `max_running` slots. The rest are an LRU cache of `num_snapshots` snapshots.

    `hits_need_snapshots` is false if a slot's contents can be rebuilt from the pages, as resident pages can. Up to
    `num_host_snapshots` evicted snapshots are kept in host memory.
    """

    def __init__(
        self, max_running: int, num_snapshots: int, hits_need_snapshots: bool = True, num_host_snapshots: int = 0
    ) -> None:
        self.host_tier = HostTier(num_host_snapshots)
        self.num_snapshot_slots = num_snapshots
        self._num_slots = max_running + num_snapshots
        self.hits_need_snapshots = hits_need_snapshots
        # A stack: the slot freed last is reused first, since its memory has already been touched.
        self._free_slots = list(reversed(range(max_running)))
        self._free_snapshot_slots = list(reversed(range(max_running, self._num_slots)))
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()  # prefix hash to slot, least recently used first
        self._num_restores = Counter[int]()  # by slot: the admitted sequences whose first pass will restore from it

    @property
    def num_free(self) -> int:
        """How many more sequences can be given a slot."""
        return len(self._free_slots)

    def num_resumable_pages(self, prefix_hashes: list[bytes], num_cached_pages: int) -> int:
        """Returns how many of a sequence's cached pages it can resume from."""
        if not self.hits_need_snapshots:
            return num_cached_pages
        can_load = bool(self._free_snapshot_slots) or self._next_to_evict() is not None
        for num_pages in range(num_cached_pages, 0, -1):
            prefix_hash = prefix_hashes[num_pages - 1]
            if prefix_hash in self._snapshots or (can_load and prefix_hash in self.host_tier):
                return num_pages
        return 0

    def allocate(self, page_table: PageTable, num_resumable_pages: int, page_size: int) -> None:
        """Gives a slot to a sequence that resumes after these pages."""
        page_table.state_slot = self._free_slots.pop()
        page_table.state_is_fresh = True
        page_table.num_committed = num_resumable_pages * page_size
        if not num_resumable_pages or not self.hits_need_snapshots:
            return
        prefix_hash = page_table.prefix_hashes[num_resumable_pages - 1]
        if prefix_hash not in self._snapshots:
            self.host_tier.pin(prefix_hash)
            slot = self._reserve_snapshot_slot()
            assert slot is not None
            self.host_tier.load(prefix_hash, slot)
            self._snapshots[prefix_hash] = slot
        self._snapshots.move_to_end(prefix_hash)
        page_table.restore_from = self._snapshots[prefix_hash]
        self._num_restores[page_table.restore_from] += 1

    def _end_restore(self, page_table: PageTable) -> None:
        if page_table.restore_from is not None:
            self._num_restores[page_table.restore_from] -= 1
            page_table.restore_from = None

    def release(self, page_table: PageTable) -> None:
        """Frees a sequence's slot, and drops any snapshot of it that is still pending."""
        self._end_restore(page_table)
        if page_table.state_slot is not None:
            self._free_slots.append(page_table.state_slot)
        if page_table.pending_snapshot:
            self._free_snapshot_slots.append(page_table.pending_snapshot.state_slot)
        page_table.state_slot = None
        page_table.pending_snapshot = None

    def plan_update(self, page_table: PageTable, num_final_tokens: int, page_size: int) -> StateUpdate:
        """Plans a forward pass after which the first `num_final_tokens` are computed and will not be rolled back.

        The state may lag up to a page behind the computed tokens. So if the pass crosses a snapshot boundary by no
        more than that, the state stops at the boundary and is saved there, at no cost of an extra step.
        """
        assert page_table.state_slot is not None
        commit_until = num_final_tokens
        save_to = None
        while page_table.snapshot_boundaries and page_table.snapshot_boundaries[0] <= num_final_tokens:
            boundary = page_table.snapshot_boundaries.pop(0)
            if num_final_tokens - boundary > page_size or page_table.pending_snapshot:
                continue
            save_to = self._reserve_snapshot_slot()
            if save_to is not None:
                commit_until = boundary
                page_table.pending_snapshot = PendingSnapshot(save_to, boundary)
        update = StateUpdate(
            state_slot=page_table.state_slot,
            num_committed=page_table.num_committed,
            commit_until=commit_until,
            fresh=page_table.state_is_fresh,
            restore_from=page_table.restore_from,
            save_to=save_to,
        )
        page_table.num_committed = commit_until
        page_table.state_is_fresh = False
        self._end_restore(page_table)
        return update

    def _reserve_snapshot_slot(self) -> int | None:
        """Takes a free snapshot slot, or else evicts the least recently used snapshot.

        Plans run in order, so an earlier plan that restores from the evicted snapshot still finds it intact.
        """
        if self._free_snapshot_slots:
            return self._free_snapshot_slots.pop()
        prefix_hash = self._next_to_evict()
        if prefix_hash is None:
            return None
        slot = self._snapshots.pop(prefix_hash)
        self.host_tier.save(prefix_hash, slot)
        return slot

    def _next_to_evict(self) -> bytes | None:
        return next(
            (prefix_hash for prefix_hash, slot in self._snapshots.items() if not self._num_restores[slot]), None
        )

    def cache_snapshot(self, page_table: PageTable, num_computed: int, page_size: int) -> None:
        """Makes a sequence's pending snapshot available to others, once all of its tokens are computed."""
        snapshot = page_table.pending_snapshot
        if snapshot is None or snapshot.num_tokens > num_computed:
            return
        prefix_hash = page_table.prefix_hashes[snapshot.num_tokens // page_size - 1]
        if self._snapshots.setdefault(prefix_hash, snapshot.state_slot) != snapshot.state_slot:
            self._free_snapshot_slots.append(snapshot.state_slot)  # another sequence saved this prefix first
        page_table.pending_snapshot = None

    def audit(self, page_tables: list[PageTable]) -> None:
        """Asserts that every slot is accounted for exactly once, given the page tables of all running sequences."""
        slots = [*self._free_slots, *self._free_snapshot_slots, *self._snapshots.values()]
        slots += [table.state_slot for table in page_tables if table.state_slot is not None]
        slots += [table.pending_snapshot.state_slot for table in page_tables if table.pending_snapshot]
        assert sorted(slots) == list(range(self._num_slots))
        restores = Counter(table.restore_from for table in page_tables if table.restore_from is not None)
        assert restores == +self._num_restores
