"""Slots for what a sequence keeps besides pages: sliding layers' rings, recurrent state and resident pages."""

from collections import OrderedDict


class StateSlotPool:
    """Running sequences use the first `streams` slots. The rest hold snapshots, found by their prefix's digest."""

    def __init__(self, streams: int, snapshots: int, hits_need_snapshots: bool = True) -> None:
        self.streams, self.snapshots, self.hits_need_snapshots = streams, snapshots, hits_need_snapshots
        self.free = list(reversed(range(streams)))  # the latest freed goes first, since its memory is in use already
        self._blank = list(reversed(range(streams, streams + snapshots)))
        self._saved: OrderedDict[bytes, int] = OrderedDict()  # least recently used first

    def find(self, digest: bytes) -> int | None:
        if digest in self._saved:
            self._saved.move_to_end(digest)
        return self._saved.get(digest)

    def reserve(self) -> int | None:
        """A slot to take a snapshot in. Plans run in order, so an earlier plan may still restore from it."""
        if self._blank:
            return self._blank.pop()
        return self._saved.popitem(last=False)[1] if self._saved else None

    def finish_snapshot(self, slot: int, digest: bytes | None) -> None:
        """Ends a reservation. With no digest, the snapshot is dropped."""
        if digest is None or self._saved.setdefault(digest, slot) != slot:
            self._blank.append(slot)

    def audit(self, held: list[int]) -> None:
        assert sorted([*held, *self.free, *self._blank, *self._saved.values()]) == list(
            range(self.streams + self.snapshots)
        )
