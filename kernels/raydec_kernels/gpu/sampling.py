"""Filtered softmax and seeded draws, with the noise of `reference.noise`. Cuts are found by bisection."""

import triton
import triton.language as tl

from raydec_kernels.gpu.overlap import follow
from raydec_kernels.reference.noise import FIRST_MULTIPLIER, SECOND_MULTIPLIER

_FIRST, _SECOND = tl.constexpr(FIRST_MULTIPLIER), tl.constexpr(SECOND_MULTIPLIER)
_BITS_OF_ONE = tl.constexpr(0x3F800000)


@triton.jit
def _measure(
    weights: tl.tensor, size: tl.tensor, floor: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The number, or the sum, of the weights at or above `floor`."""
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, size, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(weights + at, at < size, -1.0)
        sums += tl.where(x >= floor, 1.0 if COUNT else x, 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _cut(weights: tl.tensor, size: tl.tensor, wanted: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The highest floor in [0, 1] that keeps `wanted`. Positive floats are ordered as their bits are."""
    low, high = tl.full((), 0, tl.int32), tl.full((), _BITS_OF_ONE, tl.int32)
    while low < high:
        middle = (low + high + 1) // 2
        enough = _measure(weights, size, middle.to(tl.float32, bitcast=True), COUNT, BLOCK) >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def probabilities(
    logits: tl.tensor, filters: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    follow(OVERLAP)
    row, span = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    source, weights, options = logits + row * size, out + row * size, filters + 4 * row
    temperature, top_k, top_p, min_p = (
        tl.load(options),
        tl.load(options + 1),
        tl.load(options + 2),
        tl.load(options + 3),
    )
    peaks, places = tl.full((BLOCK,), float("-inf"), tl.float32), span
    for start in range(0, size, BLOCK):
        x = tl.load(source + start + span, start + span < size, float("-inf"))
        peaks, places = tl.maximum(peaks, x), tl.where(x > peaks, start + span, places)
    peak = tl.max(peaks, 0)
    if temperature == 0:
        best = tl.min(tl.where(peaks == peak, places, size), 0)
        for start in range(0, size, BLOCK):
            tl.store(weights + start + span, (start + span == best).to(tl.float32), start + span < size)
    else:
        for start in range(0, size, BLOCK):
            shifted = tl.load(source + start + span, start + span < size, float("-inf")) - peak
            tl.store(weights + start + span, tl.exp(shifted / temperature), start + span < size)
        tl.debug_barrier()  # a thread may read what another wrote
        floor = tl.full((), 0.0, tl.float32)
        if (top_k > 0) & (top_k < size):
            floor = _cut(weights, size, top_k, True, BLOCK)
        if top_p < 1:
            floor = tl.maximum(
                floor, _cut(weights, size, top_p * _measure(weights, size, floor, False, BLOCK), False, BLOCK)
            )
        floor = tl.maximum(floor, min_p)
        total = _measure(weights, size, floor, False, BLOCK)
        for start in range(0, size, BLOCK):
            weight = tl.load(weights + start + span, start + span < size, 0.0)
            tl.store(weights + start + span, tl.where(weight >= floor, weight / total, 0.0), start + span < size)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 15)) * _SECOND
    return x ^ (x >> 15)


@triton.jit
def _best_two(scores: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    best, at = tl.max(scores, 0, return_indices=True)
    return at, best, tl.max(tl.where(tl.arange(0, scores.shape[0]) == at, 0.0, scores), 0)


@triton.jit
def heat(
    weights: tl.tensor, keys: tl.tensor, results: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Races one block of a row's tokens. `results` is float64 [rows, blocks, 3]: its winner and two best scores."""
    follow(OVERLAP)
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    tokens, key = first + tl.arange(0, BLOCK), tl.load(keys + row)
    bits = _scramble(_scramble(tokens.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    noise = -tl.log(1.0 - (bits.to(tl.float64) + 0.5) / 4294967296.0)
    at, best, second = _best_two(tl.load(weights + row * size + tokens, tokens < size, 0.0).to(tl.float64) / noise)
    result = results + 3 * (row * tl.num_programs(1) + tl.program_id(1))
    tl.store(result, tl.minimum(first + at, size - 1).to(tl.float64))
    tl.store(result + 1, best)
    tl.store(result + 2, second)


@triton.jit
def final(
    results: tl.tensor, tokens: tl.tensor, leads: tl.tensor, heats: tl.tensor, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    follow(OVERLAP)
    row, each = tl.program_id(0), tl.arange(0, BLOCK)
    first = results + 3 * row * heats
    at, best, second = _best_two(tl.load(first + 3 * each + 1, each < heats, 0.0))
    winner = first + 3 * tl.minimum(at, heats - 1)
    tl.store(tokens + row, tl.load(winner).to(tl.int64))
    tl.store(leads + row, best / (best + tl.maximum(second, tl.load(winner + 2))))
