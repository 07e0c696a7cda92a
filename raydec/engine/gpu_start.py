"""Starts a model on a GPU: checks the kernels that it will use, sizes its cache, and captures its steps."""

import os
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import torch

from raydec.core.errors import SetupError
from raydec.core.settings import EngineSettings
from raydec.engine.blueprint import Blueprint, Model
from raydec.engine.memory_budget import stored_page_bytes
from raydec.models.capacity import PAGE_SIZE, Capacity, pages_for
from raydec.models.decoder import Decoder
from raydec.models.sharding import Shard
from raydec.models.sizes import page_bytes, state_bytes, weight_bytes
from raydec.models.spec import Attention, Experts, Latent
from raydec.worker.device_runner import DeviceRunner
from raydec.worker.graphs import cuda_graphs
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


def cases_for(model: Model) -> list[str]:
    """The checks that cover its operations."""
    names, over = {"matmul", "norm", "sampling"}, " over fp8" * model.capacity.fp8
    for layer in set(model.spec.layers):
        if isinstance(layer.mixer, Attention):
            names.add(f"attention{over}")
            if layer.mixer.window or layer.mixer.sinks:
                names.add("attention in a window, with sinks")
        else:
            names.add(f"mla{over}" if isinstance(layer.mixer, Latent) else "delta")
        if isinstance(layer.mlp, Experts):
            names.add("int4 experts, by sigmoid" if layer.mlp.corrections else "experts")
    for scheme in model.spec.quantization.schemes:
        names.add({"U8": "mxfp4", "F8_E4M3": "nvfp4"}.get(scheme.scale_type or "", scheme.kind))
        names |= {"int4 with zeros"} if scheme.zeros else {"fp8 by channel"} if not scheme.block[1] else set()
    return sorted(names | ({"int4"} if model.spec.quantization.on_load else set()))


def check_kernels(kernels: Kernels, model: Model) -> None:
    try:
        for name in cases_for(model):
            check(kernels, name)
    except KernelMismatch as error:
        raise SetupError(f"{error}; `raydec selftest` says more, and kernels cpu avoids them") from error


def _pages_that_fit(blueprint: Blueprint, decoder: Decoder, warm: Callable[[Capacity], DeviceRunner]) -> int:
    """Measured beside a runner that has everything but its pages, and has run its largest step."""
    model, shard = blueprint.target, decoder.shard
    drafters = list(blueprint.draft_models.values()) if shard.last and not shard.rank else []
    rehearsal = warm(replace(model.capacity, pages=1))
    free = torch.cuda.mem_get_info()[0] - _SPARE_BYTES
    del rehearsal
    inline = getattr(blueprint.settings, "drafter_mode", "inline") == "inline"
    for drafter in drafters:
        spec, capacity = drafter.spec, drafter.capacity
        free -= 2 * len(drafter.learned.taps) * spec.hidden * model.spec.hidden if drafter.learned else 0  # its fc
        if inline:  # it will load here; an actor has done so already
            free -= weight_bytes(spec, Shard()) + state_bytes(spec, Shard(), capacity)
            free -= capacity.pages * page_bytes(spec, Shard(), capacity)
    a_page = page_bytes(model.spec, shard, model.capacity) + stored_page_bytes(drafters)
    return min(free // max(a_page, 1), model.capacity.pages)


def start_on_device(blueprint: Blueprint, model: Model, decoder: Decoder, least: Callable[[int], int]) -> DeviceRunner:
    """`least` is the least of a value over the replica's ranks, and waits for all of them."""
    length, capacity = blueprint.positions(model), model.capacity
    if decoder.kernels.device.type != "cuda":
        return DeviceRunner(decoder, capacity, length, None)

    @torch.inference_mode()
    def warm(capacity: Capacity) -> DeviceRunner:
        torch.cuda.empty_cache()
        runner = DeviceRunner(decoder, capacity, length, cuda_graphs())
        runner.warm_up(capacity.step_tokens)
        torch.cuda.synchronize()
        return runner

    least(0)  # so that no collective waits for a rank that is still loading
    if model is blueprint.target and not blueprint.settings.kv_cache_tokens and not capacity.residency:
        capacity = replace(capacity, pages=least(_pages_that_fit(blueprint, decoder, warm)))
        if capacity.pages < pages_for(length):
            room = max(capacity.pages, 0) * PAGE_SIZE
            raise SetupError(f"the GPUs have room for {room} tokens of cache, not {length}; lower max_model_len")
    return warm(capacity)
