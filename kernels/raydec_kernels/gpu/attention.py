"""Paged causal attention, with one split-KV algorithm for prefill, decode and the verification of drafts.

Keys are cut into chunks at fixed positions, and chunk c belongs to split c % NUM_KV_SPLITS. With 4 splits, split 1
takes keys 128-255, 640-767 and so on. Each split runs an online softmax in its own program, and a second kernel merges
the splits in order. So a long context fills the GPU, the grid doesn't depend on the context length (which a CUDA graph
requires), and a row's bits don't depend on its batch.

A row is one (token, query head) combination. The query heads that share a KV head are processed together, so for
each KV head, row = token * QUERIES_PER_KV + the query head's index in its group.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from raydec_kernels.gpu.elementwise import from_fp8
from raydec_kernels.gpu.kv_cache import TL_PAGE_SIZE
from raydec_kernels.gpu.launcher import TRITON_DTYPES, Launcher, block_size_for, fp8_as_bytes, no_spill_options
from raydec_kernels.gpu.pdl import wait_for_previous_kernel
from raydec_kernels.interface import AttentionMetadata, KVCache

_KEYS_PER_CHUNK = tl.constexpr(128)
_SEQUENCES_PER_SEARCH_STEP = tl.constexpr(128)  # while a program looks for the sequence that its tile belongs to
_INITIAL_MAX_SCORE = tl.constexpr(-3e38)  # finite, so that a fully masked block gives zeros instead of NaN
# One token gets about one program per _SMS_PER_PROGRAM SMs, within these limits on the number of splits.
_SMS_PER_PROGRAM = 2
_MIN_KV_SPLITS = 8
_MAX_KV_SPLITS = 64
_MAX_INTERPRETED_KV_SPLITS = 2  # the interpreter runs one program at a time, so more would only be slower
_MERGE_BLOCK_D = 128  # elements of a head per program of the merge


@triton.jit
def _load_kv(
    cache_ptr: tl.tensor,
    key_offsets: tl.tensor,
    key_mask: tl.tensor,
    dims: tl.tensor,
    END_DIM: tl.constexpr,
    DOT_DTYPE: tl.constexpr,
) -> tl.tensor:
    """Loads a block of keys or values as [keys, dims], with zeros where it is masked."""
    ptrs = cache_ptr + key_offsets[:, None] + dims[None, :]
    block = tl.load(ptrs, key_mask[:, None] & (dims < END_DIM)[None, :], 0)
    if cache_ptr.dtype.element_ty == tl.uint8:
        block = from_fp8(block)
    return block.to(DOT_DTYPE)


@triton.jit(
    do_not_specialize=["num_sequences", "page_table_width", "table_sequence_stride", "table_page_stride"],
    do_not_specialize_on_alignment=["cache_positions_ptr", "query_start_loc_ptr", "page_table_ptr"],
)
def split_kv_attention_kernel(
    queries_ptr: tl.tensor,  # [T * heads, HEAD_DIM]
    cache_positions_ptr: tl.tensor,  # [T]
    query_start_loc_ptr: tl.tensor,  # [S + 1]
    page_table_ptr: tl.tensor,  # [S, page_table_width]
    key_cache_ptr: tl.tensor,
    value_cache_ptr: tl.tensor,  # None for MLA, where the keys are also the values
    acc_ptr: tl.tensor,  # output [T * heads, NUM_KV_SPLITS, HEAD_DIM] the unnormalised sum of values
    max_score_ptr: tl.tensor,  # output [T * heads, NUM_KV_SPLITS]
    exp_sum_ptr: tl.tensor,  # output [T * heads, NUM_KV_SPLITS]
    num_sequences: tl.tensor,
    page_table_width: tl.tensor,
    table_sequence_stride: tl.tensor,
    table_page_stride: tl.tensor,
    scale: tl.tensor,
    QUERIES_PER_KV: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    NUM_KV_SPLITS: tl.constexpr,
    PE_DIM: tl.constexpr,
    BLOCK_DPE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DOT_DTYPE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Computes one split's partial result for one tile of rows. The grid is (row tiles, KV heads, splits).

    A tile never spans two sequences. Sequence s starts at tile (its first row // BLOCK_M + s), which leaves room for
    one partial tile per sequence. With BLOCK_M = 16, sequences of 20 and 4 rows get tiles 0-1 and 2.

    A head's first PE_DIM elements are loaded separately, so that an MLA latent of 64 + 512 isn't padded to 1024.
    """
    wait_for_previous_kernel(USE_PDL)
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)

    # The tile belongs to the last sequence that starts at or before it.
    sequence = -1
    for first in range(0, num_sequences, _SEQUENCES_PER_SEARCH_STEP):
        sequences = first + tl.arange(0, _SEQUENCES_PER_SEARCH_STEP)
        first_tokens = tl.load(query_start_loc_ptr + sequences, sequences < num_sequences, 0)
        has_started = first_tokens * QUERIES_PER_KV // BLOCK_M + sequences <= tile
        sequence += tl.sum((has_started & (sequences < num_sequences)).to(tl.int32), 0)
    first_row = tl.load(query_start_loc_ptr + sequence) * QUERIES_PER_KV
    end_row = tl.load(query_start_loc_ptr + sequence + 1) * QUERIES_PER_KV
    tile_start = first_row + (tile - sequence - first_row // BLOCK_M) * BLOCK_M
    if tile_start >= end_row:
        return
    row_mask = tile_start + tl.arange(0, BLOCK_M) < end_row
    rows = tl.minimum(tile_start + tl.arange(0, BLOCK_M), end_row - 1)
    query_ids = (rows // QUERIES_PER_KV * NUM_KV_HEADS + kv_head) * QUERIES_PER_KV + rows % QUERIES_PER_KV
    query_positions = tl.load(cache_positions_ptr + rows // QUERIES_PER_KV).to(tl.int32)
    # The keys that any of the tile's rows can see.
    first_key = 0
    end_key = tl.max(query_positions, 0) + 1
    if WINDOW > 0:
        first_key = tl.maximum(tl.min(query_positions, 0) + 1 - WINDOW, 0)

    dims = PE_DIM + tl.arange(0, BLOCK_D)
    pe_dims = tl.arange(0, BLOCK_DPE)
    q_ptrs = queries_ptr + query_ids[:, None] * HEAD_DIM + dims[None, :]
    q = tl.load(q_ptrs, (dims < HEAD_DIM)[None, :], 0.0).to(DOT_DTYPE)
    q_pe_ptrs = queries_ptr + query_ids[:, None] * HEAD_DIM + pe_dims[None, :]
    q_pe = tl.load(q_pe_ptrs, (pe_dims < PE_DIM)[None, :], 0.0).to(DOT_DTYPE)
    max_score = tl.full((BLOCK_M,), _INITIAL_MAX_SCORE, tl.float32)
    exp_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    acc_pe = tl.zeros((BLOCK_M, BLOCK_DPE), tl.float32)

    # The loop visits the blocks of this split's chunks: first_chunk, first_chunk + NUM_KV_SPLITS, and so on.
    oldest_chunk = first_key // _KEYS_PER_CHUNK
    first_chunk = oldest_chunk + (split + NUM_KV_SPLITS - oldest_chunk % NUM_KV_SPLITS) % NUM_KV_SPLITS
    num_chunks = tl.cdiv(tl.maximum(tl.cdiv(end_key, _KEYS_PER_CHUNK) - first_chunk, 0), NUM_KV_SPLITS)
    BLOCKS_PER_CHUNK: tl.constexpr = _KEYS_PER_CHUNK // BLOCK_N
    for block in range(num_chunks * BLOCKS_PER_CHUNK):
        skipped_keys = (first_chunk + block // BLOCKS_PER_CHUNK * (NUM_KV_SPLITS - 1)) * _KEYS_PER_CHUNK
        key_positions = skipped_keys + block * BLOCK_N + tl.arange(0, BLOCK_N)
        key_mask = (key_positions >= first_key) & (key_positions < end_key)
        table_row_ptr = page_table_ptr + sequence * table_sequence_stride
        table_columns = key_positions // TL_PAGE_SIZE % page_table_width  # the page table may be a ring buffer
        pages = tl.load(table_row_ptr + table_columns * table_page_stride, key_mask, 0)
        key_offsets = ((pages * NUM_KV_HEADS + kv_head) * TL_PAGE_SIZE + key_positions % TL_PAGE_SIZE) * HEAD_DIM
        k = _load_kv(key_cache_ptr, key_offsets, key_mask, dims, HEAD_DIM, DOT_DTYPE)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if PE_DIM > 0:
            k_pe = _load_kv(key_cache_ptr, key_offsets, key_mask, pe_dims, PE_DIM, DOT_DTYPE)
            scores = tl.dot(q_pe, tl.trans(k_pe), scores, input_precision="ieee")
        visible = key_positions[None, :] <= query_positions[:, None]
        if WINDOW > 0:
            visible &= key_positions[None, :] > query_positions[:, None] - WINDOW
        scores = tl.where(visible, scores * scale, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        rescale = tl.exp(max_score - new_max)
        probs = tl.exp(scores - new_max[:, None])
        max_score = new_max
        exp_sum = exp_sum * rescale + tl.sum(probs, 1)
        v = k
        if value_cache_ptr is not None:
            v = _load_kv(value_cache_ptr, key_offsets, key_mask, dims, HEAD_DIM, DOT_DTYPE)
        acc = tl.dot(probs.to(DOT_DTYPE), v, acc * rescale[:, None], input_precision="ieee")
        if PE_DIM > 0:
            acc_pe = tl.dot(probs.to(DOT_DTYPE), k_pe, acc_pe * rescale[:, None], input_precision="ieee")

    out_ids = query_ids * NUM_KV_SPLITS + split
    has_keys = (row_mask & (exp_sum > 0))[:, None]  # the merge doesn't read `acc` for a split without keys
    tl.store(max_score_ptr + out_ids, max_score, row_mask)
    tl.store(exp_sum_ptr + out_ids, exp_sum, row_mask)
    tl.store(acc_ptr + out_ids[:, None] * HEAD_DIM + dims[None, :], acc, has_keys & (dims < HEAD_DIM)[None, :])
    if PE_DIM > 0:
        acc_pe_ptrs = acc_ptr + out_ids[:, None] * HEAD_DIM + pe_dims[None, :]
        tl.store(acc_pe_ptrs, acc_pe, has_keys & (pe_dims < PE_DIM)[None, :])


@triton.jit
def merge_splits_kernel(
    acc_ptr: tl.tensor,
    max_score_ptr: tl.tensor,
    exp_sum_ptr: tl.tensor,
    sinks_ptr: tl.tensor,  # [NUM_HEADS], or None
    out_ptr: tl.tensor,  # [T * NUM_HEADS, HEAD_DIM]
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_KV_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Rescales the splits to a common maximum, sums them and normalises. The grid is (T * NUM_HEADS, blocks of D)."""
    wait_for_previous_kernel(USE_PDL)
    query_id = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    split_ids = query_id * NUM_KV_SPLITS + tl.arange(0, NUM_KV_SPLITS)
    max_scores = tl.load(max_score_ptr + split_ids)
    exp_sums = tl.load(exp_sum_ptr + split_ids)
    overall_max = tl.max(max_scores, 0)
    sink_term = 0.0
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + query_id % NUM_HEADS)
        overall_max = tl.maximum(overall_max, sink)
        sink_term = tl.exp(sink - overall_max)
    rescale = tl.exp(max_scores - overall_max)
    acc_ptrs = acc_ptr + split_ids[:, None] * HEAD_DIM + dims[None, :]
    accs = tl.load(acc_ptrs, (exp_sums > 0)[:, None] & (dims < HEAD_DIM)[None, :], 0.0)
    merged = tl.sum(accs * rescale[:, None], 0) / (tl.sum(exp_sums * rescale, 0) + sink_term)
    tl.store(out_ptr + query_id * HEAD_DIM + dims, merged, dims < HEAD_DIM)


def attend(
    launcher: Launcher,
    queries: Tensor,
    metadata: AttentionMetadata,
    cache: KVCache,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    head_dim = cache.head_dim
    latent = cache.keys is cache.values
    page_table = metadata.page_table
    num_tokens = len(queries)
    num_heads = queries.shape[1] // head_dim
    queries_per_kv = num_heads // cache.num_kv_heads
    pe_dim = head_dim - (1 << (head_dim.bit_length() - 1)) if latent else 0  # the excess over a power of two
    tile = launcher.tiles.attention_tile(head_dim)

    # The number of splits decides the order of the sums, so it must not depend on the batch.
    wanted_splits = launcher.tiles.limits.num_sms // _SMS_PER_PROGRAM // cache.num_kv_heads
    num_splits = next_power_of_2(min(max(wanted_splits, _MIN_KV_SPLITS), _MAX_KV_SPLITS))
    if window:
        num_splits = min(num_splits, next_power_of_2(cdiv(window, _KEYS_PER_CHUNK.value)))
    if launcher.interpreted:
        num_splits = min(num_splits, _MAX_INTERPRETED_KV_SPLITS)

    acc = launcher.empty(num_tokens * num_heads, num_splits, head_dim)
    out = launcher.empty(num_tokens, num_heads * head_dim)
    max_scores = launcher.empty(num_tokens * num_heads, num_splits)
    exp_sums = launcher.empty(num_tokens * num_heads, num_splits)
    num_row_tiles = num_tokens * queries_per_kv // tile.block_m + len(page_table)
    launcher.run(
        "mla" if latent else "attention",
        split_kv_attention_kernel,
        (num_row_tiles, cache.num_kv_heads, num_splits),
        queries.contiguous(),
        metadata.cache_positions,
        metadata.query_start_loc,
        page_table,
        fp8_as_bytes(cache.keys),
        None if latent else fp8_as_bytes(cache.values),
        acc,
        max_scores,
        exp_sums,
        *page_table.shape,
        *page_table.stride(),
        float(scale),
        QUERIES_PER_KV=queries_per_kv,
        NUM_KV_HEADS=cache.num_kv_heads,
        HEAD_DIM=head_dim,
        WINDOW=window,
        NUM_KV_SPLITS=num_splits,
        PE_DIM=pe_dim,
        BLOCK_DPE=block_size_for(pe_dim),
        BLOCK_D=block_size_for(head_dim - pe_dim),
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        DOT_DTYPE=TRITON_DTYPES[launcher.dtype],
        num_stages=tile.num_stages,
        **no_spill_options(tile.num_warps),
    )
    launcher.run(
        "merge",
        merge_splits_kernel,
        (num_tokens * num_heads, cdiv(head_dim, _MERGE_BLOCK_D)),
        acc,
        max_scores,
        exp_sums,
        sinks,
        out,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        NUM_KV_SPLITS=num_splits,
        BLOCK_D=_MERGE_BLOCK_D,
    )
    return out
