"""RMS norms and rotary embeddings."""

import numpy as np

from raydec_kernels.cpu.jit import helper, kernel
from raydec_kernels.cpu.memory import bits_of_float, floats, ints, octets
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
def add_rms_norm(
    pool: int, residual: int, delta: int, gain: int, out: int, tokens: int, size: int, scale: float, eps: float
) -> None:
    _add_norm_rows(pool, (tokens + _ROWS - 1) // _ROWS, (residual, delta, gain, out, tokens, size, scale, eps))


@helper
def _rotate(x: int, rotation: int, half: int) -> None:
    for index in range(half):
        low, high = floats(x)[index], floats(x)[half + index]
        cos, sin = floats(rotation)[index], floats(rotation)[half + index]
        floats(x)[index], floats(x)[half + index] = low * cos - high * sin, high * cos + low * sin


@helper
def _to_fp8(value: float) -> int:
    """The nearest E4M3, with ties to even."""
    size, sign = np.float32(min(abs(value), 448.0)), bits_of_float(value) >> 24 & 0x80
    if size < 2.0**-6:
        return sign | int(np.rint(size * 512))
    bits = bits_of_float(size)
    return sign | ((bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3))


@helper
def _put(x: int, out: int, first: int, stride: int, size: int, fp8: bool) -> None:
    if fp8:
        for index in range(size):
            octets(out)[first + index * stride] = _to_fp8(floats(x)[index])
    else:
        for index in range(size):
            floats(out)[first + index * stride] = floats(x)[index]


@parallel
def _rope_store_rows(
    task: int, qkv: int, positions: int, slots: int, rotations: int, gains: int, keys: int, values: int, out: int,
    tokens: int, heads: int, kv_heads: int, size: int, padded: int, rotated: int, fp8: bool, eps: float,
) -> None:  # fmt: skip
    latent, one = keys == values, np.int64(1)  # as a literal, it would compile `_put` again
    for token in range(task * _ROWS, min(tokens, (task + 1) * _ROWS)):
        row = qkv + 4 * token * (heads + (1 if latent else 2) * kv_heads) * size
        page, offset = divmod(ints(slots)[token], PAGE_SIZE)
        for head in range(heads + kv_heads):
            source = row + 4 * head * size
            if gains:
                _rms_norm(source, gains if head < heads else gains + 4 * size, source, size, eps)
            _rotate(source, rotations + 4 * ints(positions)[token] * rotated, rotated // 2)
            if head < heads:
                _put(source, out, (token * heads + head) * size, one, size, np.bool_(False))
                continue
            cached = (page * kv_heads + head - heads) * PAGE_SIZE * padded
            if not latent:
                _put(source, keys, cached + offset, np.int64(PAGE_SIZE), size, fp8)
            _put(source if latent else source + 4 * kv_heads * size, values, cached + offset * padded, one, size, fp8)


@kernel
def rope_store(
    pool: int, qkv: int, positions: int, slots: int, rotations: int, gains: int, keys: int, values: int, out: int,
    tokens: int, heads: int, kv_heads: int, size: int, padded: int, rotated: int, fp8: bool, eps: float,
) -> None:  # fmt: skip
    """Keys are [pages, KV heads, padded, PAGE_SIZE]. Values, and a latent, are [pages, KV heads, PAGE_SIZE, padded]."""
    _rope_store_rows(
        pool, (tokens + _ROWS - 1) // _ROWS,
        (qkv, positions, slots, rotations, gains, keys, values, out, tokens, heads, kv_heads, size, padded, rotated,
         fp8, eps),
    )  # fmt: skip
