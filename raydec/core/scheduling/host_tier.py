"""The prefix cache's second tier, which keeps in host memory the pages or snapshots that the device's cache evicts."""

from collections import OrderedDict

from raydec.core.scheduling.step_plan import HostCopies


class HostTier:
    """An LRU index of `num_slots` slots by prefix hash. The ranks hold the bytes, and make the copies that it plans.

    An entry stays when it is loaded, so evicting it from the device again costs no copy.
    """

    def __init__(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._saves: dict[int, int] = {}  # the device's index, by slot
        self._loads: dict[int, int] = {}  # the slot, by the device's index
        self._pinned: set[int] = set()  # slots that a planned load reads, and that no save may overwrite

    def __contains__(self, prefix_hash: object) -> bool:
        return prefix_hash in self._slots

    def save(self, prefix_hash: bytes, device_index: int) -> None:
        """Keeps a page or a snapshot that the device is about to overwrite, unless no slot can be reused yet."""
        if prefix_hash in self._slots:
            self._slots.move_to_end(prefix_hash)
            return
        slot = len(self._slots)
        if slot == self.num_slots:
            if not self._slots or next(iter(self._slots.values())) in self._pinned:
                return
            _, slot = self._slots.popitem(last=False)
        self._slots[prefix_hash] = slot
        self._saves[slot] = device_index

    def pin(self, prefix_hash: bytes) -> None:
        """Call this before making room on the device for `load`, since that saves other entries."""
        self._slots.move_to_end(prefix_hash)
        self._pinned.add(self._slots[prefix_hash])

    def load(self, prefix_hash: bytes, device_index: int) -> None:
        self._loads[device_index] = self._slots[prefix_hash]

    def take_copies(self) -> HostCopies | None:
        """Returns the copies that must be made before the next forward pass."""
        self._pinned.clear()
        if not self._saves and not self._loads:
            return None
        copies = HostCopies(
            saves=[(device_index, slot) for slot, device_index in self._saves.items()], loads=list(self._loads.items())
        )
        self._saves = {}
        self._loads = {}
        return copies
