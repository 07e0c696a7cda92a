"""Paged causal attention, in one formulation for prefill, decode and verification.

A running softmax passes over blocks of keys that start at fixed positions. A key that a row may not
see gets a weight of exactly 0, so the row's bits don't depend on the rows that share its task.
"""

import numpy as np

from raydec_kernels.cpu.isa import ATTENTION_ROWS, ATTENTION_SPAN
from raydec_kernels.cpu.jit import helper, kernel
from raydec_kernels.cpu.memory import floats, ints, stack
from raydec_kernels.cpu.simd import (
    WIDTH,
    drop_first,
    exp,
    first_lane,
    fma,
    keep_first,
    lane_max,
    lane_sum,
    load,
    load_fp8,
    maximum,
    splat,
    store,
)
from raydec_kernels.cpu.threads import parallel
from raydec_kernels.cpu.tiles import BLOCK, BLOCK_PAGES, narrow_value_tile, score_tile, wide_value_tile
from raydec_kernels.interface import PAGE_SIZE

MAX_HEAD_DIM = 640
_TASK_ROWS = 48  # (token, query head) pairs that share a pass over one KV head
_ROW_WORDS, _PAGE_WORDS = 8 * _TASK_ROWS, 8 * BLOCK_PAGES
_TILE_BYTES = 4 * ATTENTION_ROWS * BLOCK
# A row's running state, in floats: the sum of weights by lane, the largest score, and the weighted values.
_TOTAL, _PEAK, _RESCALE, _VALUES = 0, WIDTH, WIDTH + 1, 2 * WIDTH
_STATE_BYTES = 4 * _TASK_ROWS * (_VALUES + MAX_HEAD_DIM)
_UNPACKED_BYTES = 2 * 4 * BLOCK * MAX_HEAD_DIM
_NO_PEAK = -3e38  # finite, so that a block that is wholly before a row's window changes nothing


@helper
def _widen_page(table: int, place: int, out: int, padded: int) -> None:
    for index in range(0, PAGE_SIZE * padded, WIDTH):
        store(out, index, load_fp8(ints(table)[place] + index))
    ints(table)[place] = out


@helper
def _unpack_block(key_pages: int, value_pages: int, out: int, padded: int, fp8: bool, latent: bool) -> None:
    """Points the tables at float32 copies in the layout that the tiles read, of pages that are kept smaller."""
    for place in range(BLOCK_PAGES):
        keys = out + 2 * place * 4 * PAGE_SIZE * padded
        if fp8:
            _widen_page(value_pages, place, keys + 4 * PAGE_SIZE * padded, padded)
        if latent:
            rows = floats(ints(value_pages)[place])
            for index in range(padded):
                for token in range(PAGE_SIZE):
                    floats(keys)[index * PAGE_SIZE + token] = rows[token * padded + index]
            ints(key_pages)[place] = keys
        else:
            _widen_page(key_pages, place, keys, padded)


