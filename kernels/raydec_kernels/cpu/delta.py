"""The gated delta rule, a token at a time for prefill and decode alike, so that chunking changes no bit."""

import numpy as np

from raydec_kernels.cpu.gates import sigmoid, softplus
from raydec_kernels.cpu.jit import helper, rare_kernel
from raydec_kernels.cpu.memory import floats, ints, stack
from raydec_kernels.cpu.threads import parallel

MAX_HEAD_DIM, MAX_TAPS = 256, 16
_VECTOR_BYTES, _MATRIX_BYTES, _TAP_BYTES = 4 * MAX_HEAD_DIM, 4 * MAX_HEAD_DIM**2, 8 * MAX_TAPS


@helper
def _convolve(rows: int, filters: int, taps: int, channels: int, first: int, size: int, out: int) -> None:
    """`rows` holds each tap's input row, or 0 before the sequence's start."""
    for index in range(size):
        floats(out)[index] = 0
    for tap in range(taps):
        if ints(rows)[tap]:
            row, weights = floats(ints(rows)[tap] + 4 * first), floats(filters + 4 * (tap * channels + first))
            for index in range(size):
                floats(out)[index] += row[index] * weights[index]
    for index in range(size):
        floats(out)[index] *= sigmoid(floats(out)[index])


@helper
def _set_length(x: int, size: int, length: float) -> None:
    squares = 1e-6
    for index in range(size):
        squares += floats(x)[index] * floats(x)[index]
    for index in range(size):
        floats(x)[index] *= np.float32(length / np.sqrt(squares))


@helper
def _update(
    before: int, after: int, q: int, k: int, v: int, out: int, key_size: int, size: int, decay: float, beta: float
) -> None:
    """From the matrix `before` to the one `after`, which may be the same. Overwrites `v`."""
    error, result = floats(v), floats(out)
    for column in range(size):
        result[column] = 0
    for index in range(key_size):
        row, factor = floats(before + 4 * index * size), floats(k)[index]
        for column in range(size):
            result[column] += row[column] * factor
    for column in range(size):
        error[column], result[column] = beta * (error[column] - decay * result[column]), 0
    for index in range(key_size):
        row, key, query = floats(after + 4 * index * size), floats(k)[index], floats(q)[index]
        if before != after:
            for column in range(size):
                row[column] = floats(before)[index * size + column]
        for column in range(size):
            row[column] = decay * row[column] + key * error[column]
            result[column] += row[column] * query


@parallel
def _run_head(
    task: int, x: int, positions: int, starts: int, spans: int, filters: int, rates: int, biases: int, matrices: int,
    logs: int, out: int, key_heads: int, heads: int, key_size: int, size: int, taps: int, log_rows: int,
) -> None:  # fmt: skip
    sequence, head = divmod(task, heads)
    slot, absorbed, to_absorb = ints(spans)[3 * sequence], ints(spans)[3 * sequence + 1], ints(spans)[3 * sequence + 2]
    first = ints(starts)[sequence]
    start, keys = ints(positions)[first], key_heads * key_size
    channels, key_at = 2 * keys + heads * size, head // (heads // key_heads) * key_size
    row_bytes = 4 * (channels + 2 * heads)
    q, k, v, unused = stack(_VECTOR_BYTES), stack(_VECTOR_BYTES), stack(_VECTOR_BYTES), stack(_VECTOR_BYTES)
    rows, tentative = stack(_TAP_BYTES), stack(_MATRIX_BYTES)
    matrix = matrices + 4 * (slot * heads + head) * key_size * size
    if not absorbed:
        for index in range(key_size * size):
            floats(matrix)[index] = 0
    for position in range(absorbed, start + ints(starts)[sequence + 1] - first):
        for tap in range(taps):
            at = position - taps + 1 + tap
            logged = logs + (slot * log_rows + at % log_rows) * row_bytes
            ints(rows)[tap] = x + (first + at - start) * row_bytes if at >= start else logged if at >= 0 else 0
        _convolve(rows, filters, taps, channels, key_at, key_size, q)
        _convolve(rows, filters, taps, channels, keys + key_at, key_size, k)
        _convolve(rows, filters, taps, channels, 2 * keys + head * size, size, v)
        _set_length(q, key_size, key_size**-0.5)
        _set_length(k, key_size, 1.0)
        gates = floats(ints(rows)[taps - 1] + 4 * channels)
        decay = np.exp(-floats(rates)[head] * softplus(gates[heads + head] + floats(biases)[head]))
        result = out + 4 * ((first + position - start) * heads + head) * size if position >= start else unused
        after = matrix if position < to_absorb else tentative
        _update(matrix, after, q, k, v, result, key_size, size, decay, sigmoid(gates[head]))
        matrix = after


@rare_kernel
def gated_delta(
    pool: int, x: int, positions: int, starts: int, spans: int, filters: int, rates: int, biases: int, matrices: int,
    logs: int, out: int, sequences: int, key_heads: int, heads: int, key_size: int, size: int, taps: int, log_rows: int,
) -> None:  # fmt: skip
    _run_head(
        pool, sequences * heads,
        (x, positions, starts, spans, filters, rates, biases, matrices, logs, out, key_heads, heads, key_size, size,
         taps, log_rows),
    )  # fmt: skip
    width = 2 * key_heads * key_size + heads * (size + 2)
    for sequence in range(sequences):
        end = ints(starts)[sequence + 1]
        for row in range(max(ints(starts)[sequence], end - log_rows), end):
            place = ints(spans)[3 * sequence] * log_rows + ints(positions)[row] % log_rows
            for index in range(width):
                floats(logs)[place * width + index] = floats(x)[row * width + index]
