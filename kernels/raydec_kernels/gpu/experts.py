"""Chooses experts, groups rows by them so that each one's weights are read once, and adds up their outputs."""

import triton
import triton.language as tl

from raydec_kernels.gpu.formats import provided, sigmoid
from raydec_kernels.gpu.overlap import follow

_NONE = tl.constexpr(float("-inf"))


@triton.jit
def _in_best_groups(ranks: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    ids, totals = tl.arange(0, ranks.shape[0]), tl.full(ranks.shape, _NONE, tl.float32)
    for each in range(GROUPS):
        inside = tl.where(group == each, ranks, _NONE)
        best, at = tl.max(inside, 0, return_indices=True)
        totals = tl.where(ids == each, best + tl.max(tl.where(ids == at, _NONE, inside), 0), totals)
    kept = tl.full(ranks.shape, _NONE, tl.float32)
    for _ in range(TOP_GROUPS):
        winner = tl.argmax(totals, 0)
        kept, totals = tl.where(group == winner, ranks, kept), tl.where(ids == winner, _NONE, totals)
    return kept


@triton.jit
def choose(
    logits: tl.tensor, corrections: tl.tensor, chosen: tl.tensor, shares: tl.tensor, scale: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    NORMALIZE: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    follow(OVERLAP)
    token, ids = tl.program_id(0), tl.arange(0, BLOCK)
    row = tl.load(logits + token * EXPERTS + ids, ids < EXPERTS, 0.0)
    if SOFTCAP > 0:
        row = (2.0 * sigmoid(2.0 * row / SOFTCAP) - 1.0) * SOFTCAP
    if corrections is not None:
        scores = sigmoid(row)
        ranks = tl.where(ids < EXPERTS, scores + tl.load(corrections + ids, ids < EXPERTS, 0.0), _NONE)
    else:
        ranks = tl.where(ids < EXPERTS, row, _NONE)
        scores = tl.exp(ranks - tl.max(ranks, 0))
        scores /= tl.sum(scores, 0)
    if TOP_GROUPS < GROUPS:
        ranks = _in_best_groups(ranks, ids // (EXPERTS // GROUPS), GROUPS, TOP_GROUPS)
    places = tl.full((BLOCK,), -1, tl.int32)
    for place in range(TOP_K):
        best = tl.minimum(tl.argmax(ranks, 0), EXPERTS - 1)  # even a row of NaN must name an expert
        tl.store(chosen + token * TOP_K + place, best)
        places, ranks = tl.where(ids == best, place, places), tl.where(ids == best, _NONE, ranks)
    if NORMALIZE:
        scores /= tl.sum(tl.where(places >= 0, scores, 0.0), 0) + 1e-20
    tl.store(shares + token * TOP_K + places, scores * scale, places >= 0)


@triton.jit
def pairs_of(
    expert: tl.tensor, chosen: tl.tensor, pairs: tl.tensor, TOKENS: tl.constexpr, TOP_K: tl.constexpr
) -> tl.tensor:
    """For each token, the pair in which it chose `expert`, or else `pairs`."""
    places = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    at = tl.arange(0, TOKENS)[:, None] * TOP_K + places
    return tl.min(tl.where(tl.load(chosen + at, (at < pairs) & (places < TOP_K), -1) == expert, at, pairs), 1)


@triton.jit
def _counts(chosen: tl.tensor, pairs: tl.tensor, BINS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(0, pairs, BLOCK):
        at = start + tl.arange(0, BLOCK)
        counts += tl.histogram(tl.load(chosen + at, at < pairs, 0).to(tl.int32), BINS, at < pairs)
    return counts


@triton.jit(do_not_specialize=["pairs", "first_held", "held"])
def group_pairs(
    chosen: tl.tensor, order: tl.tensor, tiles: tl.tensor, touched: tl.tensor,
    pairs: tl.tensor, first_held: tl.tensor, held: tl.tensor,
    TOKENS: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each held expert. `tiles` is their count, then (expert, first place in `order`, rows) for each."""
    follow(OVERLAP)
    own, bins, counts = first_held + tl.program_id(0), tl.arange(0, BINS), _counts(chosen, pairs, BINS, BLOCK)
    rows = tl.where((bins >= first_held) & (bins < first_held + held), counts, 0)
    needed = (rows + TOKENS - 1) // TOKENS
    if tl.program_id(0) == 0:
        tl.store(tiles, tl.sum(needed, 0))
        tl.store(touched, tl.load(touched) + tl.sum((counts > 0).to(tl.int32), 0))
    count, first = tl.sum(tl.where(bins == own, rows, 0), 0), tl.sum(tl.where(bins < own, rows, 0), 0)
    if count > 0:
        tile = tiles + 1 + 3 * tl.sum(tl.where(bins < own, needed, 0), 0)
        for done in range(0, count, TOKENS):
            words = tile + 3 * (done // TOKENS)
            tl.store(words, tl.program_id(0))
            tl.store(words + 1, first + done)
            tl.store(words + 2, tl.minimum(count - done, TOKENS))
        for start in range(0, pairs, BLOCK):
            pair = start + tl.arange(0, BLOCK)
            mine = (tl.load(chosen + pair, pair < pairs, -1) == own).to(tl.int32)
            tl.store(order + first + tl.cumsum(mine, 0) - 1, pair, mine > 0)
            first += tl.sum(mine, 0)


@triton.jit(do_not_specialize=["first_held", "held"])
def combine(
    results: tl.tensor, chosen: tl.tensor, shares: tl.tensor, shared: tl.tensor, out: tl.tensor, touched: tl.tensor,
    hidden: tl.tensor, first_held: tl.tensor, held: tl.tensor,
    TOP_K: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """With `touched`, there are at most TOKENS, and each counts the experts that it is the first to choose."""
    follow(OVERLAP)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(TOP_K):
        pair = token * TOP_K + place
        expert = tl.load(chosen + pair) - first_held
        present = provided(columns < hidden, (expert >= 0) & (expert < held))
        total += tl.load(shares + pair) * tl.load(results + pair * hidden + columns, present, 0.0)
    if shared is not None:
        total += tl.load(shared + token * hidden + columns, columns < hidden, 0.0)
    tl.store(out + token * hidden + columns, total, columns < hidden)
    if touched is not None:
        if tl.program_id(1) == 0:
            places = tl.arange(0, triton.next_power_of_2(TOP_K))
            earlier = tl.arange(0, TOKENS * places.shape[0])
            own = tl.load(chosen + token * TOP_K + places, places < TOP_K, -2)
            repeats = own[:, None] == tl.load(chosen + earlier, earlier < token * TOP_K, -1)[None, :]
            tl.atomic_add(touched, TOP_K - tl.sum(tl.max(repeats.to(tl.int64), 1), 0), sem="relaxed")