@helper
def _soften(scores: int, expired: int, visible: int, scale: float, state: int) -> None:
    """Turns one row's scores for a block into weights, in place."""
    old_peak = floats(state)[_PEAK]
    peaks = splat(old_peak)
    for index in range(0, BLOCK, WIDTH):
        scaled = keep_first(load(scores, index) * splat(scale), visible - index, -np.inf)
        if expired > 0:
            scaled = drop_first(scaled, expired - index, -np.inf)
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
def _add_values(
    weight_rows: int, height: int, pages: int, ahead: int, first: int, end: int, padded: int, states: int
) -> None:
    sums = stack(_TILE_BYTES)
    column = 0
    while column < padded:
        arguments = (weight_rows, pages, first, end, 4 * column, 4 * padded, sums, ahead)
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
    task: int, spans: int, queries: int, places: int, page_table: int, keys: int, values: int, sinks: int, out: int,
    table_width: int, heads: int, kv_heads: int, size: int, padded: int, window: int, fp8: bool, scale: float,
) -> None:  # fmt: skip
    """A span is (sequence, first row, row count), where row = token * group + query head in the group."""
    span, kv_head = divmod(task, kv_heads)
    sequence, first, count = ints(spans)[3 * span], ints(spans)[3 * span + 1], ints(spans)[3 * span + 2]
    group, state_bytes = heads // kv_heads, 4 * (_VALUES + padded)
    query_rows, lengths, weight_rows = stack(_ROW_WORDS), ints(stack(_ROW_WORDS)), stack(_ROW_WORDS)
    key_pages, value_pages, next_keys = stack(_PAGE_WORDS), stack(_PAGE_WORDS), stack(_PAGE_WORDS)
    scores, states, unpacked = stack(_TILE_BYTES), stack(_STATE_BYTES), stack(_UNPACKED_BYTES)
    for row in range(count):
        token, member = divmod(first + row, group)
        head, state = kv_head * group + member, states + row * state_bytes
        ints(query_rows)[row] = queries + 4 * (token * heads + head) * size
        ints(weight_rows)[row] = scores + 4 * row * BLOCK
        lengths[row] = ints(places)[token] + 1
        for index in range(0, _VALUES + padded, WIDTH):
            store(state, index, splat(0.0))
        floats(state)[_PEAK] = _NO_PEAK
        if sinks:
            floats(state)[_PEAK], floats(state)[_TOTAL] = floats(sinks)[head], 1

    pages, last_page = ints(page_table + 8 * sequence * table_width), (lengths[count - 1] - 1) // PAGE_SIZE
    page_bytes, tiles = (1 if fp8 else 4) * PAGE_SIZE * padded, (count + ATTENTION_ROWS - 1) // ATTENTION_ROWS
    reach = window if window else lengths[count - 1]
    for start in range(max(lengths[0] - reach, 0) // BLOCK * BLOCK, lengths[count - 1], BLOCK):
        for place in range(BLOCK_PAGES):  # past the end, the last page stands in and is masked
            page = min(start // PAGE_SIZE + place, last_page)
            later = min(page + BLOCK_PAGES, last_page)
            if later >= table_width:
                page, later = page % table_width, later % table_width
            offset = (pages[page] * kv_heads + kv_head) * page_bytes
            ints(key_pages)[place], ints(value_pages)[place] = keys + offset, values + offset
            ints(next_keys)[place] = keys + (pages[later] * kv_heads + kv_head) * page_bytes
        if fp8 or keys == values:
            _unpack_block(key_pages, value_pages, unpacked, padded, fp8, keys == values)
        for tile in range(tiles):
            top = count * tile // tiles
            height = count * (tile + 1) // tiles - top
            expired, visible = max(lengths[top] - reach - start, 0), min(lengths[top + height - 1] - start, BLOCK)
            if visible <= expired:
                continue
            for place in range(0, (visible + PAGE_SIZE - 1) // PAGE_SIZE, ATTENTION_SPAN):
                target = scores + 4 * place * PAGE_SIZE
                score_tile(height, (query_rows + 8 * top, key_pages + 8 * place, size, target, value_pages + 8 * place))
            for row in range(height):
                seen = lengths[top + row] - start
                _soften(scores + 4 * row * BLOCK, seen - reach, seen, scale, states + (top + row) * state_bytes)
            _add_values(
                weight_rows, height, value_pages, next_keys, expired, visible, padded, states + top * state_bytes
            )

    for row in range(count):
        state, result = states + row * state_bytes, floats(ints(query_rows)[row] - queries + out)
        total = lane_sum(load(state, _TOTAL))
        for index in range(size):
            result[index] = floats(state)[_VALUES + index] / total


@kernel
def attend(
    pool: int, scratch: int, queries: int, places: int, starts: int, page_table: int, keys: int, values: int,
    sinks: int, out: int, threads: int, sequences: int, table_width: int, heads: int, kv_heads: int, size: int,
    padded: int, window: int, fp8: bool, scale: float,
) -> None:  # fmt: skip
    """`scratch` holds 3 words for each token and query head."""
    spans, group = 0, heads // kv_heads
    tallest = min((ints(starts)[sequences] * heads + threads - 1) // threads, _TASK_ROWS)  # a task for every thread
    for sequence in range(sequences):
        end = ints(starts)[sequence + 1] * group
        for first in range(ints(starts)[sequence] * group, end, tallest):
            span = ints(scratch + 24 * spans)
            span[0], span[1], span[2] = sequence, first, min(tallest, end - first)
            spans += 1
    _attend_rows(
        pool, spans * kv_heads,
        (scratch, queries, places, page_table, keys, values, sinks, out, table_width, heads, kv_heads, size, padded,
         window, fp8, scale),
    )  # fmt: skip
