"""Each operation against its twin, on sizes that miss the tiles, and for batch invariance.

A case takes the kernels and a list of chunk sizes. It works through its rows in those chunks, and returns one row
of results for each.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raydec_kernels.interface import (
    GATES,
    PAGE_SIZE,
    AttentionMetadata,
    DeltaRule,
    DeltaState,
    ExpertRouter,
    Kernels,
    WeightMatrix,
)
from raydec_kernels.quantized import FP4, FP8, INT4, Matrix, Quantized
from raydec_kernels.reference import ReferenceKernels

Case = Callable[[Kernels, list[int]], Tensor]
_ROWS = 19
_CHUNKS = [1, 2, 16]
_TOLERANCES = {torch.float32: 3e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}  # of the largest result
_FORMS = {
    "int4": (INT4, torch.bfloat16, 32),
    "int4 with zeros": (INT4, torch.float32, 8),
    "nvfp4": (FP4, torch.float8_e4m3fn, 16),
    "mxfp4": (FP4, torch.uint8, 32),
    "mxfp4 in cut groups": (FP4, torch.uint8, 16),
    "fp8": (FP8, torch.float32, 32),
    "fp8 by channel": (FP8, torch.float32, 0),
}


class KernelMismatch(Exception):
    pass


def random_matrix(form: str, outputs: int, inputs: int) -> Matrix:
    if form == "matmul":
        return (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
    kind, scale_type, group = _FORMS[form]
    codes = torch.randint(256, (outputs, inputs if kind == FP8 else inputs // 2), dtype=torch.uint8)
    codes[(codes & 127 == 127) & (kind == FP8)] = 0  # NaN in E4M3
    grid = (outputs, inputs // (group or inputs))
    scales = (torch.randint(125, 128, grid) if scale_type == torch.uint8 else torch.randn(grid)).to(scale_type)
    zeros = torch.randint(16, grid, dtype=torch.uint8) if "zeros" in form else None
    return Quantized(kind, codes, scales, (1 + torch.rand(outputs)) / inputs**0.5 / (100 if kind == FP8 else 5), zeros)


def _random(kernels: Kernels, *shape: int) -> Tensor:
    return torch.randn(shape).to(kernels.device)


def _matmul(form: str, kernels: Kernels, chunks: list[int]) -> Tensor:
    first = kernels.pack([WeightMatrix(random_matrix(form, 37, 1120), random_matrix(form, 37, 1120), torch.randn(74))])
    stack = kernels.pack([WeightMatrix(random_matrix(form, 21, 160), None, torch.randn(21)) for _ in range(2)], 2)

    def run(x: Tensor) -> Tensor:
        stacked = kernels.matmul(x[:, :320].unflatten(1, (2, -1)).transpose(0, 1), stack)
        return torch.cat([kernels.matmul(x, first), *stacked], dim=1)

    return torch.cat([run(x) for x in _random(kernels, _ROWS, 1120).split(chunks)])


def _experts(form: str, sigmoid: bool, kernels: Kernels, chunks: list[int]) -> Tensor:
    """The router's sums are exact in any order and precision, so that every back end makes the same choice."""
    held, clamp = (range(2, 5), (1.7, 0.8)) if sigmoid else (range(6), None)
    router = ExpertRouter(kernels.pack([WeightMatrix((torch.randint(-8, 9, (6, 64)) / 64).bfloat16())]), 3, not sigmoid)
    if sigmoid:
        router = replace(router, corrections=_random(kernels, 6) / 4, groups=3, top_groups=2, scale=2.5, softcap=2.0)
    pairs = [WeightMatrix(random_matrix(form, 32, 64), random_matrix(form, 32, 64), torch.randn(64)) for _ in held]
    weights = (
        kernels.pack(pairs, len(held), clamp),
        kernels.pack([WeightMatrix(random_matrix(form, 64, 32)) for _ in held], len(held)),
    )

    def run(x: Tensor) -> Tensor:
        touched, (chosen, shares) = x.new_zeros(1, dtype=torch.int64), kernels.route(x, router)
        out = kernels.experts(x, chosen, shares, *weights, held, touched, x / 8 if sigmoid else None)
        return torch.cat([out, shares, (touched - len(chosen.unique())).expand(len(x), 1)], dim=1)

    return torch.cat([run(x) for x in _random(kernels, _ROWS, 64).round().split(chunks)])


def _norm(kernels: Kernels, chunks: list[int]) -> Tensor:
    table, gain = kernels.pack([WeightMatrix(random_matrix("matmul", 77, 70))]), _random(kernels, 70)

    def run(tokens: Tensor, x: Tensor) -> Tensor:
        residual = kernels.embed(tokens, table, 8.0)
        normed = [
            kernels.add_rms_norm(x[:, 3:73], None, 0.0, gain, 1e-5),
            kernels.add_rms_norm(residual, x[:, :70], 0.3, gain, 1e-5),
        ]
        return torch.cat(
            [*normed, residual, *(kernels.gate(residual, 3 * x[:, :7], each) / 8 for each in GATES)], dim=1
        )

    tokens = torch.randint(77, (_ROWS,)).to(kernels.device)
    return torch.cat(list(map(run, tokens.split(chunks), _random(kernels, _ROWS, 80).split(chunks))))


