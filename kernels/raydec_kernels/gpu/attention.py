"""Launches paged attention: chooses its splits, bounds its scratch memory, and exchanges parts between ranks.

A small batch gives every split a program, so that one stream fills the GPU. In a larger one, a program folds a group of
splits itself, and a batch that still needs too much scratch is taken in slices of tokens. All give the same bits.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
import triton
from torch import Tensor
from triton import cdiv, next_power_of_2

from raydec_kernels.gpu.attention_kernel import KEYS_PER_CHUNK, split_kv_attention_kernel
from raydec_kernels.gpu.attention_merge import Parts, merge
from raydec_kernels.gpu.launcher import TRITON_DTYPES, Launcher, block_size_for, fp8_as_bytes, no_spill_options
from raydec_kernels.gpu.tiles import Tile
from raydec_kernels.interface import AttentionMetadata, KVCache

MAX_SCRATCH_BYTES = 70_000_000  # of one slice's parts: enough for 512 of Kimi's tokens at TP 4
_MAX_SLICE_TOKENS = 8192  # keeps a slice's offsets within 32 bits, and its tiles within the grid's limit
# One tile of rows gets about one program per _SMS_PER_PROGRAM SMs, within these limits on the number of splits.
_SMS_PER_PROGRAM = 2
_MIN_KV_SPLITS = 8
_MAX_KV_SPLITS = 64
_MAX_GROUPS = 8
_TCGEN05_BLOCK_D = 128  # the lanes of Blackwell's tensor memory
_TCGEN05_MIN_BLOCK_M = 64
# Triton 3.6's pipeliner fails an assertion on MLA in blocks of columns.
COMPILES_COLUMN_BLOCKS = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)
# The interpreter runs one program at a time. It gets the fewest splits that still use both levels of the merge, and
# counts as full so early that small tests cover both ways to launch.
_INTERPRETED_KV_SPLITS = 4
_INTERPRETED_GROUPS = 2
_INTERPRETED_MAX_UNFOLDED_TOKENS = 4


def general_tile(launcher: Launcher, head_dim: int) -> Tile:
    """Returns a tile of 64 rows, which is 8 drafts of 8 heads, unless its accumulators wouldn't fit in registers."""
    num_stages = 5 if launcher.tiles.has_large_shared_memory else 2  # half of the stages go to the page table's load
    if head_dim > 256:
        return Tile(16, 32, num_warps=8, num_stages=num_stages)
    if head_dim > 128 and not launcher.tiles.has_tcgen05:
        return Tile(32, 32, num_warps=8, num_stages=num_stages)
    if head_dim > 64 and launcher.tiles.has_large_shared_memory:
        return Tile(64, 32, num_warps=8, num_stages=num_stages)
    return Tile(64, 32 if head_dim > 64 else 64, num_warps=4, num_stages=num_stages)


