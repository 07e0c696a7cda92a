"""Dense and routed-expert matmul. Both multiply groups of rows by packed strips of weights."""

import numpy as np

from raydec_kernels.cpu.jit import helper, kernel
from raydec_kernels.cpu.memory import floats, ints, stack
from raydec_kernels.cpu.packing import PANELS
from raydec_kernels.cpu.simd import WIDTH, exp, load, splat, store
from raydec_kernels.cpu.target import LANES, MATMUL_ROWS
from raydec_kernels.cpu.threads import parallel
from raydec_kernels.cpu.tiles import BFLOAT16, FLOAT16, FLOAT32, STRIP, bfloat16_tile, float16_tile, float32_tile

_TILE_BYTES = MATMUL_ROWS * STRIP * 4
_PREFETCH_BYTES = 4096
_GROUP_BYTES = 384 << 10  # a group's activations stay in L2 while the strips pass
_COMBINE_ROWS = 16


@helper
def _finish_row(sums: int, bias: int, gated: bool, out: int, columns: int) -> None:
    low, high = load(sums, 0), load(sums, WIDTH)
    if bias:
        low, high = low + load(bias, 0), high + load(bias, WIDTH)
    if gated:
        low = low / (splat(1.0) + exp(splat(0.0) - low)) * high
    whole = columns >= (WIDTH if gated else STRIP)
    store(out if whole else sums, 0, low)
    if not gated:
        store(out if whole else sums, WIDTH, high)
    if not whole:
        for column in range(columns):
            floats(out)[column] = floats(sums)[column]


@parallel
def _multiply_strip(
    task: int, groups: int, rows: int, weights: int, bias: int, out: int,
    strips: int, outputs: int, inputs: int, precision: int, gated: bool,
) -> None:  # fmt: skip
    """A group is (matrix, first row, row count); `rows` holds each row's address."""
    group, strip = divmod(task, strips)
    matrix, first, count = ints(groups)[3 * group], ints(groups)[3 * group + 1], ints(groups)[3 * group + 2]
    step = 2 * LANES * (4 if precision == FLOAT32 else 2)
    panel_bytes = inputs * step
    start = weights + (matrix * strips + strip) * PANELS * panel_bytes
    column = strip * (WIDTH if gated else STRIP)
    tiles = (count + MATMUL_ROWS - 1) // MATMUL_ROWS
    pace = (step + tiles - 1) // tiles
    sums = stack(_TILE_BYTES)
    for tile in range(tiles):
        top = first + count * tile // tiles
        height = first + count * (tile + 1) // tiles - top
        for panel in range(PANELS):
            address = start + panel * panel_bytes
            # Memory must never idle: one tile prefetches just ahead of itself, and several
            # share the fetching of the next strip while they work on this one from the cache.
            ahead = address + _PREFETCH_BYTES
            if tiles > 1:
                ahead = start + PANELS * panel_bytes + (tile * PANELS + panel) * panel_bytes // tiles
            arguments = (rows + 8 * top, address, inputs, sums + 4 * LANES * panel, ahead, pace)
            if precision == BFLOAT16:
                bfloat16_tile(height, arguments)
            elif precision == FLOAT16:
                float16_tile(height, arguments)
            else:
                float32_tile(height, arguments)
        for row in range(height):
            target = out + 4 * ((top + row) * outputs + column)
            _finish_row(sums + 4 * STRIP * row, bias and bias + 4 * STRIP * strip, gated, target, outputs - column)


@helper
def _multiply(
    pool: int, groups: int, count: int, rows: int, weights: int, bias: int, out: int,
    outputs: int, inputs: int, precision: int, gated: bool,
) -> None:  # fmt: skip
    columns = WIDTH if gated else STRIP
    strips = (outputs + columns - 1) // columns
    _multiply_strip(pool, count * strips, (groups, rows, weights, bias, out, strips, outputs, inputs, precision, gated))


