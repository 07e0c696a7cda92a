"""The kernel of paged causal attention: one split-KV algorithm for prefill, decode and the verification of drafts.

Keys are cut into chunks at fixed positions, and chunk c belongs to split c % NUM_KV_SPLITS. With 4 splits, split 1
takes keys 128-255, 640-767 and so on. Each split runs its own online softmax, giving a part for `attention_merge.py`.
So a long context fills the GPU, the grid doesn't depend on the context length (which a CUDA graph requires), and a
row's bits don't depend on its batch.

A row is one (token, query head) combination. The query heads that share a KV head are processed together, so for
each KV head, row = token * QUERIES_PER_KV + the query head's index in its group. A tile of rows, such as a stream's
drafts, reads each key once.
"""

import triton
import triton.language as tl

from raydec_kernels.gpu.attention_merge import LOG2_E, NO_KEYS, apply_sinks, fold, log_sum_exp_ptrs
from raydec_kernels.gpu.elementwise import from_fp8
from raydec_kernels.gpu.pdl import wait_for_previous_kernel

KEYS_PER_CHUNK = tl.constexpr(128)
_SEQUENCES_PER_SEARCH_STEP = tl.constexpr(128)  # while a program looks for the sequence that its tile belongs to


@triton.jit
def _find_tile(
    tile: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    num_sequences: tl.tensor,
    first_token: tl.tensor,
    num_tokens: tl.tensor,
    QUERIES_PER_KV: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's sequence, its first row and the end of the sequence's rows. Rows count from `first_token`.

    A tile never spans two sequences. Sequence s starts at tile (its first row // BLOCK_M + s), which leaves room for
    one partial tile per sequence. With BLOCK_M = 16, sequences of 20 and 4 rows get tiles 0-1 and 2.
    """
    sequence = -1
    first_row = 0
    end_row = num_tokens * QUERIES_PER_KV
    for first in range(0, num_sequences + 1, _SEQUENCES_PER_SEARCH_STEP):
        sequences = first + tl.arange(0, _SEQUENCES_PER_SEARCH_STEP)
        tokens = tl.load(query_start_loc_ptr + tl.minimum(sequences, num_sequences)).to(tl.int32) - first_token
        rows = tl.minimum(tl.maximum(tokens, 0), num_tokens) * QUERIES_PER_KV
        has_started = (rows // BLOCK_M + sequences <= tile) & (sequences < num_sequences)
        sequence += tl.sum(has_started.to(tl.int32), 0)
        first_row = tl.maximum(first_row, tl.max(tl.where(has_started, rows, 0), 0))
        end_row = tl.minimum(end_row, tl.min(tl.where(has_started, end_row, rows), 0))
    return sequence, first_row + (tile - sequence - first_row // BLOCK_M) * BLOCK_M, end_row


@triton.jit
def load_rows(row_ptrs: tl.tensor, BLOCK: tl.constexpr, WIDTH: tl.constexpr, DOT_DTYPE: tl.constexpr) -> tl.tensor:
    """Loads queries, keys or values as [rows, BLOCK], with zeros past WIDTH."""
    columns = tl.arange(0, BLOCK)[None, :]
    ptrs = row_ptrs[:, None] + columns
    block = tl.load(ptrs) if WIDTH == BLOCK else tl.load(ptrs, columns < WIDTH, 0)
    if block.dtype == tl.uint8:
        block = from_fp8(block)
    return block.to(DOT_DTYPE)


@triton.jit
def _load_blocks(row_ptrs: tl.tensor, BLOCK: tl.constexpr, WIDTH: tl.constexpr, DOT_DTYPE: tl.constexpr) -> tl.tuple:
    """Loads rows of WIDTH elements, as a tuple of blocks of BLOCK columns."""
    blocks: tl.tuple = ()
    for first in tl.static_range(0, WIDTH, BLOCK):
        blocks += (load_rows(row_ptrs + first, BLOCK, WIDTH - first, DOT_DTYPE),)
    return blocks


@triton.jit
def _accumulate(acc: tl.tuple, rescale: tl.tensor, probs: tl.tensor, values: tl.tuple) -> tl.tuple:
    """Adds one block of keys to the output. If that is in several blocks, each is kept transposed, as [BLOCK_D, rows].

    Blackwell's tensor memory has 128 lanes, so blocks of 64 rows would leave half of it unused, and not fit.
    """
    if len(acc) == 1:
        updated: tl.tuple = (tl.dot(probs, values[0], acc[0] * rescale[:, None], input_precision="ieee"),)
    else:
        updated = ()
        for d in tl.static_range(len(acc)):
            updated += (
                tl.dot(tl.trans(values[d]), tl.trans(probs), acc[d] * rescale[None, :], input_precision="ieee"),
            )
    return updated


@triton.jit(
    do_not_specialize=[
        "first_token",
        "num_tokens",
        "num_sequences",
        "page_table_width",
        "table_sequence_stride",
        "table_page_stride",
        "rank",
    ],
    do_not_specialize_on_alignment=["cache_positions_ptr", "query_start_loc_ptr", "page_table_ptr"],
)
def split_kv_attention_kernel(
    queries_ptr: tl.tensor,  # [NUM_RANKS, num_tokens, heads, ROPE_DIM + WIDTH]
    cache_positions_ptr: tl.tensor,  # [T]
    query_start_loc_ptr: tl.tensor,  # [S + 1]
    page_table_ptr: tl.tensor,  # [S, page_table_width]
    key_cache_ptr: tl.tensor,
    value_cache_ptr: tl.tensor,  # None for MLA, where the keys after their first ROPE_DIM elements are the values
    sinks_ptr: tl.tensor,  # [heads], or None; only for a final output
    out_ptr: tl.tensor,  # [parts, queries, ROW_SIZE]
    lse_ptr: tl.tensor,  # None if there is one split, whose part is the final output
    first_token: tl.tensor,  # the launch covers this slice of the batch
    num_tokens: tl.tensor,
    num_sequences: tl.tensor,
    page_table_width: tl.tensor,
    table_sequence_stride: tl.tensor,
    table_page_stride: tl.tensor,
    rank: tl.tensor,
    scale: tl.tensor,
    QUERIES_PER_KV: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    NUM_RANKS: tl.constexpr,  # that the cache is split over
    KEYS_PER_PAGE: tl.constexpr,  # on this rank
    ROPE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    NUM_KV_SPLITS: tl.constexpr,
    SPLITS_PER_PROGRAM: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_D: tl.constexpr,  # a wide head is taken in blocks of this many columns, so that one block fits in registers
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DOT_DTYPE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Computes one part of one tile of rows. The grid is (parts, KV heads or the ranks that sent queries, row tiles).

    A part is one split, or the fold of a group of SPLITS_PER_PROGRAM. Tiles are the grid's slowest axis, so that the
    empty ones of padding sequences start last.
    """
    wait_for_previous_kernel(USE_PDL)
    NUM_PARTS: tl.constexpr = NUM_KV_SPLITS // SPLITS_PER_PROGRAM
    NUM_HEADS: tl.constexpr = NUM_KV_HEADS * QUERIES_PER_KV
    HEAD_DIM: tl.constexpr = ROPE_DIM + WIDTH
    BLOCKS_PER_CHUNK: tl.constexpr = KEYS_PER_CHUNK // BLOCK_N
    NUM_D: tl.constexpr = (WIDTH + BLOCK_D - 1) // BLOCK_D
    part = tl.program_id(0)
    kv_head = tl.program_id(1) % NUM_KV_HEADS
    source_rank = tl.program_id(1) // NUM_KV_HEADS
    sequence, tile_start, end_row = _find_tile(
        tl.program_id(2), query_start_loc_ptr, num_sequences, first_token, num_tokens, QUERIES_PER_KV, BLOCK_M
    )
    if tile_start >= end_row:
        return
    row_mask = tile_start + tl.arange(0, BLOCK_M) < end_row
    rows = tl.minimum(tile_start + tl.arange(0, BLOCK_M), end_row - 1)
    heads = kv_head * QUERIES_PER_KV + rows % QUERIES_PER_KV
    query_ids = (source_rank * num_tokens + rows // QUERIES_PER_KV) * NUM_HEADS + heads
    out_rows = part * NUM_RANKS * num_tokens * NUM_HEADS + query_ids  # a slice is small enough for 32-bit offsets

    # Keys are numbered among this rank's own. Each row sees those before its `end_keys`.
    positions = tl.load(cache_positions_ptr + first_token + rows // QUERIES_PER_KV).to(tl.int32)
    end_keys = (positions - rank + NUM_RANKS) // NUM_RANKS
    first_key = 0
    end_key = tl.max(end_keys, 0)
    if WINDOW > 0:
        first_key = tl.maximum(tl.min(end_keys, 0) - WINDOW, 0)
    oldest_chunk = first_key // KEYS_PER_CHUNK
    end_chunk = tl.cdiv(end_key, KEYS_PER_CHUNK)
    part_lse = tl.full((BLOCK_M,), NO_KEYS, tl.float32)
    if lse_ptr is not None:
        lse_ptrs = log_sum_exp_ptrs(lse_ptr, out_ptr, out_rows, ROW_SIZE)
        if part >= end_chunk:  # the context is too short to reach this part
            tl.store(lse_ptrs, part_lse, row_mask)
            return
    table_row_ptr = page_table_ptr + sequence.to(tl.int64) * table_sequence_stride

    query_ptrs = queries_ptr + query_ids * HEAD_DIM
    q = _load_blocks(query_ptrs + ROPE_DIM, BLOCK_D, WIDTH, DOT_DTYPE)
    if ROPE_DIM > 0:  # loaded separately, so that an MLA head of 64 + 512 isn't padded to 1024
        q_rope = load_rows(query_ptrs, BLOCK_ROPE, ROPE_DIM, DOT_DTYPE)

    # Hoisting the addresses of the output out of this loop would leave the inner one short of registers.
    for index in tl.range(SPLITS_PER_PROGRAM, disable_licm=True):
        # The split's chunks are first_chunk, first_chunk + NUM_KV_SPLITS, and so on.
        split = part + index * NUM_PARTS
        first_chunk = oldest_chunk + (split + NUM_KV_SPLITS - oldest_chunk % NUM_KV_SPLITS) % NUM_KV_SPLITS
        if first_chunk < end_chunk:
            max_score = tl.full((BLOCK_M,), NO_KEYS, tl.float32)
            exp_sum = tl.zeros((BLOCK_M,), tl.float32)
            acc: tl.tuple = ()
            for _ in tl.static_range(NUM_D):
                acc += (tl.zeros((BLOCK_M, BLOCK_D) if NUM_D == 1 else (BLOCK_D, BLOCK_M), tl.float32),)
            for block in range(tl.cdiv(end_chunk - first_chunk, NUM_KV_SPLITS) * BLOCKS_PER_CHUNK):
                skipped_keys = (first_chunk + block // BLOCKS_PER_CHUNK * (NUM_KV_SPLITS - 1)) * KEYS_PER_CHUNK
                keys = skipped_keys + block * BLOCK_N + tl.arange(0, BLOCK_N)
                # A key that no row sees is read as the nearest one that some row does, so the loads need no mask.
                loaded = tl.minimum(tl.maximum(keys, first_key) if WINDOW > 0 else keys, end_key - 1).to(tl.uint32)
                table_columns = (loaded // KEYS_PER_PAGE).to(tl.int32)
                if WINDOW > 0:  # the page table is a ring buffer
                    table_columns %= page_table_width
                pages = tl.load(table_row_ptr + table_columns * table_page_stride).to(tl.uint32)
                entries = (pages * NUM_KV_HEADS + kv_head) * KEYS_PER_PAGE + loaded % KEYS_PER_PAGE
                offsets = entries.to(tl.int64) * HEAD_DIM
                k = _load_blocks(key_cache_ptr + offsets + ROPE_DIM, BLOCK_D, WIDTH, DOT_DTYPE)
                scores = tl.dot(q[0], tl.trans(k[0]), input_precision="ieee")
                for d in tl.static_range(1, NUM_D):
                    scores = tl.dot(q[d], tl.trans(k[d]), scores, input_precision="ieee")
                if ROPE_DIM > 0:
                    k_rope = load_rows(key_cache_ptr + offsets, BLOCK_ROPE, ROPE_DIM, DOT_DTYPE)
                    scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
                visible = keys[None, :] < end_keys[:, None]
                if WINDOW > 0:
                    visible &= keys[None, :] >= end_keys[:, None] - WINDOW
                scores = tl.where(visible, scores * (scale * LOG2_E), float("-inf"))
                new_max = tl.maximum(max_score, tl.max(scores, 1))
                rescale = tl.exp2(max_score - new_max)
                probs = tl.exp2(scores - new_max[:, None])
                max_score = new_max
                exp_sum = exp_sum * rescale + tl.sum(probs, 1)
                v = k
                if value_cache_ptr is not None:
                    v = _load_blocks(value_cache_ptr + offsets, BLOCK_D, WIDTH, DOT_DTYPE)
                acc = _accumulate(acc, rescale, probs.to(DOT_DTYPE), v)

            exp_sum = tl.where(exp_sum > 0, exp_sum, 1.0)  # a row without keys then gives zeros and NO_KEYS
            lse = (max_score + tl.log2(exp_sum))[:, None]
            folded_lse = lse
            for d in tl.static_range(NUM_D):
                values = (acc[d] if NUM_D == 1 else tl.trans(acc[d])) * (1.0 / exp_sum)[:, None]
                if sinks_ptr is not None:
                    values = apply_sinks(values, lse, tl.load(sinks_ptr + heads)[:, None])
                values = values.to(out_ptr.dtype.element_ty)
                columns = d * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
                out_ptrs = out_ptr + out_rows[:, None] * ROW_SIZE + columns
                out_mask = row_mask[:, None] & (columns < WIDTH)
                if SPLITS_PER_PROGRAM > 1:
                    # The fold so far waits in the output, as a second accumulator wouldn't fit in registers. The
                    # barriers order one thread's access to an element before another thread's.
                    tl.debug_barrier()
                    folded = tl.load(out_ptrs, out_mask & (part_lse > NO_KEYS)[:, None], 0.0)
                    values, folded_lse = fold(folded, part_lse[:, None], values, lse)
                    tl.debug_barrier()
                tl.store(out_ptrs, values, out_mask)
            part_lse = tl.reshape(folded_lse, (BLOCK_M,))
    if lse_ptr is not None:
        tl.store(lse_ptrs, part_lse, row_mask)
