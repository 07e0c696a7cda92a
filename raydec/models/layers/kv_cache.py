"""What an attention layer keeps. A rejected draft is undone by writing over it."""

from torch import Tensor

from raydec.models.batch import ForwardBatch
from raydec_kernels import AttentionMetadata, KVCache


class PagedCache:
    """Every token's key and value, in the pages that the scheduler hands out."""

    def __init__(self, pages: KVCache) -> None:
        self.pages = pages

    def attention_metadata(self, batch: ForwardBatch) -> AttentionMetadata:
        """Where in `pages` the batch's rows go."""
        return batch.paged

    def visible(self, batch: ForwardBatch, queries: Tensor, scale: float) -> tuple[AttentionMetadata, KVCache]:
        """What the queries attend to, once their own keys are in `pages`."""
        return self.attention_metadata(batch), self.pages

    def copy_slot(self, source: int, target: int) -> None:
        """Takes or restores a snapshot of what a sequence keeps outside the scheduler's pages."""


class RingCache(PagedCache):
    """For each slot, a window and one step's tokens. So a step never overwrites what its own rows see."""

    def __init__(self, pages: KVCache, slots: int) -> None:
        super().__init__(pages)
        self._slots = slots

    def attention_metadata(self, batch: ForwardBatch) -> AttentionMetadata:
        assert batch.ring
        return batch.ring

    def copy_slot(self, source: int, target: int) -> None:
        for tensor in (self.pages.keys, self.pages.values):
            rings = tensor.view(self._slots, -1)
            rings[target] = rings[source]
