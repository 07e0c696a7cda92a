"""Multiplies groups of rows by packed strips of weights.

A job says which rows meet which piece. Its words are the count of groups, the address of the rows' addresses,
and then (piece, first row, row count) for each group.
"""

from raydec_kernels.cpu.isa import LANES, MATMUL_ROWS
from raydec_kernels.cpu.jit import helper, kernel, rare_kernel
from raydec_kernels.cpu.memory import floats, ints, stack
from raydec_kernels.cpu.quantized_tiles import (
    E2M1,
    OFFSET_INT4,
    SIGNED_INT4,
    e2m1_tile,
    e4m3_tile,
    offset_int4_tile,
    signed_int4_tile,
)
from raydec_kernels.cpu.simd import WIDTH, exp, load, maximum, minimum, splat, store
from raydec_kernels.cpu.threads import parallel
from raydec_kernels.cpu.tiles import BFLOAT16, FLOAT16, PANELS, STRIP, bfloat16_tile, float16_tile, float32_tile

# The words of a weight's header
_DATA, _BIASES, _CLAMP, _PIECES, _OUTPUTS, _INPUTS, _STRIPS, _STRIP_BYTES, _GATED, _PRECISION = range(10)
_GROUPS, _GROUP_SIZE, _SCALE_TYPE = range(10, 13)
_TILE_BYTES = MATMUL_ROWS * STRIP * 4
_PREFETCH_BYTES = 4096
_GROUP_BYTES = 384 << 10  # a group's activations stay in L2 while the strips pass


@helper
def _finish(header: int, piece: int, strip: int, sums: int, top: int, height: int, out: int) -> None:
    """Adds the bias to a tile's sums, applies the activation, and writes the columns that exist."""
    weight = ints(header)
    gated, clamp = weight[_GATED], weight[_CLAMP]
    column = strip * (WIDTH if gated else STRIP)
    columns = weight[_OUTPUTS] - column
    whole = columns >= (WIDTH if gated else STRIP)
    for row in range(height):
        source, target = sums + 4 * STRIP * row, out + 4 * ((top + row) * weight[_OUTPUTS] + column)
        low, high = load(source, 0), load(source, WIDTH)
        if weight[_BIASES]:
            bias = weight[_BIASES] + 4 * STRIP * (piece * weight[_STRIPS] + strip)
            low, high = low + load(bias, 0), high + load(bias, WIDTH)
        if gated:
            alpha = splat(1.0)
            if clamp:
                alpha, limit = splat(floats(clamp)[0]), splat(floats(clamp)[1])
                low, high = minimum(low, limit), maximum(minimum(high, limit), splat(0.0) - limit) + splat(1.0)
            low = low / (splat(1.0) + exp(splat(0.0) - alpha * low)) * high
        store(target if whole else source, 0, low)
        if not gated:
            store(target if whole else source, WIDTH, high)
        if not whole:
            for index in range(columns):
                floats(target)[index] = floats(source)[index]


@parallel
def _multiply_floats(task: int, header: int, job: int, out: int) -> None:
    weight = ints(header)
    group, strip = divmod(task, weight[_STRIPS])
    piece, first, count = ints(job)[2 + 3 * group], ints(job)[3 + 3 * group], ints(job)[4 + 3 * group]
    start = weight[_DATA] + (piece * weight[_STRIPS] + strip) * weight[_STRIP_BYTES]
    inputs, precision, panel_bytes = weight[_INPUTS], weight[_PRECISION], weight[_STRIP_BYTES] // PANELS
    tiles = (count + MATMUL_ROWS - 1) // MATMUL_ROWS
    pace = (panel_bytes // inputs + tiles - 1) // tiles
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
            arguments = (ints(job)[1] + 8 * top, address, inputs, sums + 4 * LANES * panel, ahead, pace)
            if precision == BFLOAT16:
                bfloat16_tile(height, arguments)
            elif precision == FLOAT16:
                float16_tile(height, arguments)
            else:
                float32_tile(height, arguments)
        _finish(header, piece, strip, sums, top, height, out)


@parallel
def _multiply_quantized(task: int, header: int, job: int, out: int) -> None:
    weight = ints(header)
    group, strip = divmod(task, weight[_STRIPS])
    piece, first, count = ints(job)[2 + 3 * group], ints(job)[3 + 3 * group], ints(job)[4 + 3 * group]
    factors = weight[_DATA] + (piece * weight[_STRIPS] + strip) * weight[_STRIP_BYTES]
    groups, precision = weight[_GROUPS], weight[_PRECISION]
    stride = (weight[_STRIP_BYTES] - 4 * STRIP) // groups
    tiles = (count + MATMUL_ROWS - 1) // MATMUL_ROWS
    sums = stack(_TILE_BYTES)
    for tile in range(tiles):
        top = first + count * tile // tiles
        height = first + count * (tile + 1) // tiles - top
        for index in range(0, height * STRIP, WIDTH):
            store(sums, index, splat(0.0))
        rows = ints(job)[1] + 8 * top
        arguments = (rows, factors + 4 * STRIP, groups, weight[_GROUP_SIZE], stride, weight[_SCALE_TYPE], sums)
        if precision == SIGNED_INT4:
            signed_int4_tile(height, arguments)
        elif precision == OFFSET_INT4:
            offset_int4_tile(height, arguments)
        elif precision == E2M1:
            e2m1_tile(height, arguments)
        else:
            e4m3_tile(height, arguments)
        for index in range(0, height * STRIP, WIDTH):
            store(sums, index, load(sums, index) * load(factors, index % STRIP))
        _finish(header, piece, strip, sums, top, height, out)


def job_bytes(rows: int) -> int:
    return 16 + 32 * rows


@helper
def _count_tasks(header: int, job: int, x: int, rows: int) -> int:
    """Given `x`, first writes the job in which each piece has an equal run of its rows."""
    weight = ints(header)
    if x:
        pieces, inputs = weight[_PIECES], weight[_INPUTS]
        tokens, tallest = rows // pieces, max(_GROUP_BYTES // (4 * inputs * MATMUL_ROWS), 4) * MATMUL_ROWS
        each = (tokens + tallest - 1) // tallest
        ints(job)[0], ints(job)[1] = pieces * each, job + 16 + 24 * rows
        for row in range(rows):
            ints(ints(job)[1])[row] = x + 4 * row * inputs
        for group in range(pieces * each):
            words, first = ints(job + 16 + 24 * group), tokens * group // each
            words[0], words[1], words[2] = group // each, first, tokens * (group + 1) // each - first
    return ints(job)[0] * weight[_STRIPS]


@kernel
def multiply_floats(pool: int, header: int, job: int, x: int, rows: int, out: int) -> None:
    _multiply_floats(pool, _count_tasks(header, job, x, rows), (header, job, out))


@rare_kernel
def multiply_quantized(pool: int, header: int, job: int, x: int, rows: int, out: int) -> None:
    _multiply_quantized(pool, _count_tasks(header, job, x, rows), (header, job, out))
