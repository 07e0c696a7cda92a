"""The indexer of sparse attention: scores every key that a token sees, and lists the slots of the best.

A score is stored as an int32 that sorts as the float does, so the cutoff can be found exactly, one bit at a time.
"""

import numpy as np

from raydec_kernels.cpu.attention import UNPACKED_BLOCK_BYTES, unpack_block
from raydec_kernels.cpu.attention_microkernels import BLOCK_N, PAGES_PER_BLOCK, qk_microkernel
from raydec_kernels.cpu.isa import ATTENTION_TILE_ROWS
from raydec_kernels.cpu.jit import helper, lazy_kernel
from raydec_kernels.cpu.memory import F32_BYTES, I64_BYTES, as_f32, as_i32, as_i64, stack_alloc
from raydec_kernels.cpu.simd import VEC_SIZE, load, maximum, splat, store
from raydec_kernels.cpu.threads import parallel_for
from raydec_kernels.interface import PAGE_SIZE

MAX_SLICE_TOKENS = 16  # tokens whose scores are in the scratch memory at once
_SLICE_ARRAY_BYTES = I64_BYTES * MAX_SLICE_TOKENS
_PAGE_ARRAY_BYTES = I64_BYTES * PAGES_PER_BLOCK
_ROW_ARRAY_BYTES = I64_BYTES * ATTENTION_TILE_ROWS
_TILE_BYTES = F32_BYTES * ATTENTION_TILE_ROWS * BLOCK_N


def score_row_bytes(page_table_width: int) -> int:
    """Returns the size of one token's scores, which are written in whole blocks."""
    return F32_BYTES * (page_table_width * PAGE_SIZE + BLOCK_N)


