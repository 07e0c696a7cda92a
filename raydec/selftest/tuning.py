"""Times the candidate tiles of each matmul in a slice, and keeps the fastest that changes no bit."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from raydec.models.decoder import Moe, weights_of
from raydec.models.sharding import Shard
from raydec.selftest.clock import seconds_of
from raydec.selftest.findings import Check, Figures
from raydec.selftest.generated import generated_decoder
from raydec.selftest.shapes import SHAPES, TP
from raydec_kernels import PackedWeight
from raydec_kernels.gpu import GpuKernels, open_device
from raydec_kernels.gpu.tiles import NARROW, candidates, tuning_file


def tune(kernels: GpuKernels, weight: PackedWeight, tokens: int, work: Callable[[], torch.Tensor]) -> Figures:
    table, usual, expected = kernels.tiles, kernels.tiles.tile(weight, tokens), work()
    key = table.key(weight, usual.tokens)
    spoiler = torch.empty(1 << (26 if kernels.device.type == "cuda" else 0), device=kernels.device)

    def cold() -> Any:
        return spoiler.zero_(), work()  # a served weight is never in the cache

    seconds = {}
    for tile in dict.fromkeys([usual, *candidates(usual.tokens)]):
        table.tuned[key] = tile
        with suppress(OutOfResources):
            if torch.equal(work(), expected):
                seconds[tile] = seconds_of(cold, kernels.device)
    best = table.tuned[key] = min(seconds, key=seconds.__getitem__)
    table.save(tuning_file())
    return best._asdict() | {"microseconds saved": 1e6 * (seconds[usual] - seconds[best])}


def on_a_slice(shape: str) -> Iterator[Check]:
    kernels, jobs = open_device(), {}
    decoder, device = generated_decoder(SHAPES[shape], kernels, 16, Shard(0, TP)), kernels.device
    for weight in weights_of(decoder):
        for tokens in (4, 512) if weight.count <= 64 and weight is not decoder.embedding else ():
            x = torch.randn(weight.count, tokens, weight.inputs, device=device)
            key = kernels.tiles.key(weight, kernels.tiles.tile(weight, tokens).tokens)
            jobs[key] = weight, tokens, partial(kernels.matmul, x, weight)
    if isinstance(mlp := decoder.layers[-1].mlp, Moe):
        x, touched = (
            torch.randn(4, decoder.spec.hidden_size, device=device),
            torch.zeros(1, dtype=torch.int64, device=device),
        )
        work = partial(
            kernels.experts, x, *kernels.route(x, mlp.router), mlp.gate_up, mlp.down, mlp.local_experts, touched
        )
        jobs |= {kernels.tiles.key(weight, NARROW): (weight, NARROW, work) for weight in (mlp.gate_up, mlp.down)}
    for key, job in jobs.items():
        yield f"tune: {key}", partial(tune, kernels, *job)
