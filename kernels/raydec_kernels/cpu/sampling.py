"""Filtered softmax and seeded draws. Cuts are found by bisection, so the vocabulary is never sorted."""

import math
from typing import Any

import numpy as np

from raydec_kernels.cpu.jit import helper, kernel
from raydec_kernels.cpu.memory import float_from_bits, floats, ints
from raydec_kernels.cpu.simd import WIDTH, exp, first_lane, if_at_least, lane_max, lane_sum, load, maximum, splat, store
from raydec_kernels.cpu.threads import parallel
from raydec_kernels.reference.noise import FIRST_MULTIPLIER, MASK, SECOND_MULTIPLIER

_BITS_OF_ONE = 0x3F800000
_RUN = 64 * WIDTH  # floats summed in float32 before the total moves to float64


@helper
def _peak(row: int, size: int) -> Any:
    whole, peaks = size - size % WIDTH, splat(-np.inf)
    for index in range(0, whole, WIDTH):
        peaks = maximum(load(row, index), peaks)
    peak = lane_max(peaks)
    for index in range(whole, size):
        peak = max(peak, floats(row)[index])
    return peak


@helper
def _measure(weights: int, size: int, floor: Any, by_count: bool) -> float:
    """The number, or the sum, of the weights at or above `floor`."""
    whole, total = size - size % WIDTH, 0.0
    for start in range(0, whole, _RUN):
        sums = splat(0.0)
        for index in range(start, min(start + _RUN, whole), WIDTH):
            x = load(weights, index)
            sums = sums + if_at_least(x, splat(floor), splat(1.0) if by_count else x)
        total += lane_sum(sums)
    for index in range(whole, size):
        if floats(weights)[index] >= floor:
            total += 1.0 if by_count else floats(weights)[index]
    return total


@helper
def _cut(weights: int, size: int, wanted: float, by_count: bool) -> Any:
    """The highest floor in [0, 1] that keeps `wanted`. Positive floats are ordered as their bits are."""
    low, high = 0, _BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        if _measure(weights, size, float_from_bits(middle), by_count) >= wanted:
            low = middle
        else:
            high = middle - 1
    return float_from_bits(low)


@parallel
def _distribution(row: int, logits: int, filters: int, out: int, size: int) -> None:
    source, weights, options = logits + 4 * row * size, out + 4 * row * size, floats(filters + 16 * row)
    temperature, top_k, top_p, min_p = options[0], options[1], options[2], options[3]
    peak = _peak(source, size)
    if temperature == 0:
        for index in range(size):
            floats(weights)[index] = 0
        best = 0
        while best < size - 1 and floats(source)[best] != peak:
            best += 1
        floats(weights)[best] = 1
        return
    whole = size - size % WIDTH
    for index in range(0, whole, WIDTH):
        store(weights, index, exp((load(source, index) - splat(peak)) / splat(temperature)))
    for index in range(whole, size):
        floats(weights)[index] = first_lane(exp(splat((floats(source)[index] - peak) / temperature)))
    floor, by_count = np.float32(0), np.bool_(True)
    if 0 < top_k < size:
        floor = _cut(weights, size, np.float64(top_k), by_count)
    if top_p < 1:
        wanted = top_p * _measure(weights, size, floor, not by_count)
        floor = max(floor, _cut(weights, size, wanted, not by_count))
    floor = max(floor, min_p)
    total = np.float32(_measure(weights, size, floor, not by_count))
    for index in range(size):
        weight = floats(weights)[index]
        floats(weights)[index] = (weight if weight >= floor else np.float32(0)) / total


@kernel
def probabilities(pool: int, logits: int, filters: int, out: int, rows: int, size: int) -> None:
    _distribution(pool, rows, (logits, filters, out, size))


@helper
def _scramble(x: int) -> int:
    x = ((x ^ (x >> 16)) * FIRST_MULTIPLIER) & MASK
    x = ((x ^ (x >> 15)) * SECOND_MULTIPLIER) & MASK
    return x ^ (x >> 15)


@parallel
def _race(row: int, weights: int, keys: int, tokens: int, leads: int, size: int) -> None:
    source, key = weights + 4 * row * size, ints(keys)[row]
    winner, best, second = 0, 0.0, 0.0
    for start in range(0, size, WIDTH):
        # The least noise is 2^-33, so a run of tiny weights can't place.
        if start + WIDTH <= size and lane_max(load(source, start)) <= second * 2.0**-33:
            continue
        for token in range(start, min(start + WIDTH, size)):
            weight = floats(source)[token]
            uniform = (_scramble(_scramble(token ^ (key & MASK)) ^ ((key >> 32) & MASK)) + 0.5) * 2.0**-32
            if weight > second * uniform:  # the noise is at least `uniform`, so few tokens need a logarithm
                score = weight / -math.log1p(-uniform)
                if score > best:
                    winner, best, second = token, score, best
                else:
                    second = max(second, score)
    ints(tokens)[row], floats(leads)[row] = winner, best / (best + second)


@kernel
def draw(pool: int, weights: int, keys: int, tokens: int, leads: int, rows: int, size: int) -> None:
    _race(pool, rows, (weights, keys, tokens, leads, size))