@parallel_for
def _score_task(
    task: int,
    scores_ptr: int,
    row_bytes: int,
    queries_ptr: int,
    head_weights_ptr: int,
    cache_positions_ptr: int,
    table_row_ptrs: int,
    cache_ptr: int,
    num_splits: int,
    num_heads: int,
    head_dim: int,
    padded_dim: int,
    top_k: int,
    element_bytes: int,
) -> None:
    """Scores every `num_splits`th block of one token's keys."""
    token, split = divmod(task, num_splits)
    num_keys = as_i64(cache_positions_ptr)[token] + 1
    if num_keys <= top_k:
        return
    pages = as_i64(as_i64(table_row_ptrs)[token])
    page_ptrs = stack_alloc(_PAGE_ARRAY_BYTES)
    key_page_ptrs = stack_alloc(_PAGE_ARRAY_BYTES)
    query_ptrs = stack_alloc(_ROW_ARRAY_BYTES)
    products_ptr = stack_alloc(_TILE_BYTES)
    unpacked_ptr = stack_alloc(UNPACKED_BLOCK_BYTES)
    for block_start in range(split * BLOCK_N, num_keys, num_splits * BLOCK_N):
        for index in range(PAGES_PER_BLOCK):  # past the sequence's end, its last page is repeated
            page = min(block_start // PAGE_SIZE + index, (num_keys - 1) // PAGE_SIZE)
            as_i64(page_ptrs)[index] = cache_ptr + pages[page] * element_bytes * PAGE_SIZE * padded_dim
        unpack_block(key_page_ptrs, page_ptrs, unpacked_ptr, padded_dim, element_bytes, True)
        block_ptr = scores_ptr + token * row_bytes + F32_BYTES * block_start
        for index in range(0, BLOCK_N, VEC_SIZE):
            store(block_ptr, index, splat(0.0))  # a sum that starts from +0 is never -0, which would sort lower
        for first_head in range(token * num_heads, (token + 1) * num_heads, ATTENTION_TILE_ROWS):
            num_rows = min((token + 1) * num_heads - first_head, ATTENTION_TILE_ROWS)
            for row in range(num_rows):
                as_i64(query_ptrs)[row] = queries_ptr + F32_BYTES * (first_head + row) * head_dim
            keys = (key_page_ptrs, np.int64(PAGES_PER_BLOCK), head_dim)
            qk_microkernel(F32_BYTES, False, num_rows, (query_ptrs, *keys, products_ptr, key_page_ptrs, element_bytes))
            for row in range(num_rows):
                weight = splat(as_f32(head_weights_ptr)[first_head + row])
                for index in range(0, BLOCK_N, VEC_SIZE):
                    products = maximum(load(products_ptr, row * BLOCK_N + index), splat(0.0))
                    store(block_ptr, index, load(block_ptr, index) + products * weight)
        for index in range(BLOCK_N):
            bits = as_i32(block_ptr)[index]
            as_i32(block_ptr)[index] = bits ^ 0x7FFFFFFF if bits < 0 else bits


@helper
def _count_at_least(scores_ptr: int, num_keys: int, cutoff: int) -> int:
    count = 0
    for key in range(num_keys):
        count += as_i32(scores_ptr)[key] >= cutoff
    return count


@parallel_for
def _select_task(
    token: int, scores_ptr: int, row_bytes: int, cache_positions_ptr: int, table_row_ptrs: int, out_ptr: int, top_k: int
) -> None:
    num_keys = as_i64(cache_positions_ptr)[token] + 1
    pages = as_i64(as_i64(table_row_ptrs)[token])
    slots = as_i64(out_ptr + I64_BYTES * token * top_k)
    if num_keys <= top_k:
        for key in range(num_keys):
            slots[key] = pages[key // PAGE_SIZE] * PAGE_SIZE + key % PAGE_SIZE
        return
    row_ptr = scores_ptr + token * row_bytes
    cutoff = -(1 << 31)  # becomes the lowest score that is selected
    for bit in range(31, -1, -1):
        if _count_at_least(row_ptr, num_keys, cutoff + (1 << bit)) >= top_k:
            cutoff += 1 << bit
    num_ties_left = top_k - _count_at_least(row_ptr, num_keys, cutoff + 1)
    num_selected = 0
    for key in range(num_keys):
        score = as_i32(row_ptr)[key]
        if score > cutoff or (score == cutoff and num_ties_left > 0):
            num_ties_left -= score == cutoff
            slots[num_selected] = pages[key // PAGE_SIZE] * PAGE_SIZE + key % PAGE_SIZE
            num_selected += 1


@lazy_kernel
def select_keys(
    pool_ptr: int,
    scores_ptr: int,  # room for MAX_SLICE_TOKENS rows
    row_bytes: int,
    queries_ptr: int,  # [T, num_heads, head_dim]
    head_weights_ptr: int,  # [T, num_heads]
    cache_positions_ptr: int,  # [T]
    query_start_loc_ptr: int,  # [S + 1]
    page_table_ptr: int,  # [S, page_table_width]
    cache_ptr: int,
    out_ptr: int,  # [T, top_k]
    num_threads: int,
    num_tokens: int,
    page_table_width: int,
    num_heads: int,
    head_dim: int,
    padded_dim: int,
    top_k: int,
    element_bytes: int,  # of the cache: float32, bfloat16 or FP8
) -> None:
    table_row_ptrs = stack_alloc(_SLICE_ARRAY_BYTES)
    sequence = 0
    for first in range(0, num_tokens, MAX_SLICE_TOKENS):
        count = min(num_tokens - first, MAX_SLICE_TOKENS)
        for index in range(count):
            while as_i64(query_start_loc_ptr)[sequence + 1] <= first + index:
                sequence += 1
            as_i64(table_row_ptrs)[index] = page_table_ptr + I64_BYTES * sequence * page_table_width
        heads = (
            queries_ptr + F32_BYTES * first * num_heads * head_dim,
            head_weights_ptr + F32_BYTES * first * num_heads,
        )
        keys = (cache_positions_ptr + I64_BYTES * first, table_row_ptrs)
        sizes = (num_threads, num_heads, head_dim, padded_dim, top_k, element_bytes)
        _score_task(pool_ptr, count * num_threads, (scores_ptr, row_bytes, *heads, *keys, cache_ptr, *sizes))
        _select_task(pool_ptr, count, (scores_ptr, row_bytes, *keys, out_ptr + I64_BYTES * first * top_k, top_k))
