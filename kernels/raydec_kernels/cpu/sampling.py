"""The filtered softmax, and seeded sampling with the noise of `reference/noise.py`.

A token's weight is exp((logit - largest logit) / temperature), which lies in [0, 1]. Top-k, top-p and min-p each
amount to a threshold on the weights. The first two are found by bisection, so the vocabulary is never sorted.
"""

import math
from typing import Any

import numpy as np

from raydec_kernels.cpu.jit import helper, kernel
from raydec_kernels.cpu.memory import F32_BYTES, as_f32, as_i64, float_from_bits
from raydec_kernels.cpu.simd import (
    VEC_SIZE,
    exp,
    first_lane,
    if_at_least,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from raydec_kernels.cpu.threads import parallel_for
from raydec_kernels.reference.noise import FIRST_MULTIPLIER, SECOND_MULTIPLIER, UINT32_MASK

_FLOAT32_ONE_BITS = 0x3F800000
_FILTER_ROW_BYTES = 4 * F32_BYTES  # temperature, top-k, top-p and min-p
_FLOATS_PER_PARTIAL_SUM = 64 * VEC_SIZE  # summed in float32, before the partial sum is added to a float64 total
_MIN_NOISE = 2.0**-33  # the noise of a token whose hash is 0


@helper
def _row_max(row_ptr: int, size: int) -> Any:
    vectorized_end = size - size % VEC_SIZE
    max_by_lane = splat(-np.inf)
    for index in range(0, vectorized_end, VEC_SIZE):
        max_by_lane = maximum(load(row_ptr, index), max_by_lane)
    result = reduce_max(max_by_lane)
    for index in range(vectorized_end, size):
        result = max(result, as_f32(row_ptr)[index])
    return result


@helper
def _total_above(weights_ptr: int, size: int, threshold: Any, by_count: bool) -> float:
    """Returns the sum of the weights at or above `threshold`, or their number if `by_count` is set."""
    vectorized_end = size - size % VEC_SIZE
    total = 0.0
    for start in range(0, vectorized_end, _FLOATS_PER_PARTIAL_SUM):
        sums = splat(0.0)
        for index in range(start, min(start + _FLOATS_PER_PARTIAL_SUM, vectorized_end), VEC_SIZE):
            weights = load(weights_ptr, index)
            sums = sums + if_at_least(weights, splat(threshold), splat(1.0) if by_count else weights)
        total += reduce_sum(sums)
    for index in range(vectorized_end, size):
        if as_f32(weights_ptr)[index] >= threshold:
            total += 1.0 if by_count else as_f32(weights_ptr)[index]
    return total


@helper
def _find_threshold(weights_ptr: int, size: int, min_total: float, by_count: bool) -> Any:
    """Returns the highest threshold in [0, 1] for which `_total_above` is at least `min_total`.

    Positive floats have the same order as their bit patterns, so bisecting the bits gives an exact answer.
    """
    low = 0
    high = _FLOAT32_ONE_BITS
    while low < high:
        middle = (low + high + 1) // 2
        if _total_above(weights_ptr, size, float_from_bits(middle), by_count) >= min_total:
            low = middle
        else:
            high = middle - 1
    return float_from_bits(low)


@parallel_for
def _probabilities_task(row: int, all_logits_ptr: int, filters_ptr: int, out_ptr: int, vocab_size: int) -> None:
    logits_ptr = all_logits_ptr + F32_BYTES * row * vocab_size
    weights_ptr = out_ptr + F32_BYTES * row * vocab_size
    logits = as_f32(logits_ptr)
    weights = as_f32(weights_ptr)
    filters = as_f32(filters_ptr + _FILTER_ROW_BYTES * row)
    temperature = filters[0]
    top_k = filters[1]
    top_p = filters[2]
    min_p = filters[3]
    max_logit = _row_max(logits_ptr, vocab_size)
    if temperature == 0:
        for index in range(vocab_size):
            weights[index] = 0
        best = 0
        while best < vocab_size - 1 and logits[best] != max_logit:
            best += 1
        weights[best] = 1
        return
    vectorized_end = vocab_size - vocab_size % VEC_SIZE
    for index in range(0, vectorized_end, VEC_SIZE):
        store(weights_ptr, index, exp((load(logits_ptr, index) - splat(max_logit)) / splat(temperature)))
    for index in range(vectorized_end, vocab_size):
        weights[index] = first_lane(exp(splat((logits[index] - max_logit) / temperature)))

    # These flags are numpy values, since numba would compile the helpers again for each literal.
    by_count = np.bool_(True)
    by_sum = np.bool_(False)
    threshold = np.float32(0)
    if 0 < top_k < vocab_size:
        threshold = _find_threshold(weights_ptr, vocab_size, np.float64(top_k), by_count)
    if top_p < 1:
        min_total = top_p * _total_above(weights_ptr, vocab_size, threshold, by_sum)
        threshold = max(threshold, _find_threshold(weights_ptr, vocab_size, min_total, by_sum))
    threshold = max(threshold, min_p)
    total = np.float32(_total_above(weights_ptr, vocab_size, threshold, by_sum))
    for index in range(vocab_size):
        weight = weights[index]
        weights[index] = (weight if weight >= threshold else np.float32(0)) / total


@kernel
def probabilities(
    pool_ptr: int, logits_ptr: int, filters_ptr: int, out_ptr: int, num_rows: int, vocab_size: int
) -> None:
    _probabilities_task(pool_ptr, num_rows, (logits_ptr, filters_ptr, out_ptr, vocab_size))


@helper
def _hash32(x: int) -> int:
    x = ((x ^ (x >> 16)) * FIRST_MULTIPLIER) & UINT32_MASK
    x = ((x ^ (x >> 15)) * SECOND_MULTIPLIER) & UINT32_MASK
    return x ^ (x >> 15)


@parallel_for
def _sample_task(
    row: int, all_weights_ptr: int, noise_keys_ptr: int, tokens_ptr: int, margins_ptr: int, vocab_size: int
) -> None:
    """Finds one row's two best scores, weight / noise. It skips the noise of tokens that can't be among them."""
    weights_ptr = all_weights_ptr + F32_BYTES * row * vocab_size
    key = as_i64(noise_keys_ptr)[row]
    best_token = 0
    best_score = 0.0
    second_score = 0.0
    for start in range(0, vocab_size, VEC_SIZE):
        if start + VEC_SIZE <= vocab_size and reduce_max(load(weights_ptr, start)) <= second_score * _MIN_NOISE:
            continue  # even with the smallest noise, none of these tokens would come second
        for token in range(start, min(start + VEC_SIZE, vocab_size)):
            weight = as_f32(weights_ptr)[token]
            bits = _hash32(_hash32(token ^ (key & UINT32_MASK)) ^ ((key >> 32) & UINT32_MASK))
            uniform = (bits + 0.5) * 2.0**-32
            if weight > second_score * uniform:  # the noise is at least `uniform`, so few tokens need the logarithm
                score = weight / -math.log1p(-uniform)
                if score > best_score:
                    best_token = token
                    second_score = best_score
                    best_score = score
                else:
                    second_score = max(second_score, score)
    as_i64(tokens_ptr)[row] = best_token
    as_f32(margins_ptr)[row] = best_score / (best_score + second_score)


@kernel
def sample(
    pool_ptr: int,
    weights_ptr: int,  # [R, V]
    noise_keys_ptr: int,  # [R]
    tokens_ptr: int,  # output [R]
    margins_ptr: int,  # output [R]
    num_rows: int,
    vocab_size: int,
) -> None:
    _sample_task(pool_ptr, num_rows, (weights_ptr, noise_keys_ptr, tokens_ptr, margins_ptr, vocab_size))