def _ragged(kernels: Kernels, table: Tensor, *spans: range) -> AttentionMetadata:
    positions = torch.tensor([position for span in spans for position in span])
    owners = torch.tensor([owner for owner, span in enumerate(spans) for _ in span])
    slots = table[owners, positions // PAGE_SIZE % table.shape[1]] * PAGE_SIZE + positions % PAGE_SIZE
    starts = torch.tensor([0, *itertools.accumulate(map(len, spans))])
    return AttentionMetadata(*(tensor.to(kernels.device) for tensor in (positions, positions, slots, starts, table)))


def _attention(kernels: Kernels, chunks: list[int], window: int = 0, fp8: bool = False, latent: bool = False) -> Tensor:
    """After 250 cached tokens, beside a short sequence, over scattered pages whose unused slots hold NaN."""
    kv_heads, size, pages = (1, 40, 17) if latent else (2, 24, 4 if window else 17)
    host, cache = (kernels.new_cache(2 * pages, kv_heads, size, fp8, latent, on_host) for on_host in (True, False))
    for tensor in (host.keys, host.values):
        tensor.copy_(torch.full(tensor.shape, math.nan))
    table, angles = torch.randperm(2 * pages).view(2, -1), torch.arange(270)[:, None] * 0.7 ** torch.arange(4)
    rotations, width = (
        torch.cat([angles.cos(), angles.sin()], dim=1).to(kernels.device),
        (4 + (2 - latent) * kv_heads) * size,
    )
    gains = None if latent or fp8 else 1 + _random(kernels, 2, size) / 4
    sinks, rows = _random(kernels, 4) if window else None, _random(kernels, 250 + _ROWS, width)
    before = range(250 - window if window else 0, 250)
    keys_only = rows[before.start : 250, 3 * size :].clone()  # and one query head
    kernels.rope_store(keys_only, _ragged(kernels, table, before), rotations, gains, 1e-6, host)
    everything = torch.arange(2 * pages * kv_heads)
    kernels.copy_pages(host, cache, everything, everything)
    results = []
    for count, end in zip(chunks, itertools.accumulate(chunks), strict=True):
        batch = _ragged(kernels, table.flip(0), range(2), own := range(250 + end - count, 250 + end))
        queries = kernels.rope_store(
            torch.cat([rows[:2], rows[own.start : own.stop]]), batch, rotations, gains, 1e-6, cache
        )
        results.append(kernels.attend(queries, batch, cache, 0.4, window, sinks)[2:])
    keys = kernels.page_keys(cache, table[0, 250 // PAGE_SIZE % pages, None])[0, 0, 10]
    return torch.cat([torch.cat(results), keys.expand(_ROWS, -1) / 4], dim=1)


def _delta(kernels: Kernels, chunks: list[int]) -> Tensor:
    """Each pass ends in a wrong row, and leaves its last right one for the next to replay."""
    rule = DeltaRule(1, _random(kernels, 4, 50), _random(kernels, 2).abs() / 4, _random(kernels, 2))
    state = DeltaState(*(torch.full(shape, math.nan, device=kernels.device) for shape in [(2, 2, 6, 19), (2, 7, 54)]))
    x, results, absorbed = _random(kernels, _ROWS, 54), [], 0
    for count, end in zip(chunks, itertools.accumulate(chunks), strict=True):
        batch = _ragged(kernels, torch.zeros(1, 1, dtype=torch.int64), range(end - count, end + 1))
        spans, absorbed = torch.tensor([[1, absorbed, end - 1]], device=kernels.device), end - 1
        results.append(kernels.gated_delta(torch.cat([x[end - count : end], -x[:1]]), batch, spans, rule, state)[:-1])
    return torch.cat(results)


def _sampling(kernels: Kernels, chunks: list[int]) -> Tensor:
    kinds: list[Any] = [
        (0, 0, 1, 0),
        (1, 0, 1, 0),
        (0.7, 5, 1, 0),
        (1.3, 0, 0.8, 0),
        (1, 0, 1, 0.1),
        (2, 40, 0.9, 0.05),
    ]
    filters = torch.tensor(kinds + kinds[:2] * _ROWS, device=kernels.device)[:_ROWS]
    logits, keys = 3 * _random(kernels, _ROWS, 9001), torch.randint(-(2**63), 2**63 - 1, (_ROWS,)).to(kernels.device)
    logits[:, 2] = -math.inf

    def run(logits: Tensor, filters: Tensor, keys: Tensor) -> Tensor:
        tokens, leads = kernels.sample(weights := kernels.probabilities(logits, filters), keys.clone())
        return torch.cat([weights, torch.zeros_like(weights).scatter_(1, tokens[:, None], 1.0), leads[:, None]], dim=1)

    return torch.cat(list(map(run, logits.split(chunks), filters.split(chunks), keys.split(chunks))))


CASES: dict[str, Case] = {
    **{form: partial(_matmul, form) for form in ("matmul", *_FORMS)},
    "experts": partial(_experts, "matmul", False),
    "int4 experts, by sigmoid": partial(_experts, "int4", True),
    "norm": _norm,
    "attention": _attention,
    "attention in a window, with sinks": partial(_attention, window=37),
    "attention over fp8": partial(_attention, fp8=True),
    "mla": partial(_attention, latent=True),
    "mla over fp8": partial(_attention, latent=True, fp8=True),
    "delta": _delta,
    "sampling": _sampling,
}


def _results(name: str, runs: list[tuple[Kernels, list[int]]]) -> Iterator[Tensor]:
    for kernels, chunks in runs:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            result = CASES[name](kernels, chunks).cpu()
        yield result


def check(kernels: Kernels, name: str) -> float:
    """Returns the error, as a share of the largest result."""
    twin, whole, chunked = _results(name, [(ReferenceKernels(), [_ROWS]), (kernels, [_ROWS]), (kernels, _CHUNKS)])
    error = float((whole - twin).abs().max() / twin.abs().max())
    if not error <= _TOLERANCES[kernels.dtype]:
        raise KernelMismatch(f"the {kernels.name} kernels are off by {error:.2g} of the result in: {name}")
    if not torch.equal(whole, chunked):
        raise KernelMismatch(f"the {kernels.name} kernels round differently from batch to batch in: {name}")
    return error
