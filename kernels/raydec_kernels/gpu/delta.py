"""The gated delta rule: all that can be done for every token at once, then the recurrence, in registers.

Between the two, a sequence's rows start at its first row + LOG_ROWS * its index, which leaves room for those that
it replays from the log.
"""

import triton
import triton.language as tl

from raydec_kernels.gpu.formats import provided, sigmoid, softplus
from raydec_kernels.gpu.overlap import follow

_INDICES = ["positions", "starts", "spans"]


@triton.jit
def _input(
    x: tl.tensor, log: tl.tensor, position: tl.tensor, start: tl.tensor, columns: tl.tensor, inside: tl.tensor,
    WIDTH: tl.constexpr, LOG_ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """From this pass's rows or from the log, and zero before the sequence's start."""
    new = tl.load(x + (position - start) * WIDTH + columns, inside & (position >= start), 0.0)
    logged = log + tl.maximum(position, 0) % LOG_ROWS * WIDTH + columns
    return new + tl.load(logged, inside & (position < start) & (position >= 0), 0.0)


@triton.jit(do_not_specialize_on_alignment=_INDICES)
def convolve(
    x: tl.tensor, positions: tl.tensor, starts: tl.tensor, spans: tl.tensor, filters: tl.tensor, rates: tl.tensor,
    biases: tl.tensor, logs: tl.tensor, out: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr,
    LOG_ROWS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (sequences, heads of queries, keys and values, sharers of the rows).

    Queries and keys come out normalised, b as the write's strength, and a as the decay.
    """
    follow(OVERLAP)
    sequence, head = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if first == end:
        return
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * SIZE
    width: tl.constexpr = channels + 2 * HEADS
    start, absorbed = tl.load(positions + first), tl.load(spans + 3 * sequence + 1)
    rows, log = x + first * width, logs + tl.load(spans + 3 * sequence) * LOG_ROWS * width
    value_head, dims = head - 2 * KEY_HEADS, tl.arange(0, BLOCK)[None, :]
    columns = dims + tl.minimum(head, 2 * KEY_HEADS) * KEY_SIZE + tl.maximum(value_head, 0) * SIZE
    for top in range(absorbed + tl.program_id(2) * ROWS, start + end - first, tl.num_programs(2) * ROWS):
        position = tl.arange(0, ROWS)[:, None].to(tl.int64) + top
        live = position < start + end - first
        inside, total = live & (dims < tl.where(value_head < 0, KEY_SIZE, SIZE)), tl.zeros((ROWS, BLOCK), tl.float32)
        for tap in tl.static_range(TAPS):
            row = _input(rows, log, position - TAPS + 1 + tap, start, columns, inside, width, LOG_ROWS)
            total += row * tl.load(filters + tap * channels + columns, columns < channels, 0.0)
        total *= sigmoid(total)
        target = out + (first + sequence * LOG_ROWS + position - absorbed) * width
        if value_head < 0:
            total *= tl.rsqrt((tl.sum(total * total, 1)[:, None] + 1e-6) * tl.where(head < KEY_HEADS, KEY_SIZE, 1))
        else:
            b = _input(rows, log, position, start, channels + value_head, live, width, LOG_ROWS)
            a = _input(rows, log, position, start, channels + HEADS + value_head, live, width, LOG_ROWS)
            decay = tl.exp(-tl.load(rates + value_head) * softplus(a + tl.load(biases + value_head)))
            tl.store(target + channels + value_head, sigmoid(b), live)
            tl.store(target + channels + HEADS + value_head, decay, live)
        tl.store(target + columns, total, inside)


@triton.jit(do_not_specialize_on_alignment=_INDICES)
def recur(
    x: tl.tensor, positions: tl.tensor, starts: tl.tensor, spans: tl.tensor, convolved: tl.tensor,
    matrices: tl.tensor, logs: tl.tensor, out: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, SIZE: tl.constexpr, LOG_ROWS: tl.constexpr,
    LOG_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (blocks of values, value heads, sequences). Each program also logs LOG_BLOCK columns of x."""
    follow(OVERLAP)
    sequence, head = tl.program_id(2), tl.program_id(1)
    first, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if first == end:
        return
    keys: tl.constexpr = KEY_HEADS * KEY_SIZE
    channels: tl.constexpr = 2 * keys + HEADS * SIZE
    width: tl.constexpr = channels + 2 * HEADS
    span, start = spans + 3 * sequence, tl.load(positions + first)
    slot, absorbed, to_absorb = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    logged = (head * tl.num_programs(0) + tl.program_id(0)) * LOG_BLOCK + tl.arange(0, LOG_BLOCK)[None, :]
    for top in range(tl.maximum(first, end - LOG_ROWS), end, 8):
        rows = tl.arange(0, 8)[:, None].to(tl.int64) + top
        place, real = slot * LOG_ROWS + (start + rows - first) % LOG_ROWS, (rows < end) & (logged < width)
        tl.store(logs + place * width + logged, tl.load(x + rows * width + logged, real), real)
    dims, columns = tl.arange(0, KEY_BLOCK)[:, None], tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    is_key, is_value, key_at = dims < KEY_SIZE, columns < SIZE, head // (HEADS // KEY_HEADS) * KEY_SIZE + dims
    stored = matrices + ((slot * HEADS + head) * KEY_SIZE + dims) * SIZE + columns
    matrix = tl.load(stored, provided(is_key & is_value, absorbed > 0), 0.0)
    for position in tl.range(absorbed, start + end - first, num_stages=4):
        row = convolved + (first + sequence * LOG_ROWS + position - absorbed) * width
        q, k = tl.load(row + key_at, is_key, 0.0), tl.load(row + keys + key_at, is_key, 0.0)
        v = tl.load(row + 2 * keys + head * SIZE + columns, is_value, 0.0)
        matrix *= tl.load(row + channels + HEADS + head)
        matrix += k * (tl.load(row + channels + head) * (v - tl.sum(matrix * k, 0)[None, :]))
        result = out + ((first + position - start) * HEADS + head) * SIZE + columns
        tl.store(result, tl.sum(matrix * q, 0)[None, :], provided(is_value, position >= start))
        if position + 1 == to_absorb:
            tl.store(stored, matrix, is_key & is_value)
