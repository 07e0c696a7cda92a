"""The filtered softmax, and seeded sampling with the noise of `reference/noise.py`.

A token's weight is exp((logit - largest logit) / temperature), which lies in [0, 1]. Top-k, top-p and min-p each
amount to a threshold on the weights. The first two are found by bisection, so the vocabulary is never sorted.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from raydec_kernels.gpu.launcher import Launcher, block_size_for, no_spill_options
from raydec_kernels.gpu.pdl import wait_for_previous_kernel
from raydec_kernels.reference.noise import FIRST_MULTIPLIER, SECOND_MULTIPLIER

_FIRST_MULTIPLIER = tl.constexpr(FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(SECOND_MULTIPLIER)
_FLOAT32_ONE_BITS = tl.constexpr(0x3F800000)
_SOFTMAX_BLOCK_SIZE = 8192  # tokens per iteration
_SAMPLE_BLOCK_SIZE = 1024  # tokens per program


@triton.jit
def _total_above(
    weights_ptr: tl.tensor, size: tl.tensor, threshold: tl.tensor, BY_COUNT: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    """Returns the sum of the weights at or above `threshold`, or their number if BY_COUNT is set."""
    sums = tl.zeros((BLOCK_SIZE,), tl.float32)
    for start in range(0, size, BLOCK_SIZE):
        tokens = start + tl.arange(0, BLOCK_SIZE)
        weights = tl.load(weights_ptr + tokens, tokens < size, -1.0)
        sums += tl.where(weights >= threshold, 1.0 if BY_COUNT else weights, 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _find_threshold(
    weights_ptr: tl.tensor, size: tl.tensor, min_total: tl.tensor, BY_COUNT: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    """Returns the highest threshold in [0, 1] for which `_total_above` is at least `min_total`.

    Positive floats have the same order as their bit patterns, so bisecting the bits gives an exact answer.
    """
    low = tl.full((), 0, tl.int32)
    high = tl.full((), _FLOAT32_ONE_BITS, tl.int32)
    while low < high:
        middle = (low + high + 1) // 2
        enough = _total_above(weights_ptr, size, middle.to(tl.float32, bitcast=True), BY_COUNT, BLOCK_SIZE) >= min_total
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def probabilities_kernel(
    all_logits_ptr: tl.tensor,  # [R, size]
    all_filters_ptr: tl.tensor,  # [R, 4]
    out_ptr: tl.tensor,  # [R, size]
    size: tl.tensor,  # of the vocabulary
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program handles one row."""
    wait_for_previous_kernel(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.arange(0, BLOCK_SIZE)
    logits_ptr = all_logits_ptr + row * size
    weights_ptr = out_ptr + row * size
    filters_ptr = all_filters_ptr + 4 * row
    temperature = tl.load(filters_ptr)
    top_k = tl.load(filters_ptr + 1)
    top_p = tl.load(filters_ptr + 2)
    min_p = tl.load(filters_ptr + 3)
    # For each offset within a block: the largest logit so far, and the first token that has it.
    maxima = tl.full((BLOCK_SIZE,), float("-inf"), tl.float32)
    argmaxima = offsets
    for start in range(0, size, BLOCK_SIZE):
        logits = tl.load(logits_ptr + start + offsets, start + offsets < size, float("-inf"))
        new_maxima = tl.maximum(maxima, logits)
        argmaxima = tl.where(logits > maxima, start + offsets, argmaxima)
        maxima = new_maxima
    max_logit = tl.max(maxima, 0)
    if temperature == 0:
        best = tl.min(tl.where(maxima == max_logit, argmaxima, size), 0)
        for start in range(0, size, BLOCK_SIZE):
            block_ptrs = weights_ptr + start + offsets
            tl.store(block_ptrs, (start + offsets == best).to(tl.float32), start + offsets < size)
    else:
        for start in range(0, size, BLOCK_SIZE):
            logits = tl.load(logits_ptr + start + offsets, start + offsets < size, float("-inf"))
            shifted = logits - max_logit
            tl.store(weights_ptr + start + offsets, tl.exp(shifted / temperature), start + offsets < size)
        tl.debug_barrier()  # a thread may go on to read weights that another thread wrote
        threshold = tl.full((), 0.0, tl.float32)
        if (top_k > 0) & (top_k < size):
            threshold = _find_threshold(weights_ptr, size, top_k, True, BLOCK_SIZE)
        if top_p < 1:
            min_total = top_p * _total_above(weights_ptr, size, threshold, False, BLOCK_SIZE)
            threshold = tl.maximum(threshold, _find_threshold(weights_ptr, size, min_total, False, BLOCK_SIZE))
        threshold = tl.maximum(threshold, min_p)
        total = _total_above(weights_ptr, size, threshold, False, BLOCK_SIZE)
        for start in range(0, size, BLOCK_SIZE):
            block_ptrs = weights_ptr + start + offsets
            weights = tl.load(block_ptrs, start + offsets < size, 0.0)
            tl.store(block_ptrs, tl.where(weights >= threshold, weights / total, 0.0), start + offsets < size)


def probabilities(launcher: Launcher, logits: Tensor, filters: Tensor) -> Tensor:
    num_rows, vocab_size = logits.shape
    out = launcher.empty(num_rows, vocab_size)
    launcher.run(
        "sampling",
        probabilities_kernel,
        (num_rows,),
        logits.contiguous(),
        filters.contiguous(),
        out,
        vocab_size,
        BLOCK_SIZE=_SOFTMAX_BLOCK_SIZE,
        **no_spill_options(num_warps=16),
    )
    return out


@triton.jit
def _hash32(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST_MULTIPLIER
    x = (x ^ (x >> 15)) * _SECOND_MULTIPLIER
    return x ^ (x >> 15)


@triton.jit
def _top_two(scores: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the best score's index, the best score, and the second-best score. No score may be negative."""
    best, best_index = tl.max(scores, 0, return_indices=True)
    second = tl.max(tl.where(tl.arange(0, scores.shape[0]) == best_index, 0.0, scores), 0)
    return best_index, best, second


@triton.jit
def sample_blocks_kernel(
    weights_ptr: tl.tensor,  # [R, vocab_size]
    noise_keys_ptr: tl.tensor,  # [R]
    partials_ptr: tl.tensor,  # output, float64 [R, blocks, 3]: the best token, its score, and the second-best score
    vocab_size: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Finds the two best scores, weight / noise, in one block of the vocabulary. The grid is (rows, blocks)."""
    wait_for_previous_kernel(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    first_token = tl.program_id(1) * BLOCK_SIZE
    tokens = first_token + tl.arange(0, BLOCK_SIZE)
    key = tl.load(noise_keys_ptr + row)
    bits = _hash32(_hash32(tokens.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    uniform = (bits.to(tl.float64) + 0.5) / 4294967296.0
    noise = -tl.log(1.0 - uniform)
    weights = tl.load(weights_ptr + row * vocab_size + tokens, tokens < vocab_size, 0.0)
    best_index, best, second = _top_two(weights.to(tl.float64) / noise)
    partial_ptr = partials_ptr + 3 * (row * tl.num_programs(1) + tl.program_id(1))
    tl.store(partial_ptr, tl.minimum(first_token + best_index, vocab_size - 1).to(tl.float64))
    tl.store(partial_ptr + 1, best)
    tl.store(partial_ptr + 2, second)


@triton.jit
def sample_merge_kernel(
    partials_ptr: tl.tensor,
    tokens_ptr: tl.tensor,  # output [R]
    margins_ptr: tl.tensor,  # output [R]
    num_blocks: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Picks the best of a row's blocks. One program handles one row."""
    wait_for_previous_kernel(USE_PDL)
    row = tl.program_id(0)
    blocks = tl.arange(0, BLOCK_SIZE)
    row_ptr = partials_ptr + 3 * row * num_blocks
    best_block, best, second = _top_two(tl.load(row_ptr + 3 * blocks + 1, blocks < num_blocks, 0.0))
    partial_ptr = row_ptr + 3 * tl.minimum(best_block, num_blocks - 1)
    tl.store(tokens_ptr + row, tl.load(partial_ptr).to(tl.int64))
    # The runner-up is either another block's best, or the winning block's second best.
    tl.store(margins_ptr + row, best / (best + tl.maximum(second, tl.load(partial_ptr + 2))))


def sample(launcher: Launcher, weights: Tensor, noise_keys: Tensor) -> tuple[Tensor, Tensor]:
    num_rows, vocab_size = weights.shape
    num_blocks = cdiv(vocab_size, _SAMPLE_BLOCK_SIZE)
    partials = launcher.empty(num_rows, num_blocks, 3, dtype=torch.float64)
    tokens = launcher.empty(num_rows, dtype=torch.int64)
    margins = launcher.empty(num_rows)
    launcher.run(
        "sampling",
        sample_blocks_kernel,
        (num_rows, num_blocks),
        weights.contiguous(),
        noise_keys,
        partials,
        vocab_size,
        BLOCK_SIZE=_SAMPLE_BLOCK_SIZE,
        num_warps=8,
    )
    launcher.run(
        "sampling",
        sample_merge_kernel,
        (num_rows,),
        partials,
        tokens,
        margins,
        num_blocks,
        BLOCK_SIZE=block_size_for(num_blocks),
    )
    return tokens, margins
