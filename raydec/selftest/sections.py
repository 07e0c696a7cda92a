"""What a self-test runs, in order."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

from raydec.core.errors import SetupError
from raydec.engine.startup.gpu import wants_gpu
from raydec.engine.startup.machine import usable_cores
from raydec.selftest import collective_checks, engine_checks, kernel_checks
from raydec.selftest.findings import Finding, run_together
from raydec.selftest.shapes import SHAPES
from raydec.worker.collectives import open_store

_USUAL_SHAPES = ["kimi int4", "qwen3.5"]


def _known(shapes: list[str]) -> list[str]:
    if unknown := set(shapes) - set(SHAPES):
        raise SetupError(f"there is no shape {min(unknown)!r}; these are: {', '.join(SHAPES)}")
    return shapes


def compile_only(architectures: list[int], shapes: list[str]) -> Iterator[Finding]:
    if not find_spec("triton"):
        raise SetupError("--compile-only needs triton: install raydec's `gpu` extra")
    from raydec.selftest.compiling import for_architectures
    from raydec_kernels.gpu.tiles import ARCHITECTURES

    if unknown := set(architectures) - set(ARCHITECTURES):
        raise SetupError(f"there is no architecture {min(unknown)}; these are: {', '.join(map(str, ARCHITECTURES))}")
    among, chosen = min(usable_cores(), 8), (architectures or list(ARCHITECTURES), _known(shapes) or list(SHAPES))
    return run_together([partial(for_architectures, *chosen, share, among) for share in range(among)])


def on_this_machine(kernels: str, tp: int, shapes: list[str], tune: bool) -> Iterator[Finding]:
    on_gpu, shapes = wants_gpu(kernels), _known(shapes) or _USUAL_SHAPES
    name = "gpu" if on_gpu else kernels
    if tune and not on_gpu:
        raise SetupError("--tune chooses a GPU's tiles, and there is no GPU here")
    among = min(usable_cores(), 8) if on_gpu else 1  # most of a GPU's checks is compiling, on one core
    yield from run_together([partial(kernel_checks.against_twins, name, share, among) for share in range(among)])
    store = open_store(collective_checks.HOST)
    yield from run_together([partial(collective_checks.as_rank, on_gpu, rank, tp, store.port) for rank in range(tp)])
    for shape in shapes:
        if tune:
            from raydec.selftest import tuning

            yield from run_together([partial(tuning.on_a_slice, shape)])
        yield from run_together([partial(engine_checks.on_a_slice, name, shape)])
    yield from run_together([partial(kernel_checks.against_bandwidth, name)])
