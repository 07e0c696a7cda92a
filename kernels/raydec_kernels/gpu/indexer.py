"""The indexer of sparse attention: one kernel scores every key that a token sees, and another lists the best.

A score is stored as a uint32 that sorts as the float does, so a radix select finds the cutoff exactly. Every program
works on one token, which keeps its result independent of the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from raydec_kernels.gpu.attention import MAX_SCRATCH_BYTES
from raydec_kernels.gpu.attention_kernel import load_rows
from raydec_kernels.gpu.kv_cache import TL_PAGE_SIZE
from raydec_kernels.gpu.launcher import TRITON_DTYPES, Launcher, block_size_for, fp8_as_bytes, no_spill_options
from raydec_kernels.gpu.pdl import wait_for_previous_kernel
from raydec_kernels.interface import PAGE_SIZE, AttentionMetadata, KVCache

_KEYS_PER_SCORE_STEP = tl.constexpr(64)
_KEYS_PER_SELECT_STEP = tl.constexpr(1024)
_SEQUENCES_PER_SEARCH_STEP = tl.constexpr(128)
_NUM_BINS = tl.constexpr(256)  # the radix select takes a byte at a time
_PROGRAMS_PER_SM = 2  # that score keys
_INTERPRETED_SPLITS = 2
_BATCH_SIZES = ["first_token", "num_sequences", "max_keys", "table_sequence_stride", "table_page_stride"]
_BATCH_POINTERS = ["cache_positions_ptr", "query_start_loc_ptr", "page_table_ptr"]


@triton.jit
def _sequence_of(token: tl.tensor, query_start_loc_ptr: tl.tensor, num_sequences: tl.tensor) -> tl.tensor:
    """A padding token gets the last sequence."""
    sequence = tl.full((), -1, tl.int32)
    for first in range(0, num_sequences, _SEQUENCES_PER_SEARCH_STEP):
        sequences = first + tl.arange(0, _SEQUENCES_PER_SEARCH_STEP)
        starts = tl.load(query_start_loc_ptr + tl.minimum(sequences, num_sequences))
        sequence += tl.sum(((starts <= token) & (sequences < num_sequences)).to(tl.int32), 0)
    return sequence.to(tl.int64)


@triton.jit
def _slots_of(keys: tl.tensor, table_row_ptr: tl.tensor, table_page_stride: tl.tensor) -> tl.tensor:
    pages = tl.load(table_row_ptr + keys // TL_PAGE_SIZE * table_page_stride).to(tl.int64)
    return pages * TL_PAGE_SIZE + keys % TL_PAGE_SIZE


@triton.jit(do_not_specialize=_BATCH_SIZES, do_not_specialize_on_alignment=_BATCH_POINTERS)
def score_keys_kernel(
    queries_ptr: tl.tensor,  # [T, NUM_HEADS, HEAD_DIM]
    head_weights_ptr: tl.tensor,  # [T, NUM_HEADS]
    cache_ptr: tl.tensor,
    scores_ptr: tl.tensor,  # int32 [tokens of this slice, max_keys]
    cache_positions_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    first_token: tl.tensor,
    num_sequences: tl.tensor,
    max_keys: tl.tensor,
    table_sequence_stride: tl.tensor,
    table_page_stride: tl.tensor,
    TOP_K: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DOT_DTYPE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (tokens of this slice, programs that share a token's keys)."""
    wait_for_previous_kernel(USE_PDL)
    token = first_token + tl.program_id(0)
    num_keys = tl.load(cache_positions_ptr + token).to(tl.int32) + 1
    if num_keys <= TOP_K:
        return
    table_row_ptr = page_table_ptr + _sequence_of(token, query_start_loc_ptr, num_sequences) * table_sequence_stride
    heads = token.to(tl.int64) * NUM_HEADS + tl.minimum(tl.arange(0, BLOCK_H), NUM_HEADS - 1)
    q = load_rows(queries_ptr + heads * HEAD_DIM, BLOCK_D, HEAD_DIM, DOT_DTYPE)
    weights = tl.load(head_weights_ptr + heads, tl.arange(0, BLOCK_H) < NUM_HEADS, 0.0)
    for first in range(tl.program_id(1) * _KEYS_PER_SCORE_STEP, num_keys, tl.num_programs(1) * _KEYS_PER_SCORE_STEP):
        keys = first + tl.arange(0, _KEYS_PER_SCORE_STEP)
        slots = _slots_of(tl.minimum(keys, num_keys - 1), table_row_ptr, table_page_stride)
        k = load_rows(cache_ptr + slots * HEAD_DIM, BLOCK_D, HEAD_DIM, DOT_DTYPE)
        products = tl.dot(k, tl.trans(q), input_precision="ieee")
        scores = tl.sum(tl.maximum(products, 0.0) * weights[None, :], 1)
        bits = tl.where(scores == 0, 0.0, scores).to(tl.int32, bitcast=True)  # -0 would sort below +0
        sortable = bits ^ ((bits >> 31) | -(1 << 31))
        tl.store(scores_ptr + tl.program_id(0) * max_keys + keys, sortable, keys < num_keys)


