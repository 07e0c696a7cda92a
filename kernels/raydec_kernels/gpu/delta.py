"""The gated delta rule, a token at a time, with a block of one head's matrix in registers."""

import triton
import triton.language as tl

from raydec_kernels.gpu.formats import provided, sigmoid, softplus

_INDICES = ["positions", "starts", "spans"]


@triton.jit
def _input(
    x: tl.tensor, log: tl.tensor, position: tl.tensor, start: tl.tensor, columns: tl.tensor, inside: tl.tensor,
    WIDTH: tl.constexpr, LOG_ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """From this pass's rows or from the log, and zero before the sequence's start."""
    new = tl.load(x + (position - start) * WIDTH + columns, provided(inside, position >= start), 0.0)
    logged = log + tl.maximum(position, 0) % LOG_ROWS * WIDTH + columns
    return new + tl.load(logged, provided(inside, (position < start) & (position >= 0)), 0.0)


@triton.jit
def _convolve(
    x: tl.tensor, log: tl.tensor, filters: tl.tensor, position: tl.tensor, start: tl.tensor, columns: tl.tensor,
    inside: tl.tensor, TAPS: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, LOG_ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros(columns.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        row = _input(x, log, position - TAPS + 1 + tap, start, columns, inside, WIDTH, LOG_ROWS)
        total += row * tl.load(filters + tap * CHANNELS + columns, inside, 0.0)
    return total * sigmoid(total)


@triton.jit(do_not_specialize_on_alignment=_INDICES)
def run_head(
    x: tl.tensor, positions: tl.tensor, starts: tl.tensor, spans: tl.tensor, filters: tl.tensor, rates: tl.tensor,
    biases: tl.tensor, matrices: tl.tensor, logs: tl.tensor, out: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr,
    LOG_ROWS: tl.constexpr, KEY_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (sequences, value heads, blocks of values)."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if first == end:
        return
    keys: tl.constexpr = KEY_HEADS * KEY_SIZE
    channels: tl.constexpr = 2 * keys + HEADS * SIZE
    width: tl.constexpr = channels + 2 * HEADS
    span, start = spans + 3 * sequence, tl.load(positions + first)
    slot, absorbed, to_absorb = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    rows, log = x + first * width, logs + slot * LOG_ROWS * width
    dims, columns = tl.arange(0, KEY_BLOCK), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    is_key, is_value, key_at = dims < KEY_SIZE, columns < SIZE, head // (HEADS // KEY_HEADS) * KEY_SIZE + dims
    stored = matrices + ((slot * HEADS + head) * KEY_SIZE + dims[:, None]) * SIZE + columns[None, :]
    inside = is_key[:, None] & is_value[None, :]
    matrix, rate, bias = (
        tl.load(stored, provided(inside, absorbed > 0), 0.0),
        tl.load(rates + head),
        tl.load(biases + head),
    )
    for position in range(absorbed, start + end - first):
        q = _convolve(rows, log, filters, position, start, key_at, is_key, TAPS, channels, width, LOG_ROWS)
        k = _convolve(rows, log, filters, position, start, keys + key_at, is_key, TAPS, channels, width, LOG_ROWS)
        value_at = 2 * keys + head * SIZE + columns
        v = _convolve(rows, log, filters, position, start, value_at, is_value, TAPS, channels, width, LOG_ROWS)
        q, k = q * tl.rsqrt((tl.sum(q * q, 0) + 1e-6) * KEY_SIZE), k * tl.rsqrt(tl.sum(k * k, 0) + 1e-6)
        b = _input(rows, log, position, start, channels + head, head >= 0, width, LOG_ROWS)
        a = _input(rows, log, position, start, channels + HEADS + head, head >= 0, width, LOG_ROWS)
        matrix *= tl.exp(-rate * softplus(a + bias))
        matrix += k[:, None] * (sigmoid(b) * (v - tl.sum(matrix * k[:, None], 0)))[None, :]
        result = out + ((first + position - start) * HEADS + head) * SIZE + columns
        tl.store(result, tl.sum(matrix * q[:, None], 0), provided(is_value, position >= start))
        if position + 1 == to_absorb:
            tl.store(stored, matrix, inside)


@triton.jit(do_not_specialize_on_alignment=_INDICES)
def write_log(
    x: tl.tensor, positions: tl.tensor, starts: tl.tensor, spans: tl.tensor, logs: tl.tensor, width: tl.tensor,
    LOG_ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    sequence, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    end, slot = tl.load(starts + sequence + 1), tl.load(spans + 3 * sequence)
    for row in range(tl.maximum(tl.load(starts + sequence), end - LOG_ROWS), end):
        place = slot * LOG_ROWS + tl.load(positions + row) % LOG_ROWS
        tl.store(logs + place * width + columns, tl.load(x + row * width + columns, columns < width), columns < width)