@kernel
def matmul(
    pool: int, scratch: int, x: int, weights: int, bias: int, out: int,
    tokens: int, outputs: int, inputs: int, precision: int, gated: bool,
) -> None:  # fmt: skip
    """`scratch` holds 4 words a token."""
    rows, groups = scratch, scratch + 8 * tokens
    for token in range(tokens):
        ints(rows)[token] = x + 4 * token * inputs
    tallest = max(_GROUP_BYTES // (4 * inputs * MATMUL_ROWS), 4) * MATMUL_ROWS
    count = (tokens + tallest - 1) // tallest
    for group in range(count):
        first = tokens * group // count
        ints(groups)[3 * group] = 0
        ints(groups)[3 * group + 1] = first
        ints(groups)[3 * group + 2] = tokens * (group + 1) // count - first
    _multiply(pool, groups, count, rows, weights, bias, out, outputs, inputs, precision, gated)


@kernel
def choose_experts(
    logits: int, chosen: int, shares: int, tokens: int, experts: int, top_k: int, normalize: bool
) -> None:
    """Overwrites `logits`."""
    for token in range(tokens):
        row, weights = floats(logits + 4 * token * experts), floats(shares + 4 * token * top_k)
        peak = row[0]
        for expert in range(experts):
            peak = max(peak, row[expert])
        total = np.float32(0)
        if not normalize:
            for expert in range(experts):
                total += np.exp(row[expert] - peak)
        for place in range(top_k):
            best = 0
            for expert in range(experts):
                if row[expert] > row[best]:
                    best = expert
            ints(chosen)[token * top_k + place] = best
            weights[place] = np.exp(row[best] - peak)
            row[best] = -np.inf
            if normalize:
                total += weights[place]
        for place in range(top_k):
            weights[place] /= total


@parallel
def _combine(task: int, results: int, places: int, shares: int, out: int, tokens: int, top_k: int, hidden: int) -> None:
    for token in range(task * _COMBINE_ROWS, min(tokens, (task + 1) * _COMBINE_ROWS)):
        total = floats(out + 4 * token * hidden)
        for index in range(hidden):
            total[index] = 0
        for pair in range(token * top_k, (token + 1) * top_k):
            result, share = floats(results + 4 * ints(places)[pair] * hidden), floats(shares)[pair]
            for index in range(hidden):
                total[index] += share * result[index]


def experts_scratch_bytes(pairs: int, experts: int, hidden: int, width: int) -> int:
    return 4 * pairs * (hidden + width) + 8 * (2 * pairs + 4 * experts + 1)


@kernel
def run_experts(
    pool: int, scratch: int, x: int, chosen: int, shares: int, gate_up: int, down: int, out: int, touched: int,
    tokens: int, top_k: int, experts: int, hidden: int, width: int, gate_up_precision: int, down_precision: int,
) -> None:  # fmt: skip
    """Sorts the (token, expert) pairs by expert, so that each expert's weights are read once."""
    pairs = tokens * top_k
    results = scratch  # [pairs, hidden]
    inner = results + 4 * pairs * hidden  # [pairs, width]
    rows = (inner + 4 * pairs * width + 7) // 8 * 8
    places = rows + 8 * pairs  # where each pair went in the sorted order
    groups = places + 8 * pairs
    cursors = ints(groups + 24 * experts)
    for expert in range(experts):
        cursors[expert] = 0
    for pair in range(pairs):
        cursors[ints(chosen)[pair]] += 1
    count = first = 0
    for expert in range(experts):
        size, cursors[expert] = cursors[expert], first
        if size:
            ints(groups)[3 * count], ints(groups)[3 * count + 1], ints(groups)[3 * count + 2] = expert, first, size
            count += 1
            first += size
    for pair in range(pairs):
        expert = ints(chosen)[pair]
        ints(places)[pair] = cursors[expert]
        ints(rows)[cursors[expert]] = x + 4 * (pair // top_k) * hidden
        cursors[expert] += 1
    ints(touched)[0] += count
    no_bias, gated = np.int64(0), np.bool_(True)  # as literals, they would compile `_multiply` again
    _multiply(pool, groups, count, rows, gate_up, no_bias, inner, width, hidden, gate_up_precision, gated)
    for place in range(pairs):
        ints(rows)[place] = inner + 4 * place * width
    _multiply(pool, groups, count, rows, down, no_bias, results, hidden, width, down_precision, not gated)
    _combine(pool, (tokens + _COMBINE_ROWS - 1) // _COMBINE_ROWS, (results, places, shares, out, tokens, top_k, hidden))
