"""Loads the kernels and one shard of a model, and builds the model runner and the page pool for it."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from raydec.core.errors import SetupError
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.state_slots import StateSlotPool
from raydec.engine.startup.machine import usable_cores
from raydec.engine.startup.resolved_config import ResolvedConfig, ResolvedModel
from raydec.models.cache_config import PAGE_SIZE
from raydec.models.sharding import Shard

if TYPE_CHECKING:
    from raydec.engine.startup.kernel_checks import FallbackCallback
    from raydec.models.process_group import ProcessGroup
    from raydec.models.weights.loader import Progress
    from raydec.worker.hidden_states import HiddenStateStore
    from raydec.worker.model_runner import ModelRunner
    from raydec_kernels import Kernels


def build_kernels(resolved: ResolvedConfig, processes_per_host: int = 1) -> "Kernels":
    """Loads the kernel backend. Unless `threads` is set, the host's cores are divided among its processes."""
    from raydec.worker.cuda_graphs import launcher_of
    from raydec_kernels import load_kernels

    backend = "gpu" if resolved.on_gpu else resolved.settings.kernels
    try:
        threads = resolved.settings.threads or max(usable_cores() // processes_per_host, 1)
        kernels = load_kernels(backend, threads, resolved.settings.activation_dtype)
    except ValueError as error:
        raise SetupError(str(error)) from error
    if launcher := launcher_of(kernels):
        launcher.disabled_fast_paths |= resolved.settings.disabled_fast_paths
    return kernels


def check_gpu_kernels(
    resolved: ResolvedConfig,
    kernels: "Kernels",
    on_fallback: "FallbackCallback | None" = None,
    min_across_ranks: Callable[[int], int] = int,
) -> None:
    """On a GPU, checks the kernels that the target and its drafters use, and disables the fast paths that fail."""
    if not resolved.on_gpu:
        return
    from raydec.engine.startup.kernel_checks import check_kernels, kernel_checks_for, warn_of_fallback

    settings = resolved.settings
    names = set(kernel_checks_for(resolved.target.spec, settings.kv_cache_dtype, settings.decode_context_parallel))
    for drafter in resolved.model_drafters.values():
        names.update(kernel_checks_for(drafter.spec, drafter.cache_config.dtype))
    check_kernels(kernels, sorted(names), on_fallback or warn_of_fallback, min_across_ranks)


def build_runner(
    resolved: ResolvedConfig,
    model: ResolvedModel,
    kernels: "Kernels",
    shard: Shard | None = None,
    group: "ProcessGroup | None" = None,
    progress: "Progress | None" = None,
    min_across_ranks: Callable[[int], int] = int,
) -> "ModelRunner":
    """Loads one shard of `model`, which is the target or a draft model, and allocates its caches.

    `min_across_ranks` returns the smallest of the values that the replica's ranks pass to it. The target outputs the
    hidden states that its drafters read, and stores them.
    """
    from raydec.engine.startup.checkpoints import open_checkpoint, packed_shard_of
    from raydec.engine.startup.gpu import build_gpu_runner
    from raydec.models.weights.loader import load_decoder
    from raydec.worker.cpu_model_runner import CpuModelRunner, can_record
    from raydec.worker.model_runner import ModelRunner

    shard = shard or Shard()
    packed = packed_shard_of(model, shard, kernels)
    positions = resolved.max_positions(model)
    decoder = load_decoder(open_checkpoint(model), kernels, positions, shard, group, progress, packed)
    if model is resolved.target and shard.tp_rank < len(resolved.hidden_state_shards):
        decoder = replace(decoder, taps=resolved.taps)

    runner: ModelRunner
    if kernels.name.startswith("gpu"):
        runner = build_gpu_runner(resolved, model, decoder, min_across_ranks)
    elif can_record(decoder, model.cache_config):
        runner = CpuModelRunner(decoder, model.cache_config, positions)
    else:
        runner = ModelRunner(decoder, model.cache_config, positions)
    if decoder.taps and shard.is_last_stage:
        columns = resolved.hidden_state_shards[shard.tp_rank]
        runner.hidden_states = _build_hidden_state_store(resolved, kernels, runner.cache_config.num_pages, columns)
    return runner


def _build_hidden_state_store(
    resolved: ResolvedConfig, kernels: "Kernels", num_pages: int, shard: Shard
) -> "HiddenStateStore":
    """Allocates a table for the kept taps or for each learned drafter, with a row for every slot of the KV cache."""
    import torch

    from raydec.engine.startup.checkpoints import open_learned_checkpoint
    from raydec.worker.hidden_states import ALL_TAPS, HiddenStateStore, ProjectedStates
    from raydec.worker.shared_table import SharedTable

    # The tables go where the pages are, which is host memory if only some tokens are resident on the device.
    device = torch.device("cpu") if resolved.target.cache_config.residency else kernels.device
    if resolved.kept_taps:
        width = len(resolved.kept_taps) * resolved.target.spec.hidden_size
        table = SharedTable(num_pages * PAGE_SIZE, width, torch.bfloat16, device)
        return HiddenStateStore({ALL_TAPS: ProjectedStates(lambda taps: taps.flatten(1), table)}, kernels.device)
    readers = {}
    for name, model in resolved.model_drafters.items():
        if model.learned:
            projection = open_learned_checkpoint(model, resolved.target, shard).load_projection(kernels, resolved.taps)
            table = SharedTable(num_pages * PAGE_SIZE, len(projection.columns), kernels.dtype, device)
            readers[name] = ProjectedStates(projection, table)
    return HiddenStateStore(readers, kernels.device)


def build_page_pool(resolved: ResolvedConfig, model: ResolvedModel, num_pages: int | None = None) -> PagePool:
    """Builds the allocator for a model's caches. `num_pages` overrides the number in its cache config."""
    cache_config = model.cache_config
    state_slots = None
    if model.spec.needs_state_slots or cache_config.residency:
        state_slots = StateSlotPool(
            cache_config.max_running,
            cache_config.num_snapshots,
            model.spec.needs_state_slots,
            cache_config.num_host_snapshots,
        )
    num_pages = num_pages or cache_config.num_pages
    return PagePool(num_pages, PAGE_SIZE, resolved.settings.prefix_cache, state_slots, cache_config.num_host_pages)
