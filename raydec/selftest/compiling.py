"""Compiles every GPU kernel without a GPU, by running real-sized models on the meta device."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from raydec.core.scheduling.step_plan import Segment
from raydec.models.capacity import CacheConfig
from raydec.models.sharding import Shard
from raydec.selftest.findings import Check, Figures
from raydec.selftest.generated import generated_decoder
from raydec.selftest.shapes import SHAPES, TP
from raydec.worker.gpu_model_runner import GpuModelRunner
from raydec_kernels.gpu import GpuKernels
from raydec_kernels.gpu.tiles import TileTable

Call = tuple[Any, tuple[int, ...], tuple[Any, ...], dict[str, Any]]
_INSTRUCTIONS = ("tcgen05.mma", "wgmma.mma_async", "mma.sync")


def _calls(table: TileTable, shapes: list[str]) -> dict[str, list[Call]]:
    """Each operation's launches in a decode and in a prefill."""
    calls: dict[str, list[Call]] = {}
    kernels = GpuKernels(
        torch.device("meta"), torch.bfloat16, table, lambda name, *call: calls.setdefault(name, []).append(call)
    )
    for shape in shapes:
        spec = SHAPES[shape]
        decoder = generated_decoder(
            replace(spec, layers=tuple(dict.fromkeys(spec.layers))), kernels, 1024, Shard(0, TP)
        )
        for fp8 in (False, True):
            runner = GpuModelRunner(decoder, CacheConfig(pages=64, fp8=fp8), 1024, None)
            logits, _ = [runner.run([Segment("a", [0] * count, 0, [0] * 32, count)]) for count in (512, 1)][-1]
        assert logits is not None
        kernels.sample(kernels.probabilities(logits, logits.new_empty(1, 4)), logits.new_empty(1, dtype=torch.int64))
    kernels.page_keys(kernels.new_cache(1, 2, 128), torch.tensor([0]))
    return calls


def _usage(compiled: Any) -> tuple[int, int]:
    """Registers, and the bytes of stack that they spill to."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", text)[0]
    return int(registers), int(stack)


def _compile(calls: list[Call], table: TileTable) -> Figures:
    every = (kernel.warmup(*arguments, grid=grid, **options) for kernel, grid, arguments, options in calls)
    variants = list({compiled.hash: compiled for compiled in every}.values())
    registers, spills = map(max, zip(*map(_usage, variants), strict=True))
    if (shared := max(compiled.metadata.shared for compiled in variants)) > table.limits.shared_bytes:
        raise MemoryError(f"it needs {shared} bytes of shared memory, and there are {table.limits.shared_bytes}")
    found = [name for name in _INSTRUCTIONS if any(re.search(rf"\b{name}", c.asm["ptx"]) for c in variants)]
    return {
        "variants": len(variants),
        "registers": registers,
        "spills": spills,
        "shared memory": shared,
        "tensor cores": " and ".join(found) or "none",
    }


def for_architectures(architectures: list[int], shapes: list[str], share: int, among: int) -> Iterator[Check]:
    """One process's share of the operations. Figures are the largest of an operation's variants."""
    for architecture in architectures:
        # Triton asks its driver only these before it compiles, so its cache gets the keys that a real GPU looks up.
        driver = SimpleNamespace(
            get_current_target=partial(GPUTarget, "cuda", architecture, 32),
            get_current_device=partial(int, architecture),
            get_current_stream=lambda _: 0,
        )
        triton.runtime.driver.set_active(driver)
        table = TileTable(architecture)
        for operation, calls in sorted(_calls(table, shapes).items())[share::among]:
            yield f"sm_{architecture} {operation}", partial(_compile, calls, table)
