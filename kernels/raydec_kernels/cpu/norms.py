"""RMS norms and rotary embeddings."""

import numpy as np

from raydec_kernels.cpu.jit import helper, kernel
from raydec_kernels.cpu.memory import floats, ints
from raydec_kernels.cpu.simd import WIDTH, fma, lane_sum, load, splat
from raydec_kernels.cpu.threads import parallel
from raydec_kernels.interface import PAGE_SIZE

_ROWS = 16  # a task's


@helper
def _rms_norm(x: int, gain: int, out: int, size: int, eps: float) -> None:
    whole, squares = size - size % WIDTH, splat(0.0)
    for index in range(0, whole, WIDTH):
        squares = fma(load(x, index), load(x, index), squares)
    total = lane_sum(squares)
    for index in range(whole, size):
        total += floats(x)[index] * floats(x)[index]
    factor = np.float32(1 / np.sqrt(total / size + eps))
    for index in range(size):
        floats(out)[index] = floats(x)[index] * factor * floats(gain)[index]


@parallel
def _add_norm_rows(
    task: int, residual: int, delta: int, gain: int, out: int, tokens: int, size: int, scale: float, eps: float
) -> None:
    for token in range(task * _ROWS, min(tokens, (task + 1) * _ROWS)):
        row = 4 * token * size
        if delta:
            for index in range(size):
                floats(residual + row)[index] += floats(delta + row)[index] * np.float32(scale)
        _rms_norm(residual + row, gain, out + row, size, eps)


@kernel
def add_norm(
    pool: int, residual: int, delta: int, gain: int, out: int, tokens: int, size: int, scale: float, eps: float
) -> None:
    _add_norm_rows(pool, (tokens + _ROWS - 1) // _ROWS, (residual, delta, gain, out, tokens, size, scale, eps))


@helper
def _rotate(x: int, rotation: int, out: int, stride: int, half: int) -> None:
    for index in range(half):
        low, high = floats(x)[index], floats(x)[half + index]
        cos, sin = floats(rotation)[index], floats(rotation)[half + index]
        floats(out)[index * stride] = low * cos - high * sin
        floats(out)[(half + index) * stride] = high * cos + low * sin


@parallel
def _rope_store_rows(
    task: int, qkv: int, positions: int, slots: int, rotations: int, gains: int, keys: int, values: int, out: int,
    tokens: int, heads: int, kv_heads: int, size: int, padded: int, eps: float,
) -> None:  # fmt: skip
    for token in range(task * _ROWS, min(tokens, (task + 1) * _ROWS)):
        row = qkv + 4 * token * (heads + 2 * kv_heads) * size
        rotation = rotations + 4 * ints(positions)[token] * size
        page, offset = divmod(ints(slots)[token], PAGE_SIZE)
        for head in range(heads + kv_heads):
            source, query = row + 4 * head * size, out + 4 * (token * heads + head) * size
            if gains:
                _rms_norm(source, gains if head < heads else gains + 4 * size, source, size, eps)
            if head < heads:
                _rotate(source, rotation, query, np.int64(1), size // 2)
                continue
            cached = (page * kv_heads + head - heads) * PAGE_SIZE * padded
            _rotate(source, rotation, keys + 4 * (cached + offset), np.int64(PAGE_SIZE), size // 2)
            for index in range(size):
                floats(values)[cached + offset * padded + index] = floats(source)[kv_heads * size + index]


@kernel
def rope_store(
    pool: int, qkv: int, positions: int, slots: int, rotations: int, gains: int, keys: int, values: int, out: int,
    tokens: int, heads: int, kv_heads: int, size: int, padded: int, eps: float,
) -> None:  # fmt: skip
    """Keys are [pages, KV heads, padded, PAGE_SIZE], and values [pages, KV heads, PAGE_SIZE, padded]."""
    arguments = (qkv, positions, slots, rotations, gains, keys, values, out, tokens, heads, kv_heads, size, padded, eps)
    _rope_store_rows(pool, (tokens + _ROWS - 1) // _ROWS, arguments)
