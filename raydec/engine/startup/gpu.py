"""Starts a model on a GPU: checks the kernels that it will use, sizes its cache, and captures its steps."""

import os
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import torch

from raydec.core.errors import SetupError
from raydec.core.settings import EngineSettings
from raydec.engine.startup.memory_budget import stored_page_bytes
from raydec.engine.startup.resolved_config import ResolvedConfig, ResolvedModel
from raydec.models.capacity import PAGE_SIZE, CacheConfig, pages_for
from raydec.models.decoder import Decoder
from raydec.models.sharding import Shard
from raydec.models.sizes import page_bytes, state_bytes, weight_bytes
from raydec.models.spec import AttentionSpec, MlaSpec, MoeSpec
from raydec.worker.cuda_graphs import cuda_graphs
from raydec.worker.gpu_model_runner import GpuModelRunner
from raydec_kernels import Kernels
from raydec_kernels.checks import KernelMismatch, check

_SPARE_BYTES = 2 << 30  # for logits, the allocator's slack and a drafter's CUDA context


def wants_gpu(kernels: str, here: bool = True) -> bool:
    """`auto` can only look at this machine, so a cluster that is joined must say `gpu`."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return False
    return kernels == "gpu" or (kernels == "auto" and here and torch.cuda.is_available() and bool(find_spec("triton")))


def check_gpu_count(settings: EngineSettings, replicas_here: int) -> None:
    if (needed := settings.ranks * replicas_here) > (found := torch.cuda.device_count()):
        raise SetupError(
            f"each rank needs a GPU of its own: that is {needed}, and torch finds {found}; or use kernels cpu"
        )


def cases_for(model: ResolvedModel) -> list[str]:
    """The checks that cover its operations."""
    names, over = {"matmul", "norm", "sampling"}, " over fp8" * model.cache_config.fp8
    for layer in set(model.spec.layers):
        if isinstance(layer.attention, AttentionSpec):
            names.add(f"attention{over}")
            if layer.attention.window or layer.attention.sinks:
                names.add("attention in a window, with sinks")
        else:
            names.add(f"mla{over}" if isinstance(layer.attention, MlaSpec) else "delta")
        if isinstance(layer.mlp, MoeSpec):
            names.add("int4 experts, by sigmoid" if layer.mlp.corrections else "experts")
    for scheme in model.spec.quantization.schemes:
        names.add({"U8": "mxfp4", "F8_E4M3": "nvfp4"}.get(scheme.scale_type or "", scheme.kind))
        names |= {"int4 with zeros"} if scheme.zeros else {"fp8 by channel"} if not scheme.block[1] else set()
    return sorted(names | ({"int4"} if model.spec.quantization.on_load else set()))


def check_kernels(kernels: Kernels, model: ResolvedModel) -> None:
    try:
        for name in cases_for(model):
            check(kernels, name)
    except KernelMismatch as error:
        raise SetupError(f"{error}; `raydec selftest` says more, and kernels cpu avoids them") from error


def _pages_that_fit(resolved: ResolvedConfig, decoder: Decoder, warm: Callable[[CacheConfig], GpuModelRunner]) -> int:
    """Measured beside a runner that has everything but its pages, and has run its largest step."""
    model, shard = resolved.target, decoder.shard
    drafters = list(resolved.draft_models.values()) if shard.is_last_stage and not shard.tp_rank else []
    rehearsal = warm(replace(model.cache_config, pages=1))
    free = torch.cuda.mem_get_info()[0] - _SPARE_BYTES
    del rehearsal
    inline = getattr(resolved.settings, "drafter_mode", "inline") == "inline"
    for drafter in drafters:
        spec, cache_config = drafter.spec, drafter.cache_config
        free -= (
            2 * len(drafter.learned.taps) * spec.hidden_size * model.spec.hidden_size if drafter.learned else 0
        )  # its fc
        if inline:  # it will load here; an actor has done so already
            free -= weight_bytes(spec, Shard()) + state_bytes(spec, Shard(), cache_config)
            free -= cache_config.pages * page_bytes(spec, Shard(), cache_config)
    a_page = page_bytes(model.spec, shard, model.cache_config) + stored_page_bytes(drafters)
    return min(free // max(a_page, 1), model.cache_config.pages)


def start_on_device(
    resolved: ResolvedConfig, model: ResolvedModel, decoder: Decoder, least: Callable[[int], int]
) -> GpuModelRunner:
    """`least` is the least of a value over the replica's ranks, and waits for all of them."""
    length, cache_config = resolved.positions(model), model.cache_config
    if decoder.kernels.device.type != "cuda":
        return GpuModelRunner(decoder, cache_config, length, None)

    @torch.inference_mode()
    def warm(cache_config: CacheConfig) -> GpuModelRunner:
        torch.cuda.empty_cache()
        runner = GpuModelRunner(decoder, cache_config, length, cuda_graphs())
        runner.warm_up(cache_config.step_tokens)
        torch.cuda.synchronize()
        return runner

    least(0)  # so that no collective waits for a rank that is still loading
    if model is resolved.target and not resolved.settings.kv_cache_tokens and not cache_config.residency:
        cache_config = replace(cache_config, pages=least(_pages_that_fit(resolved, decoder, warm)))
        if cache_config.pages < pages_for(length):
            room = max(cache_config.pages, 0) * PAGE_SIZE
            raise SetupError(f"the GPUs have room for {room} tokens of cache, not {length}; lower max_model_len")
    return warm(cache_config)
