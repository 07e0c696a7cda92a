"""The GPU's part of start-up: sizes the KV cache from free memory, and captures CUDA graphs."""

import os
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import torch

from raydec.core.errors import SetupError
from raydec.core.settings import EngineSettings
from raydec.engine.startup.memory_budget import hidden_state_bytes_per_page
from raydec.engine.startup.resolved_config import ResolvedConfig, ResolvedModel
from raydec.models.cache_config import PAGE_SIZE, CacheConfig, pages_for
from raydec.models.decoder import Decoder
from raydec.models.sharding import drafter_shards
from raydec.models.sizes import page_bytes, state_bytes, weight_bytes
from raydec.worker.cuda_graphs import graph_capture
from raydec.worker.gpu_model_runner import GpuModelRunner

_RESERVED_BYTES = 2 << 30  # GPU memory left free for logits, allocator fragmentation and a drafter's CUDA context
_BF16_BYTES = 2
# Upper bounds on the five-layer drafter that raydec trains for a GPU.
_TRAINED_DRAFTER_SQUARES = 70  # its parameters, in squares of the hidden size
_TRAINED_DRAFTER_KV_VALUES = 5 * 2 * 2048  # per token


def wants_gpu(kernels: str, runs_here: bool = True) -> bool:
    """Whether this value of the `kernels` setting means a real GPU, which Triton's interpreter is not.

    "auto" can look only at this machine. So if the replicas run elsewhere, it takes "gpu" to get one.
    """
    if os.environ.get("TRITON_INTERPRET") == "1":
        return False
    if kernels == "auto":
        return runs_here and torch.cuda.is_available() and find_spec("triton") is not None
    return kernels == "gpu"


def check_gpu_count(settings: EngineSettings, replicas_here: int) -> None:
    needed = settings.num_ranks * replicas_here
    found = torch.cuda.device_count()
    if needed > found:
        raise SetupError(
            f"each rank needs a GPU of its own, which makes {needed}, and torch finds {found}; or set kernels to cpu"
        )


@torch.inference_mode()
def _build_warm_runner(decoder: Decoder, cache_config: CacheConfig, max_positions: int) -> GpuModelRunner:
    torch.cuda.empty_cache()
    runner = GpuModelRunner(decoder, cache_config, max_positions, graph_capture(decoder.kernels))
    runner.warm_up(cache_config.max_step_tokens)
    torch.cuda.synchronize()
    return runner


def _spare_drafter_bytes(resolved: ResolvedConfig) -> int:
    """What a drafter's GPU leaves free for a replacement, which loads while the drafters before it still run."""
    own = resolved.drafter_shards[0]
    sizes = [
        weight_bytes(each.spec, own) + state_bytes(each.spec, own, each.cache_config)
        for each in resolved.model_drafters.values()
    ]
    if sizes:
        return _RESERVED_BYTES + sum(sizes)
    # No drafter has a model yet, so two must fit. The allowance is for the size that raydec trains.
    hidden_size = resolved.target.spec.hidden_size
    weights = _TRAINED_DRAFTER_SQUARES * hidden_size**2 + 2 * resolved.target.spec.vocab_size * hidden_size
    rings = resolved.target.cache_config.max_running * resolved.settings.draft_context * _TRAINED_DRAFTER_KV_VALUES
    return 2 * (_RESERVED_BYTES + _BF16_BYTES * (weights + rings) // own.tp_size)


def _pages_that_fit(resolved: ResolvedConfig, decoder: Decoder) -> int:
    """How many of the target's KV pages fit on this rank's GPU, up to the number that was resolved.

    Free memory is measured beside a profiling runner, which has only one page and has run the largest step.
    """
    target = resolved.target
    shard = decoder.shard
    profiling_runner = _build_warm_runner(
        decoder, replace(target.cache_config, num_pages=1), resolved.max_positions(target)
    )
    free_bytes = torch.cuda.mem_get_info()[0] - _RESERVED_BYTES
    del profiling_runner

    bytes_per_page = page_bytes(target.spec, shard, target.cache_config)
    if resolved.kept_taps and shard.is_last_stage and shard.tp_rank < resolved.settings.drafter_tp:
        free_bytes -= _spare_drafter_bytes(resolved)
        if shard.tp_rank == 0:
            bytes_per_page += hidden_state_bytes_per_page(target, (), len(resolved.kept_taps))
    for drafter in resolved.model_drafters.values() if shard.is_last_stage else ():
        spec = drafter.spec
        cache_config = drafter.cache_config
        num_table_shards = len(resolved.hidden_state_shards)
        if drafter.learned and shard.tp_rank < num_table_shards and not resolved.kept_taps:
            bytes_per_page += hidden_state_bytes_per_page(target, [drafter], 0) // num_table_shards
            projection_elements = len(drafter.learned.taps) * spec.hidden_size * target.spec.hidden_size
            free_bytes -= _BF16_BYTES * projection_elements // num_table_shards  # this rank has yet to load it
        shards = drafter_shards(resolved.settings, bool(drafter.learned))
        if resolved.drafter_is_inline and shard.tp_rank < len(shards):  # it loads after this, and an actor before
            own = shards[shard.tp_rank]
            free_bytes -= weight_bytes(spec, own) + state_bytes(spec, own, cache_config)
            free_bytes -= cache_config.num_pages * page_bytes(spec, own, cache_config)
    return min(free_bytes // max(bytes_per_page, 1), target.cache_config.num_pages)


def build_gpu_runner(
    resolved: ResolvedConfig, model: ResolvedModel, decoder: Decoder, min_across_ranks: Callable[[int], int]
) -> GpuModelRunner:
    """Builds a warmed-up runner. Unless the settings fix its size, the target's KV cache takes the free memory.

    `min_across_ranks` waits for all of the replica's ranks, and returns the smallest value that they passed.
    """
    max_positions = resolved.max_positions(model)
    cache_config = model.cache_config
    if decoder.kernels.device.type != "cuda":  # under Triton's interpreter, or in a dry run
        return GpuModelRunner(decoder, cache_config, max_positions, graph_capture(decoder.kernels))

    min_across_ranks(0)  # a barrier, so that no collective waits for a rank that is still loading
    if model is resolved.target and not resolved.settings.kv_cache_tokens and not cache_config.residency:
        num_pages = min_across_ranks(_pages_that_fit(resolved, decoder))
        if num_pages < pages_for(max_positions):
            raise SetupError(
                f"the GPUs have room for {max(num_pages, 0) * PAGE_SIZE} tokens of KV cache, "
                f"and one request may need {max_positions}; lower max_model_len"
            )
        cache_config = replace(cache_config, num_pages=num_pages)
    return _build_warm_runner(decoder, cache_config, max_positions)
