"""Chooses experts, sorts rows to them so that each one's weights are read once, and adds up their outputs."""

import numpy as np

from raydec_kernels.cpu.jit import helper, kernel
from raydec_kernels.cpu.memory import floats, ints
from raydec_kernels.cpu.threads import parallel

_COMBINE_ROWS = 16


@helper
def _take_best(ranks: int, count: int) -> int:
    best = 0
    for index in range(count):
        if floats(ranks)[index] > floats(ranks)[best]:
            best = index
    floats(ranks)[best] = -np.inf
    return best


@helper
def _drop_groups(ranks: int, totals: int, groups: int, size: int, keep: int) -> None:
    for group in range(groups):
        best = second = np.float32(-np.inf)
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, floats(ranks)[expert]), max(second, min(best, floats(ranks)[expert]))
        floats(totals)[group] = best + second
    for _ in range(keep):
        _take_best(totals, groups)
    for expert in range(groups * size):
        if floats(totals)[expert // size] != -np.inf:
            floats(ranks)[expert] = -np.inf


@kernel
def choose(
    scratch: int, logits: int, corrections: int, chosen: int, shares: int,
    tokens: int, experts: int, top_k: int, groups: int, top_groups: int, normalize: bool, scale: float, softcap: float,
) -> None:  # fmt: skip
    """`scratch` holds 2 floats an expert. Overwrites `logits`."""
    ranks, one = floats(scratch), np.float32(1)
    for token in range(tokens):
        row, weights = floats(logits + 4 * token * experts), floats(shares + 4 * token * top_k)
        peak, total = np.float32(-np.inf), np.float32(0)
        for expert in range(experts):
            if softcap:
                row[expert] = np.tanh(row[expert] / softcap) * softcap
            peak, ranks[expert] = max(peak, row[expert]), row[expert]
            if corrections:
                row[expert] = one / (one + np.exp(-row[expert]))
                ranks[expert] = row[expert] + floats(corrections)[expert]
        if top_groups < groups:
            _drop_groups(scratch, scratch + 4 * experts, groups, experts // groups, top_groups)
        for place in range(top_k):
            best = ints(chosen)[token * top_k + place] = _take_best(scratch, experts)
            weights[place] = row[best] if corrections else np.exp(row[best] - peak)
            total += weights[place]
        if not normalize:
            total = one if corrections else np.float32(0)
            for expert in range(0 if corrections else experts):
                total += np.exp(row[expert] - peak)
        for place in range(top_k):
            weights[place] = weights[place] / (total + np.float32(1e-20)) * np.float32(scale)


@kernel
def sort_pairs(
    first_job: int, second_job: int, places: int, x: int, inner: int, chosen: int, touched: int,
    pairs: int, top_k: int, first_held: int, held: int, hidden: int, width: int,
) -> None:  # fmt: skip
    """Writes the jobs of both matmuls, and where each (token, expert) pair went in them: -1 if nowhere."""
    experts = 0
    for pair in range(pairs):
        experts = max(experts, ints(chosen)[pair] + 1)
    cursors, count, first = ints(places + 8 * pairs), 0, 0
    for expert in range(experts):
        cursors[expert] = 0
    for pair in range(pairs):
        cursors[ints(chosen)[pair]] += 1
    for expert in range(experts):
        size, cursors[expert] = cursors[expert], first
        ints(touched)[0] += size > 0
        if size and 0 <= expert - first_held < held:
            for job in (first_job, second_job):
                words = ints(job + 16 + 24 * count)
                words[0], words[1], words[2] = expert - first_held, first, size
            count, first = count + 1, first + size
    for job in (first_job, second_job):
        ints(job)[0], ints(job)[1] = count, job + 16 + 24 * pairs
    for pair in range(pairs):
        expert, ints(places)[pair] = ints(chosen)[pair], -1
        if 0 <= expert - first_held < held:
            place = ints(places)[pair] = cursors[expert]
            ints(ints(first_job)[1])[place] = x + 4 * (pair // top_k) * hidden
            ints(ints(second_job)[1])[place] = inner + 4 * place * width
            cursors[expert] += 1


@parallel
def _combine(task: int, results: int, places: int, shares: int, out: int, tokens: int, top_k: int, hidden: int) -> None:
    for token in range(task * _COMBINE_ROWS, min(tokens, (task + 1) * _COMBINE_ROWS)):
        total = floats(out + 4 * token * hidden)
        for index in range(hidden):
            total[index] = 0
        for pair in range(token * top_k, (token + 1) * top_k):
            if ints(places)[pair] >= 0:
                result, share = floats(results + 4 * ints(places)[pair] * hidden), floats(shares)[pair]
                for index in range(hidden):
                    total[index] += share * result[index]


@kernel
def combine(pool: int, results: int, places: int, shares: int, out: int, tokens: int, top_k: int, hidden: int) -> None:
    _combine(pool, (tokens + _COMBINE_ROWS - 1) // _COMBINE_ROWS, (results, places, shares, out, tokens, top_k, hidden))
