"""Checks the GPU kernels at start-up, and replaces any fast path that fails with its plain one."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial

import torch

from raydec.core.errors import SetupError
from raydec.models.spec import ModelSpec
from raydec.worker.cuda_graphs import graph_capture, launcher_of
from raydec_kernels import Kernels, WeightMatrix
from raydec_kernels.check_cases import UNQUANTIZED, WEIGHT_FORMATS, random_matrix
from raydec_kernels.checks import KernelMismatch, check

FallbackCallback = Callable[[str, str], None]  # takes the name of a fast path, and why it can't be used

_FP4_CHECK_BY_SCALE_TYPE = {"U8": "mxfp4", "F8_E4M3": "nvfp4"}
# The fast paths to try without, when a check fails. Those that cost the least speed come first.
_SUSPECTS = ("pdl", "fused_moe", "fused_mla", "block_scaled", "wide_tiles", "cuda_graphs")
_GRAPH_CHECK_WIDTH = 1024
_GRAPH_CHECK_ROWS = 3


def warn_of_fallback(fast_path: str, cause: str) -> None:
    warnings.warn(f"the fast path {fast_path} is disabled: {cause}", stacklevel=2)


def kernel_checks_for(spec: ModelSpec, cache_dtype: str, context_parallel: bool = False) -> list[str]:
    """The names of the checks in `raydec_kernels.checks` that cover the kernels that this model uses."""
    names = {UNQUANTIZED, "norm", "sampling"}
    for layer in set(spec.layers):
        for sublayer in (layer.attention, layer.mlp):
            names |= sublayer.kernel_checks(cache_dtype, context_parallel)
    for scheme in spec.quantization.schemes:
        weight_format = _FP4_CHECK_BY_SCALE_TYPE.get(scheme.scale_type or "", scheme.kind)
        names.add(weight_format)
        if scheme.zero_points_suffix:
            names.add("int4 with zeros")
        elif not scheme.block[1]:  # one scale covers a whole row
            weight_format = "fp8 by channel"
            names.add(weight_format)
        if scheme.quantized_inputs and f"block-scaled {weight_format}" in WEIGHT_FORMATS:
            names.add(f"block-scaled {weight_format}")
    if spec.quantization.on_load:
        names |= {spec.quantization.on_load, "int8"}  # some matrices always get 8 bits
    return sorted(names)


def check_graph_replay(kernels: Kernels) -> None:
    """Raises `KernelMismatch` unless a CUDA graph of dependent kernels gives the bits that they give eagerly."""
    capture = graph_capture(kernels)
    if capture is None:
        return
    with torch.random.fork_rng(devices=[]):
        weight = kernels.pack([WeightMatrix(random_matrix(UNQUANTIZED, _GRAPH_CHECK_WIDTH, _GRAPH_CHECK_WIDTH))])
        x = torch.randn(_GRAPH_CHECK_ROWS, _GRAPH_CHECK_WIDTH).to(kernels.device)
    norm_weight = torch.ones_like(x[0])

    def run() -> torch.Tensor:
        return kernels.matmul(kernels.add_rms_norm(kernels.matmul(x, weight), None, 0.0, norm_weight, 1e-6), weight)

    run()  # this compiles the kernels, which must not happen during a capture
    replay = capture(run)
    x.add_(1)  # the replay must read its input again
    if not torch.equal(replay(), run()):
        raise KernelMismatch("a CUDA graph's replay differs from the same kernels run eagerly")


def _failure_of(run_check: Callable[[], object]) -> str | None:
    try:
        run_check()
    except Exception as error:  # besides a mismatch, Triton's compiler and the CUDA driver raise kinds of their own
        return str(error) if isinstance(error, KernelMismatch) else f"{type(error).__name__}: {error}"
    return None


def _pass_by_disabling(run_check: Callable[[], object], disabled: set[str], on_fallback: FallbackCallback) -> None:
    """Adds to `disabled` as few fast paths as the check needs in order to pass, or raises `SetupError`."""
    cause = _failure_of(run_check)
    if cause is None:
        return
    suspects = [fast_path for fast_path in _SUSPECTS if fast_path not in disabled]
    disabled.update(suspects)
    if _failure_of(run_check):
        raise SetupError(
            f"{cause}; run `raydec selftest` for details. After a CUDA fault no later check can pass, so "
            "disable_fast_paths=all may still help. Otherwise, set kernels to cpu"
        )
    for fast_path in reversed(suspects):
        disabled.remove(fast_path)
        if _failure_of(run_check):
            disabled.add(fast_path)
            on_fallback(fast_path, cause)


def check_kernels(
    kernels: Kernels,
    names: Iterable[str],
    on_fallback: FallbackCallback = warn_of_fallback,
    min_across_ranks: Callable[[int], int] = int,
) -> None:
    """Runs the named checks on the GPU back end. Call it before packing any weight, which depends on the fast paths.

    A fast path that one rank can't use is disabled on all, since they must compute the same routing and padding.
    """
    launcher = launcher_of(kernels)
    if launcher is None or kernels.device.type == "meta":  # a dry run has no values to check
        return
    disabled = launcher.disabled_fast_paths
    for name in names:
        _pass_by_disabling(partial(check, kernels, name), disabled, on_fallback)
    _pass_by_disabling(partial(check_graph_replay, kernels), disabled, on_fallback)
    for fast_path in _SUSPECTS:
        if not min_across_ranks(int(launcher.uses(fast_path))) and launcher.uses(fast_path):
            disabled.add(fast_path)
            on_fallback(fast_path, "it failed on another rank")
