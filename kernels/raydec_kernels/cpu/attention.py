"""Paged causal attention, in one formulation for prefill, decode and verification.

A running softmax passes over blocks of keys that start at fixed positions. A key that a row may not
see gets a weight of exactly 0, so the row's bits don't depend on the rows that share its task.
"""

import numpy as np

from raydec_kernels.cpu.jit import helper, kernel
from raydec_kernels.cpu.memory import floats, ints, stack
from raydec_kernels.cpu.simd import (
    WIDTH,
    exp,
    first_lane,
    fma,
    keep_first,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from raydec_kernels.cpu.target import ATTENTION_ROWS, ATTENTION_SPAN
from raydec_kernels.cpu.threads import parallel
from raydec_kernels.cpu.tiles import BLOCK, BLOCK_PAGES, narrow_value_tile, score_tile, wide_value_tile
from raydec_kernels.interface import PAGE_SIZE

MAX_HEAD_DIM = 512
_TASK_ROWS = 48  # (token, query head) pairs that share a pass over one KV head
_ROW_WORDS, _PAGE_WORDS = 8 * _TASK_ROWS, 8 * BLOCK_PAGES
_TILE_BYTES = 4 * ATTENTION_ROWS * BLOCK
# A row's running state, in floats: the sum of weights by lane, the largest score, and the weighted values.
_TOTAL, _PEAK, _RESCALE, _VALUES = 0, WIDTH, WIDTH + 1, 2 * WIDTH
_STATE_BYTES = 4 * _TASK_ROWS * (_VALUES + MAX_HEAD_DIM)


@helper
def _soften(scores: int, visible: int, scale: float, state: int) -> None:
    """Turns one row's scores for a block into weights, in place."""
    old_peak = floats(state)[_PEAK]
    peaks = splat(old_peak)
    for index in range(0, BLOCK, WIDTH):
        scaled = keep_first(load(scores, index) * splat(scale), visible - index, -np.inf)
        store(scores, index, scaled)
        peaks = maximum(peaks, scaled)
    peak = lane_max(peaks)
    rescale = exp(splat(old_peak - peak))
    total = load(state, _TOTAL) * rescale
    for index in range(0, BLOCK, WIDTH):
        weights = exp(load(scores, index) - splat(peak))
        store(scores, index, weights)
        total = total + weights
    store(state, _TOTAL, total)
    floats(state)[_PEAK], floats(state)[_RESCALE] = peak, first_lane(rescale)


@helper
def _add_values(weight_rows: int, height: int, pages: int, ahead: int, count: int, padded: int, states: int) -> None:
    sums = stack(_TILE_BYTES)
    column = 0
    while column < padded:
        arguments = (weight_rows, pages, count, 4 * column, 4 * padded, sums, ahead)
        if padded - column >= ATTENTION_SPAN * WIDTH:
            span = ATTENTION_SPAN * WIDTH
            wide_value_tile(height, arguments)
        else:
            span = WIDTH
            narrow_value_tile(height, arguments)
        for row in range(height):
            state = states + 4 * row * (_VALUES + padded)
            rescale = splat(floats(state)[_RESCALE])
            for index in range(0, span, WIDTH):
                at = _VALUES + column + index
                store(state, at, fma(load(state, at), rescale, load(sums, row * BLOCK + index)))
        column += span


@parallel
def _attend_rows(
    task: int, spans: int, queries: int, positions: int, page_table: int, keys: int, values: int, out: int,
    table_width: int, heads: int, kv_heads: int, size: int, padded: int, scale: float,
) -> None:  # fmt: skip
    """A span is (sequence, first row, row count), where row = token * group + query head in the group."""
    span, kv_head = divmod(task, kv_heads)
    sequence, first, count = ints(spans)[3 * span], ints(spans)[3 * span + 1], ints(spans)[3 * span + 2]
    group, state_bytes = heads // kv_heads, 4 * (_VALUES + padded)
    query_rows, lengths, weight_rows = stack(_ROW_WORDS), ints(stack(_ROW_WORDS)), stack(_ROW_WORDS)
    key_pages, value_pages, next_keys = stack(_PAGE_WORDS), stack(_PAGE_WORDS), stack(_PAGE_WORDS)
    scores, states = stack(_TILE_BYTES), stack(_STATE_BYTES)
    for row in range(count):
        token, member = divmod(first + row, group)
        ints(query_rows)[row] = queries + 4 * (token * heads + kv_head * group + member) * size
        ints(weight_rows)[row] = scores + 4 * row * BLOCK
        lengths[row] = ints(positions)[token] + 1
        for index in range(0, _VALUES + padded, WIDTH):
            store(states + row * state_bytes, index, splat(0.0))
        floats(states + row * state_bytes)[_PEAK] = -np.inf

    pages, last_page = ints(page_table + 8 * sequence * table_width), (lengths[count - 1] - 1) // PAGE_SIZE
    page_bytes, tiles = 4 * PAGE_SIZE * padded, (count + ATTENTION_ROWS - 1) // ATTENTION_ROWS
    for start in range(0, lengths[count - 1], BLOCK):
        for place in range(BLOCK_PAGES):  # past the end, the last page stands in and is masked
            page = start // PAGE_SIZE + place
            offset = (pages[min(page, last_page)] * kv_heads + kv_head) * page_bytes
            ints(key_pages)[place], ints(value_pages)[place] = keys + offset, values + offset
            ints(next_keys)[place] = (
                keys + (pages[min(page + BLOCK_PAGES, last_page)] * kv_heads + kv_head) * page_bytes
            )
        for tile in range(tiles):
            top = count * tile // tiles
            height = count * (tile + 1) // tiles - top
            visible = min(lengths[top + height - 1] - start, BLOCK)
            if visible <= 0:
                continue
            for place in range(0, (visible + PAGE_SIZE - 1) // PAGE_SIZE, ATTENTION_SPAN):
                target = scores + 4 * place * PAGE_SIZE
                score_tile(height, (query_rows + 8 * top, key_pages + 8 * place, size, target, value_pages + 8 * place))
            for row in range(height):
                _soften(scores + 4 * row * BLOCK, lengths[top + row] - start, scale, states + (top + row) * state_bytes)
            _add_values(weight_rows, height, value_pages, next_keys, visible, padded, states + top * state_bytes)

    for row in range(count):
        state, result = states + row * state_bytes, floats(ints(query_rows)[row] - queries + out)
        total = lane_sum(load(state, _TOTAL))
        for index in range(size):
            result[index] = floats(state)[_VALUES + index] / total


@kernel
def attend(
    pool: int, scratch: int, queries: int, positions: int, starts: int, page_table: int, keys: int, values: int,
    out: int, sequences: int, table_width: int, heads: int, kv_heads: int, size: int, padded: int, scale: float,
) -> None:  # fmt: skip
    """`scratch` holds 3 words for each token and query head."""
    spans, group = 0, heads // kv_heads
    for sequence in range(sequences):
        end = ints(starts)[sequence + 1] * group
        for first in range(ints(starts)[sequence] * group, end, _TASK_ROWS):
            span = ints(scratch + 24 * spans)
            span[0], span[1], span[2] = sequence, first, min(_TASK_ROWS, end - first)
            spans += 1
    arguments = (
        scratch,
        queries,
        positions,
        page_table,
        keys,
        values,
        out,
        table_width,
        heads,
        kv_heads,
        size,
        padded,
        scale,
    )
    _attend_rows(pool, spans * kv_heads, arguments)
