"""The KV caches of attention layers. A rejected draft needs no clean-up: the next token overwrites its slot."""

from torch import Tensor

from raydec.models.batch import ForwardBatch
from raydec_kernels import AttentionMetadata, KVCache


class PagedCache:
    """A full-attention layer's cache: every token's key and value, in the pages that the scheduler allocates."""

    def __init__(self, pages: KVCache) -> None:
        self.pages = pages

    def attention_metadata(self, batch: ForwardBatch) -> AttentionMetadata:
        """The metadata that maps the batch's rows to slots in `self.pages`."""
        return batch.paged

    def prepare_attention(
        self, batch: ForwardBatch, queries: Tensor, scale: float
    ) -> tuple[AttentionMetadata, KVCache]:
        """Returns the metadata and the pages for the attention kernel. Call it after the batch's keys are stored.

        Only `ResidentCache` uses the queries and the softmax scale, to select the pages that it keeps on the device.
        """
        return self.attention_metadata(batch), self.pages

    def copy_state_slot(self, source: int, destination: int) -> None:
        """Copies one state slot to another, to take or restore a snapshot. A paged cache keeps nothing in them."""


class RingCache(PagedCache):
    """A sliding-window layer's cache: one ring of pages per state slot, whose size doesn't depend on the context.

    A ring holds a window plus one step's tokens, so a step never overwrites a key that one of its own rows attends to.
    """

    def __init__(self, pages: KVCache, num_state_slots: int) -> None:
        super().__init__(pages)
        self._num_state_slots = num_state_slots

    def attention_metadata(self, batch: ForwardBatch) -> AttentionMetadata:
        assert batch.ring
        return batch.ring

    def copy_state_slot(self, source: int, destination: int) -> None:
        for tensor in (self.pages.keys, self.pages.values):
            rings = tensor.view(self._num_state_slots, -1)
            rings[destination] = rings[source]