@triton.jit
def _load_scores(row_ptr: tl.tensor, keys: tl.tensor, num_keys: tl.tensor) -> tl.tensor:
    return tl.load(row_ptr + keys, keys < num_keys, 0).to(tl.uint32, bitcast=True)


@triton.jit(do_not_specialize=_BATCH_SIZES, do_not_specialize_on_alignment=_BATCH_POINTERS)
def select_keys_kernel(
    out_ptr: tl.tensor,  # [T, TOP_K]
    scores_ptr: tl.tensor,
    cache_positions_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    first_token: tl.tensor,
    num_sequences: tl.tensor,
    max_keys: tl.tensor,
    table_sequence_stride: tl.tensor,
    table_page_stride: tl.tensor,
    TOP_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (tokens of this slice). A token with no more than TOP_K keys has no scores, so they all tie."""
    wait_for_previous_kernel(USE_PDL)
    token = first_token + tl.program_id(0)
    num_keys = tl.load(cache_positions_ptr + token).to(tl.int32) + 1
    num_scores = tl.where(num_keys > TOP_K, num_keys, 0)
    row_ptr = scores_ptr + tl.program_id(0) * max_keys
    bins = tl.arange(0, _NUM_BINS)
    cutoff = tl.zeros((), tl.uint32)  # the leading bytes of the lowest score that is selected
    num_ties_left = tl.full((), TOP_K, tl.int32)  # to select among the scores that start with those bytes
    for shift in tl.static_range(24, -8, -8):
        counts = tl.zeros((_NUM_BINS,), tl.int32)
        for first in range(0, num_scores, _KEYS_PER_SELECT_STEP):
            keys = first + tl.arange(0, _KEYS_PER_SELECT_STEP)
            leading = _load_scores(row_ptr, keys, num_scores) >> shift
            is_tied = (leading >> 8 == cutoff) & (keys < num_scores)
            counts += tl.histogram((leading & 0xFF).to(tl.int32), _NUM_BINS, is_tied)
        byte = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= num_ties_left, bins, 0), 0)
        num_ties_left -= tl.sum(tl.where(bins > byte, counts, 0), 0)
        cutoff = cutoff << 8 | byte.to(tl.uint32)

    table_row_ptr = page_table_ptr + _sequence_of(token, query_start_loc_ptr, num_sequences) * table_sequence_stride
    num_selected = 0
    for first in range(0, num_keys, _KEYS_PER_SELECT_STEP):
        keys = first + tl.arange(0, _KEYS_PER_SELECT_STEP)
        scores = _load_scores(row_ptr, keys, num_scores)
        ties = ((scores == cutoff) & (keys < num_keys)).to(tl.int32)
        is_selected = (scores > cutoff) | ((ties > 0) & (tl.cumsum(ties, 0) <= num_ties_left))
        columns = num_selected + tl.cumsum(is_selected.to(tl.int32), 0) - 1
        slots = _slots_of(tl.minimum(keys, num_keys - 1), table_row_ptr, table_page_stride)
        tl.store(out_ptr + token.to(tl.int64) * TOP_K + columns, slots, is_selected)
        num_selected += tl.sum(is_selected.to(tl.int32), 0)
        num_ties_left -= tl.sum(ties, 0)


def select_keys(
    launcher: Launcher, queries: Tensor, head_weights: Tensor, metadata: AttentionMetadata, cache: KVCache, top_k: int
) -> Tensor:
    num_tokens, num_heads = head_weights.shape
    page_table = metadata.page_table
    max_keys = page_table.shape[1] * PAGE_SIZE
    slice_tokens = min(max(MAX_SCRATCH_BYTES // (max_keys * torch.int32.itemsize), 1), num_tokens)
    scores = launcher.empty(slice_tokens, max_keys, dtype=torch.int32)
    out = launcher.empty(num_tokens, top_k, dtype=torch.int64)
    inputs = (queries.contiguous(), head_weights.contiguous(), fp8_as_bytes(cache.keys))
    for first in range(0, num_tokens, slice_tokens):
        count = min(num_tokens - first, slice_tokens)
        num_splits = triton.cdiv(_PROGRAMS_PER_SM * launcher.tiles.limits.num_sms, count)
        batch = (metadata.cache_positions, metadata.query_start_loc, page_table, first, len(page_table), max_keys)
        launcher.run(
            "indexer",
            score_keys_kernel,
            (count, _INTERPRETED_SPLITS if launcher.interpreted else num_splits),
            *inputs,
            scores,
            *batch,
            *page_table.stride(),
            TOP_K=top_k,
            NUM_HEADS=num_heads,
            HEAD_DIM=cache.head_dim,
            BLOCK_H=block_size_for(num_heads),
            BLOCK_D=block_size_for(cache.head_dim),
            DOT_DTYPE=TRITON_DTYPES[launcher.dtype],
            **no_spill_options(4),
        )
        options = no_spill_options(8)
        launcher.run(
            "indexer", select_keys_kernel, (count,), out, scores, *batch, *page_table.stride(), TOP_K=top_k, **options
        )
    return out
