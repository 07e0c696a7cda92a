"""The KV caches of attention layers. A rejected draft needs no clean-up: the next token overwrites its slot."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from raydec.models.batch import ForwardBatch
    from raydec.models.cache_config import CacheConfig
    from raydec_kernels import AttentionMetadata, CacheShard, Kernels, KVCache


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

    def page_tensors(self) -> list[Tensor]:
        """Returns views of all that the scheduler's pages hold here, each with one row per page."""
        # A rank that keeps a share of each page's positions has several pages' shares in one of its own.
        num_shares = self.pages.shard.num_ranks if self.pages.shard else 1
        return [tensor.view(len(tensor) * num_shares, -1) for tensor in self._keys_and_values()]

    def state_tensors(self) -> list[Tensor]:
        """Returns views of all that a snapshot must copy, each with one row per state slot."""
        return []

    def _keys_and_values(self) -> list[Tensor]:
        pages = self.pages
        return [pages.keys] if pages.keys is pages.values else [pages.keys, pages.values]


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

    def page_tensors(self) -> list[Tensor]:
        return []

    def state_tensors(self) -> list[Tensor]:
        return [tensor.view(self._num_state_slots, -1) for tensor in self._keys_and_values()]


def new_kv_cache(
    kernels: Kernels,
    cache_config: CacheConfig,
    ring_pages: int,
    num_kv_heads: int,
    head_dim: int,
    latent: bool = False,
    shard: CacheShard | None = None,
) -> PagedCache:
    """Allocates one layer's KV cache: rings of `ring_pages` for a sliding window, or pages if that is 0.

    With `--resident-tokens` the pages are on the host, and attention sees only the few that are on the device.
    """
    from raydec.models.layers.resident_cache import ResidentCache

    layout = (num_kv_heads, head_dim, cache_config.dtype, latent)
    if ring_pages:
        rings = kernels.new_cache(cache_config.num_state_slots * ring_pages, *layout)
        return RingCache(rings, cache_config.num_state_slots)
    limits_resident_tokens = cache_config.residency is not None
    pages = kernels.new_cache(cache_config.num_pages, *layout, limits_resident_tokens, shard)
    return ResidentCache(kernels, pages, cache_config) if limits_resident_tokens else PagedCache(pages)