@dataclass(frozen=True, kw_only=True)
class PagedAttention:
    """One layer's attention over one batch. The fields that `Kernels.attend` also takes mean the same."""

    launcher: Launcher
    queries: Tensor  # contiguous [T, heads * D]
    metadata: AttentionMetadata
    cache: KVCache
    scale: float
    window: int
    value_offset: int
    tile: Tile
    part_dtype: torch.dtype

    @property
    def num_heads(self) -> int:
        return self.queries.shape[1] // self.cache.head_dim

    @property
    def width(self) -> int:
        """The size of a value."""
        return self.cache.head_dim - self.value_offset

    @property
    def _num_ranks(self) -> int:
        return self.cache.shard.num_ranks if self.cache.shard else 1

    @cached_property
    def num_splits(self) -> int:
        """This and `_num_groups` decide the order of the sums, so they must not depend on the batch."""
        wanted = self.launcher.tiles.limits.num_sms // _SMS_PER_PROGRAM // self.cache.num_kv_heads
        num_splits = next_power_of_2(min(max(wanted, _MIN_KV_SPLITS), _MAX_KV_SPLITS)) // self._num_ranks
        if self.window:
            num_splits = min(num_splits, next_power_of_2(cdiv(self.window, KEYS_PER_CHUNK.value)))
        return max(min(num_splits, _INTERPRETED_KV_SPLITS) if self.launcher.interpreted else num_splits, 1)

    @property
    def _num_groups(self) -> int:
        max_groups = _INTERPRETED_GROUPS if self.launcher.interpreted else max(_MAX_GROUPS // self._num_ranks, 1)
        return min(self.num_splits, max_groups)

    @property
    def _block_d(self) -> int:
        """Where the output is in tensor memory, it passes through registers a block of columns at a time."""
        in_tensor_memory = self.launcher.tiles.has_tcgen05 and self.tile.block_m >= _TCGEN05_MIN_BLOCK_M
        if in_tensor_memory and COMPILES_COLUMN_BLOCKS:
            return min(block_size_for(self.width), _TCGEN05_BLOCK_D)
        return block_size_for(self.width)

    def _max_tokens(self, num_parts: int) -> int:
        """The most tokens whose parts fit in the scratch memory."""
        token_bytes = num_parts * self._num_ranks * self.num_heads * Parts.row_bytes(self.width, self.part_dtype)
        return min(max(MAX_SCRATCH_BYTES // token_bytes, 1), _MAX_SLICE_TOKENS)

    def _num_parts(self) -> int:
        """One per group if that fills the GPU or is all that fits, and otherwise one per split."""
        num_tokens = len(self.queries)
        if self.launcher.interpreted:
            is_full = num_tokens > _INTERPRETED_MAX_UNFOLDED_TOKENS
        else:
            num_tiles = cdiv(num_tokens * self._num_ranks * self.num_heads, self.tile.block_m)
            is_full = num_tiles * self._num_groups >= self.launcher.tiles.limits.num_sms
        return self._num_groups if is_full or num_tokens > self._max_tokens(self.num_splits) else self.num_splits

    def slices(self, max_tokens: int = _MAX_SLICE_TOKENS) -> Iterator[slice]:
        num_tokens = len(self.queries)
        return (slice(first, min(first + max_tokens, num_tokens)) for first in range(0, num_tokens, max_tokens))

    def parts(self) -> Iterator[tuple[slice, Parts]]:
        """Yields slices of the tokens, each with the parts of its rows [tokens * heads]. Merge them before the next.

        Over a split cache there is one part from each rank, in rank order.
        """
        launcher = self.launcher
        shard = self.cache.shard
        num_parts = self._num_parts()
        for tokens in self.slices(self._max_tokens(num_parts)):
            queries = shard.group.all_gather(self.queries[tokens]) if shard else self.queries[tokens]
            num_rows = queries.numel() // self.cache.head_dim
            parts = Parts.empty(launcher, num_parts, num_rows, self.width, self.part_dtype, self._num_groups)
            self.launch(tokens, queries, parts)
            if shard:
                own = Parts.empty(launcher, 1, num_rows, self.width, self.part_dtype)
                merge(launcher, parts, own)
                by_rank = own.data.view(shard.num_ranks, num_rows // shard.num_ranks, -1)
                parts = Parts(shard.group.all_to_all(by_rank), self.width, num_groups=shard.num_ranks)
            yield tokens, parts

    def launch(self, tokens: slice, queries: Tensor, out: Tensor | Parts, sinks: Tensor | None = None) -> None:
        """Runs the kernel on a slice of the batch. With one split, `out` may be the final output's rows."""
        cache = self.cache
        tile = self.tile
        page_table = self.metadata.page_table
        latent = cache.keys is cache.values
        num_tokens = tokens.stop - tokens.start
        queries_per_kv = self.num_heads // cache.num_kv_heads
        num_parts = len(out.data) if isinstance(out, Parts) else 1
        num_tiles = num_tokens * queries_per_kv // tile.block_m + len(page_table)
        self.launcher.run(
            "mla" if latent else "attention",
            split_kv_attention_kernel,
            (num_parts, cache.num_kv_heads * self._num_ranks, num_tiles),
            queries,
            self.metadata.cache_positions,
            self.metadata.query_start_loc,
            page_table,
            fp8_as_bytes(cache.keys),
            None if latent else fp8_as_bytes(cache.values),
            sinks,
            out.data if isinstance(out, Parts) else out,
            out.log_sum_exps if isinstance(out, Parts) else None,
            tokens.start,
            num_tokens,
            *page_table.shape,
            *page_table.stride(),
            cache.shard.rank if cache.shard else 0,
            float(self.scale),
            QUERIES_PER_KV=queries_per_kv,
            NUM_KV_HEADS=cache.num_kv_heads,
            NUM_RANKS=self._num_ranks,
            KEYS_PER_PAGE=self.metadata.page_size // self._num_ranks,
            ROPE_DIM=self.value_offset,
            WIDTH=self.width,
            ROW_SIZE=out.data.shape[2] if isinstance(out, Parts) else self.width,
            WINDOW=self.window,
            NUM_KV_SPLITS=self.num_splits,
            SPLITS_PER_PROGRAM=self.num_splits // num_parts,
            BLOCK_ROPE=block_size_for(self.value_offset),
            BLOCK_D=self._block_d,
            BLOCK_M=tile.block_m,
            BLOCK_N=tile.block_n,
            DOT_DTYPE=TRITON_DTYPES[self.launcher.dtype],
            num_stages=tile.num_stages,
            **no_spill_options(tile.num_warps),
        )


def attend(
    launcher: Launcher,
    queries: Tensor,
    metadata: AttentionMetadata,
    cache: KVCache,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
    value_offset: int = 0,
) -> Tensor:
    attention = PagedAttention(
        launcher=launcher,
        queries=queries.contiguous(),
        metadata=metadata,
        cache=cache,
        scale=scale,
        window=window,
        value_offset=value_offset,
        tile=general_tile(launcher, cache.head_dim),
        part_dtype=torch.float32,
    )
    out = launcher.empty(len(queries), attention.num_heads * attention.width, dtype=launcher.dtype)
    if attention.num_splits == 1 and not cache.shard:  # a short window needs no merge
        for tokens in attention.slices():
            attention.launch(tokens, attention.queries[tokens], out[tokens], sinks)
    else:
        for tokens, parts in attention.parts():
            merge(launcher, parts, out[tokens], sinks)
    return out
