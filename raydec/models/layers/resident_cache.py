"""Approximate attention over a bounded number of pages on the device.

The scheduler's pages are then the host's copy, to which every key is written through. A sequence's resident
pages are its `chosen` places, then a ring of recent ones. Each KV head fills the chosen places for itself:
keys are rotated already, so their order doesn't matter.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from raydec.core.scheduling.step_plan import Segment
from raydec.models.batch import ForwardBatch, build_attention_metadata, state_of
from raydec.models.capacity import CacheConfig, pages_for
from raydec.models.layers.kv_cache import PagedCache
from raydec_kernels import PAGE_SIZE, AttentionMetadata, Kernels, KVCache

_RANK_EVERY = 8  # tokens
_VOTERS = 16  # the latest queries, which score the pages
_MEMORY = 0.5  # the share of a page's score that lasts to the next ranking


@dataclass
class _Stream:
    held: Tensor  # [heads, chosen] which of the sequence's pages is in each chosen place
    scores: Tensor  # [heads, pages that have left the recent ones]
    ranked_at: int = 0


class ResidentCache(PagedCache):
    def __init__(self, kernels: Kernels, host: KVCache, cache_config: CacheConfig) -> None:
        super().__init__(host)
        assert cache_config.residency
        self._kernels, self._size = kernels, cache_config.resident_pages
        self._recent, self._chosen = cache_config.residency.recent, cache_config.residency.chosen
        latent = host.keys is host.values
        self.device = kernels.new_cache(
            cache_config.streams * self._size, host.heads, host.head_dim, cache_config.fp8, latent
        )
        # The largest and the least of each value of a page's keys. bf16 holds those of a narrow cache exactly.
        dtype = torch.float32 if cache_config.element_bytes == 4 else torch.bfloat16
        self._bounds = torch.empty(
            host.heads, cache_config.pages, 2 * host.head_dim, dtype=dtype, device=kernels.device
        )
        self._streams: dict[int, _Stream] = {}

    def visible(self, batch: ForwardBatch, queries: Tensor, scale: float) -> tuple[AttentionMetadata, KVCache]:
        tables, skipped = [], []
        for segment, rows in zip(batch.segments, queries.split([len(s.tokens) for s in batch.segments]), strict=True):
            state, end = state_of(segment), segment.start + len(segment.tokens)
            oldest = max(segment.start // PAGE_SIZE + 1 - self._recent, self._chosen)  # of the recent pages
            kept = [*range(min(self._chosen, pages_for(end))), *range(oldest, pages_for(end))]
            places = [self._place(state.state_slot, page) for page in kept]
            written = pages_for(end) - segment.start // PAGE_SIZE
            self.bound(segment.pages[segment.start // PAGE_SIZE : end // PAGE_SIZE])
            stale = len(kept) if state.fresh else written
            moves = torch.tensor([places[-stale:], [segment.pages[page] for page in kept[-stale:]]])
            self._recall(moves[0, :, None], moves[1, :, None], torch.arange(self.pages.heads))
            if state.fresh:
                self._streams[state.state_slot] = _Stream(
                    torch.arange(self._chosen).repeat(self.pages.heads, 1), torch.zeros(self.pages.heads, 0)
                )
            stream = self._streams[state.state_slot]
            if oldest > self._chosen > 1 and end - stream.ranked_at >= _RANK_EVERY:
                self._rank(stream, segment, oldest, rows[-_VOTERS:] * scale)
                stream.ranked_at = end
            tables.append(places)
            skipped.append((oldest - self._chosen) * PAGE_SIZE)
        return build_attention_metadata(batch.segments, tables, skipped, queries.device), self.device

    def _place(self, slot: int, page: int) -> int:
        ring = self._size - self._chosen
        return slot * self._size + (page if page < self._chosen else self._chosen + page % ring)

    def bound(self, filled: list[int]) -> None:
        """Notes the range of the keys in pages that have just been filled."""
        if filled:
            pages = torch.tensor(filled)
            keys = self._kernels.page_keys(self.pages, pages).to(self._bounds.dtype)
            self._bounds[:, pages] = torch.cat([keys.amax(2), keys.amin(2)], dim=-1).transpose(0, 1)

    def _recall(self, places: Tensor, pages: Tensor, heads: Tensor) -> None:
        reads, writes = ((each * self.pages.heads + heads).flatten() for each in (pages, places))
        self._kernels.copy_pages(self.pages, self.device, reads, writes)

    def _rank(self, stream: _Stream, segment: Segment, count: int, queries: Tensor) -> None:
        """Scores the first `count` pages by the most attention that any query could give them; swaps the best in."""
        heads, size = self.pages.heads, self.pages.head_dim
        pages = torch.tensor(segment.pages[:count])
        queries = queries.view(len(queries), heads, -1, size).transpose(0, 1).reshape(heads, -1, size)
        signed = torch.cat([queries.clamp(min=0), queries.clamp(max=0)], dim=-1)
        bounds = self._bounds.index_select(1, pages.to(signed.device)).float()
        shares = (signed @ bounds.transpose(1, 2)).softmax(-1).amax(1).cpu()
        stream.scores = torch.maximum(shares, pad(stream.scores * _MEMORY, (0, count - stream.scores.shape[1])))
        stream.scores[:, 0] = torch.inf  # attention sinks lie in the first page
        nowhere = torch.zeros(heads, count, dtype=torch.bool)
        best = nowhere.scatter(1, stream.scores.topk(self._chosen, sorted=False).indices, True)
        head, incoming = torch.where(best & ~nowhere.scatter(1, stream.held, True))
        _, vacant = torch.where(~best.gather(1, stream.held))  # as many for each head, and in the same order
        stream.held[head, vacant] = incoming
        self._recall(state_of(segment).state_slot * self._size + vacant, pages[incoming], head)
