"""Paged causal attention, with one algorithm for prefill, decode and the verification of drafts.

As in FlashAttention, an online softmax passes over the keys in blocks. Blocks start at fixed multiples of BLOCK_N, and
a masked key gets a weight of exactly 0, so a row's bits don't depend on which other rows share its task.

A row is one (token, query head) combination. The query heads that share a KV head are processed together, so for
each KV head, row = token * queries_per_kv + the query head's index in its group. With 4 queries per KV head, row 9 of
KV head 1 is token 2, query head 5. `rope.py` gives the cache's memory order.
"""

import numpy as np

from raydec_kernels.cpu.attention_microkernels import (
    BLOCK_N,
    PAGES_PER_BLOCK,
    pv_microkernel,
    qk_microkernel,
)
from raydec_kernels.cpu.isa import ATTENTION_TILE_ROWS
from raydec_kernels.cpu.jit import helper, inline_helper, kernel
from raydec_kernels.cpu.memory import BF16_BYTES, F32_BYTES, I64_BYTES, as_f32, as_i64, stack_alloc
from raydec_kernels.cpu.simd import (
    VEC_SIZE,
    drop_first,
    exp,
    first_lane,
    keep_first,
    load,
    load_bfloat16,
    load_fp8,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from raydec_kernels.cpu.threads import parallel_for
from raydec_kernels.interface import PAGE_SIZE

MAX_HEAD_DIM = 640  # limited by the buffers on each task's stack
ROW_RANGE_BYTES = 3 * I64_BYTES  # a task's rows are given as (sequence, first row, number of rows)
_MAX_ROWS_PER_TASK = 48  # rows that share one pass over a KV head

# A row's online softmax state is an array of floats, and these are indices into it.
_EXP_SUM = 0  # one vector, whose lanes add up to the softmax's denominator
_MAX_SCORE = VEC_SIZE  # the largest score so far
_RESCALE = VEC_SIZE + 1  # exp(previous maximum - new maximum), for the current block
_ACC = 2 * VEC_SIZE  # [padded_dim] the weighted sum of values
_INITIAL_MAX_SCORE = -3e38  # finite, so that a fully masked block gives zeros instead of NaN

# The sizes of the buffers on a task's stack.
_ROW_ARRAY_BYTES = I64_BYTES * _MAX_ROWS_PER_TASK
_PAGE_ARRAY_BYTES = I64_BYTES * PAGES_PER_BLOCK
_TILE_BYTES = F32_BYTES * ATTENTION_TILE_ROWS * BLOCK_N
_STATES_BYTES = F32_BYTES * _MAX_ROWS_PER_TASK * (_ACC + MAX_HEAD_DIM)
UNPACKED_BLOCK_BYTES = 2 * F32_BYTES * BLOCK_N * MAX_HEAD_DIM


@helper
def _widen_page(page_ptrs: int, page: int, out_ptr: int, padded_dim: int, element_bytes: int) -> None:
    """Converts a bfloat16 or FP8 page to float32 at `out_ptr`, and points `page_ptrs[page]` at the copy."""
    page_ptr = as_i64(page_ptrs)[page]
    for index in range(0, PAGE_SIZE * padded_dim, VEC_SIZE):
        address = page_ptr + element_bytes * index
        store(out_ptr, index, load_bfloat16(address) if element_bytes == BF16_BYTES else load_fp8(address))
    as_i64(page_ptrs)[page] = out_ptr


@helper
def unpack_block(
    key_page_ptrs: int, value_page_ptrs: int, buffer_ptr: int, padded_dim: int, element_bytes: int, latent: bool
) -> None:
    """Converts a block to float32 keys and values, and points the page arrays at them.

    An MLA cache stores only values, so its keys are made by transposing them.
    """
    for page in range(PAGES_PER_BLOCK):
        keys_ptr = buffer_ptr + 2 * page * F32_BYTES * PAGE_SIZE * padded_dim
        if element_bytes != F32_BYTES:
            values_ptr = keys_ptr + F32_BYTES * PAGE_SIZE * padded_dim
            _widen_page(value_page_ptrs, page, values_ptr, padded_dim, element_bytes)
        if latent:
            latents = as_f32(as_i64(value_page_ptrs)[page])
            for index in range(padded_dim):
                for token in range(PAGE_SIZE):
                    as_f32(keys_ptr)[index * PAGE_SIZE + token] = latents[token * padded_dim + index]
            as_i64(key_page_ptrs)[page] = keys_ptr
        else:
            _widen_page(key_page_ptrs, page, keys_ptr, padded_dim, element_bytes)


@helper
def _gather_short_pages(
    page_ptrs: int,
    buffer_ptr: int,
    cache_ptr: int,
    pages_ptr: int,
    block_start: int,
    last_key: int,
    keys_per_page: int,
    padded_dim: int,
    element_bytes: int,
) -> None:
    """Copies a block of a split or sparse MLA cache into whole pages of float32, and points `page_ptrs` at them.

    They go where `unpack_block` keeps values. The sequence's last key is repeated to the block's end.
    """
    for page in range(PAGES_PER_BLOCK):
        out_ptr = buffer_ptr + (2 * page + 1) * F32_BYTES * PAGE_SIZE * padded_dim
        as_i64(page_ptrs)[page] = out_ptr
        for token in range(PAGE_SIZE):
            table_index, offset = divmod(min(block_start + page * PAGE_SIZE + token, last_key), keys_per_page)
            key_ptr = cache_ptr + element_bytes * padded_dim * (as_i64(pages_ptr)[table_index] * keys_per_page + offset)
            for index in range(0, padded_dim, VEC_SIZE):
                address = key_ptr + element_bytes * index
                if element_bytes == F32_BYTES:
                    vector = load(key_ptr, index)
                else:
                    vector = load_bfloat16(address) if element_bytes == BF16_BYTES else load_fp8(address)
                store(out_ptr, token * padded_dim + index, vector)


@inline_helper
def _online_softmax_step(scores_ptr: int, first_key: int, end_key: int, scale: float, state_ptr: int) -> None:
    """Replaces one row's scores [BLOCK_N] with exp(score - running maximum), and updates the row's state.

    Keys outside `first_key` to `end_key` are masked. Both count from the block's start, and may lie outside the block.
    """
    old_max = as_f32(state_ptr)[_MAX_SCORE]
    max_by_lane = splat(old_max)
    has_masked_keys = first_key > 0 or end_key < BLOCK_N
    for page in range(PAGES_PER_BLOCK):
        index = page * PAGE_SIZE
        scores = load(scores_ptr, index) * splat(scale)
        if has_masked_keys:
            scores = drop_first(keep_first(scores, end_key - index, -np.inf), first_key - index, -np.inf)
        store(scores_ptr, index, scores)
        max_by_lane = maximum(max_by_lane, scores)
    new_max = reduce_max(max_by_lane)
    rescale = splat(1.0) if new_max == old_max else exp(splat(old_max - new_max))
    exp_sum = load(state_ptr, _EXP_SUM) * rescale
    for page in range(PAGES_PER_BLOCK):
        probs = exp(load(scores_ptr, page * PAGE_SIZE) - splat(new_max))
        store(scores_ptr, page * PAGE_SIZE, probs)
        exp_sum = exp_sum + probs
    store(state_ptr, _EXP_SUM, exp_sum)
    as_f32(state_ptr)[_MAX_SCORE] = new_max
    as_f32(state_ptr)[_RESCALE] = first_lane(rescale)


@parallel_for
def _attention_task(
    task: int,
    row_ranges_ptr: int,
    queries_ptr: int,
    cache_positions_ptr: int,
    page_table_ptr: int,
    key_cache_ptr: int,
    value_cache_ptr: int,
    sinks_ptr: int,
    out_ptr: int,
    page_table_width: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    padded_dim: int,
    window: int,
    value_offset: int,
    num_ranks: int,
    keys_per_page: int,
    element_bytes: int,  # of the cache: float32, bfloat16 or FP8
    scale: float,
) -> None:
    """Computes attention for one range of one sequence's rows, against one KV head."""
    row_range, kv_head = divmod(task, num_kv_heads)
    sequence = as_i64(row_ranges_ptr)[3 * row_range]
    first_row = as_i64(row_ranges_ptr)[3 * row_range + 1]
    num_rows = as_i64(row_ranges_ptr)[3 * row_range + 2]
    queries_per_kv = num_heads // num_kv_heads
    state_bytes = F32_BYTES * (_ACC + padded_dim)
    query_ptrs = stack_alloc(_ROW_ARRAY_BYTES)
    seq_lens = as_i64(stack_alloc(_ROW_ARRAY_BYTES))  # per row: the number of keys up to and including its own
    prob_ptrs = stack_alloc(_ROW_ARRAY_BYTES)
    key_page_ptrs = stack_alloc(_PAGE_ARRAY_BYTES)
    value_page_ptrs = stack_alloc(_PAGE_ARRAY_BYTES)
    next_key_page_ptrs = stack_alloc(_PAGE_ARRAY_BYTES)  # the next block's, for prefetching
    next_value_page_ptrs = stack_alloc(_PAGE_ARRAY_BYTES)
    scores_ptr = stack_alloc(_TILE_BYTES)
    states_ptr = stack_alloc(_STATES_BYTES)
    unpacked_ptr = stack_alloc(UNPACKED_BLOCK_BYTES)

    for row in range(num_rows):
        token, head_in_group = divmod(first_row + row, queries_per_kv)
        head = kv_head * queries_per_kv + head_in_group
        state_ptr = states_ptr + row * state_bytes
        as_i64(query_ptrs)[row] = queries_ptr + F32_BYTES * (token * num_heads + head) * head_dim
        as_i64(prob_ptrs)[row] = scores_ptr + F32_BYTES * row * BLOCK_N
        seq_lens[row] = as_i64(cache_positions_ptr)[token] + 1
        for index in range(0, _ACC + padded_dim, VEC_SIZE):
            store(state_ptr, index, splat(0.0))
        as_f32(state_ptr)[_MAX_SCORE] = _INITIAL_MAX_SCORE
        if sinks_ptr:  # start as if one key had been seen, with the sink's score and a value of zero
            as_f32(state_ptr)[_MAX_SCORE] = as_f32(sinks_ptr)[head]
            as_f32(state_ptr)[_EXP_SUM] = 1

    pages_ptr = page_table_ptr + I64_BYTES * sequence * page_table_width
    pages = as_i64(pages_ptr)
    last_page = (seq_lens[num_rows - 1] - 1) // PAGE_SIZE
    page_bytes = element_bytes * PAGE_SIZE * padded_dim
    num_tiles = (num_rows + ATTENTION_TILE_ROWS - 1) // ATTENTION_TILE_ROWS
    # A lone tile widens the cache's values as it reads them. Several tiles share one widened copy of each block.
    latent = key_cache_ptr == value_cache_ptr
    unpacks = latent or (element_bytes != F32_BYTES and num_tiles > 1)
    read_bytes = F32_BYTES if unpacks else element_bytes
    max_visible = window if window else seq_lens[num_rows - 1]
    first_block_start = max(seq_lens[0] - max_visible, 0) // BLOCK_N * BLOCK_N
    for block_start in range(first_block_start, seq_lens[num_rows - 1], BLOCK_N):
        for index in range(PAGES_PER_BLOCK):  # past the sequence's end, its last page is repeated, and masked
            page = min(block_start // PAGE_SIZE + index, last_page)
            next_page = min(page + PAGES_PER_BLOCK, last_page)
            if next_page >= page_table_width:  # the page table is a ring buffer
                page = page % page_table_width
                next_page = next_page % page_table_width
            page_offset = (pages[page] * num_kv_heads + kv_head) * page_bytes
            as_i64(key_page_ptrs)[index] = key_cache_ptr + page_offset
            as_i64(value_page_ptrs)[index] = value_cache_ptr + page_offset
            as_i64(next_key_page_ptrs)[index] = key_cache_ptr + (pages[next_page] * num_kv_heads + kv_head) * page_bytes
            as_i64(next_value_page_ptrs)[index] = as_i64(next_key_page_ptrs)[index] - key_cache_ptr + value_cache_ptr
        block_bytes = element_bytes
        if (
            keys_per_page < PAGE_SIZE
        ):  # the pointers above assume whole pages, and are then only prefetched, which can't fault
            short_pages = (pages_ptr, block_start, seq_lens[num_rows - 1] - 1, keys_per_page)
            _gather_short_pages(value_page_ptrs, unpacked_ptr, value_cache_ptr, *short_pages, padded_dim, element_bytes)
            block_bytes = F32_BYTES
        if unpacks:
            unpack_block(key_page_ptrs, value_page_ptrs, unpacked_ptr, padded_dim, block_bytes, latent)
        for tile in range(num_tiles):
            tile_start = num_rows * tile // num_tiles
            tile_rows = num_rows * (tile + 1) // num_tiles - tile_start
            # The keys of this block that any of the tile's rows can see.
            first_key = max(seq_lens[tile_start] - max_visible - block_start, 0)
            end_key = min(seq_lens[tile_start + tile_rows - 1] - block_start, BLOCK_N)
            if end_key <= first_key:
                continue
            queries = query_ptrs + I64_BYTES * tile_start
            num_pages = (end_key + PAGE_SIZE - 1) // PAGE_SIZE
            keys = (key_page_ptrs, num_pages, head_dim)
            arguments = (queries, *keys, scores_ptr, next_key_page_ptrs, element_bytes)
            qk_microkernel(read_bytes, tile == 0, tile_rows, arguments)
            for row in range(tile_rows):
                row_end_key = seq_lens[tile_start + row] - block_start
                row_scores_ptr = scores_ptr + F32_BYTES * row * BLOCK_N
                state_ptr = states_ptr + (tile_start + row) * state_bytes
                _online_softmax_step(row_scores_ptr, row_end_key - max_visible, row_end_key, scale, state_ptr)
            state_ptr = states_ptr + tile_start * state_bytes
            values = (value_page_ptrs, first_key, end_key, padded_dim)
            states = (state_ptr + F32_BYTES * _ACC, state_ptr + F32_BYTES * _RESCALE, state_bytes)
            pv_arguments = (prob_ptrs, *values, *states, next_value_page_ptrs, element_bytes)
            pv_microkernel(read_bytes, tile == 0, tile_rows, pv_arguments)

    width = head_dim - value_offset
    out_row_bytes = F32_BYTES * (width + 1 if num_ranks > 1 else width)
    for row in range(num_rows):
        state_ptr = states_ptr + row * state_bytes
        out = as_f32(out_ptr + (as_i64(query_ptrs)[row] - queries_ptr) // (F32_BYTES * head_dim) * out_row_bytes)
        exp_sum = reduce_sum(load(state_ptr, _EXP_SUM))
        if num_ranks > 1:
            if seq_lens[row] == 0:  # this rank has none of the row's keys, and its output is zeros
                exp_sum = np.float32(1)
            out[width] = as_f32(state_ptr)[_MAX_SCORE] + np.log(exp_sum)
        for index in range(width):
            out[index] = as_f32(state_ptr)[_ACC + value_offset + index] / exp_sum


@kernel
def attend(
    pool_ptr: int,
    scratch_ptr: int,  # room for T * num_heads row ranges
    queries_ptr: int,  # [T, num_heads, head_dim]
    cache_positions_ptr: int,  # [T] each token's last key, among this rank's
    query_start_loc_ptr: int,  # [S + 1]
    page_table_ptr: int,  # [S, page_table_width]
    key_cache_ptr: int,
    value_cache_ptr: int,  # equal to key_cache_ptr for MLA
    sinks_ptr: int,  # [num_heads], or 0
    out_ptr: int,  # [T, num_heads, head_dim - value_offset]
    num_threads: int,
    num_sequences: int,
    page_table_width: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    padded_dim: int,
    window: int,
    value_offset: int,
    num_ranks: int,  # that the cache is split over; with more than 1, each output row ends in its log-sum-exp
    keys_per_page: int,  # fewer than PAGE_SIZE only in an MLA cache
    element_bytes: int,  # of the cache: float32, bfloat16 or FP8
    scale: float,
) -> None:
    """Cuts each sequence's rows into ranges, and runs one task per range and KV head."""
    query_start_loc = as_i64(query_start_loc_ptr)
    num_ranges = 0
    queries_per_kv = num_heads // num_kv_heads
    # A small batch gets shorter ranges, so that every thread has a task.
    rows_per_thread = (query_start_loc[num_sequences] * num_heads + num_threads - 1) // num_threads
    rows_per_task = min(rows_per_thread, _MAX_ROWS_PER_TASK)
    for sequence in range(num_sequences):
        end_row = query_start_loc[sequence + 1] * queries_per_kv
        for first_row in range(query_start_loc[sequence] * queries_per_kv, end_row, rows_per_task):
            row_range = as_i64(scratch_ptr + ROW_RANGE_BYTES * num_ranges)
            row_range[0] = sequence
            row_range[1] = first_row
            row_range[2] = min(rows_per_task, end_row - first_row)
            num_ranges += 1
    batch = (scratch_ptr, queries_ptr, cache_positions_ptr, page_table_ptr)
    tensors = (key_cache_ptr, value_cache_ptr, sinks_ptr, out_ptr)
    sizes = (page_table_width, num_heads, num_kv_heads, head_dim, padded_dim)
    options = (window, value_offset, num_ranks, keys_per_page, element_bytes, scale)
    _attention_task(pool_ptr, num_ranges * num_kv_heads, batch + tensors + sizes + options)
