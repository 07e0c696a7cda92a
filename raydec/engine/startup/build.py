"""Builds an engine's parts from a blueprint. torch is imported only by the parts that need it."""

import random
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

from raydec.core.errors import SetupError
from raydec.core.request import DEFAULT_DRAFTER
from raydec.core.sampling import SamplingParams
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.scheduling.state_slots import StateSlotPool
from raydec.core.scheduling.step_plan import SamplingInput, Segment, StepPlan
from raydec.core.speculation.cost_model import BatchShape
from raydec.core.speculation.drafter_health import DrafterHealth
from raydec.core.speculation.gate import AdaptiveGate, FixedGate, Gate
from raydec.core.speculation.proposal import DraftBudget, Drafter, DraftRequest
from raydec.drafters.multi import MultiDrafter
from raydec.drafters.ngram import NgramDrafter
from raydec.engine.engine import Engine
from raydec.engine.protocols import Executor
from raydec.engine.startup.machine import usable_cores
from raydec.engine.startup.read_ahead import read_ahead
from raydec.engine.startup.resolved_config import ResolvedConfig, ResolvedModel
from raydec.engine.structured_output import StructuredOutputManager
from raydec.models.capacity import PAGE_SIZE
from raydec.models.sharding import Shard
from raydec.text.grammar_compiler import GrammarCompiler

if TYPE_CHECKING:
    from torch import Tensor

    from raydec.models.decoder import ProcessGroup
    from raydec.models.weights.loader import Progress
    from raydec.worker.hidden_states import HiddenStateStore
    from raydec.worker.model_runner import ModelRunner
    from raydec_kernels import Kernels

_WARM_UP_TOKENS = (1, 1, 4, 8, 2, 16, 1)  # the first compiles, and the rest seed the cost model
Warn = Callable[[str, str], None]  # takes a drafter's name, and what is wrong with it


def _warn(name: str, problem: str) -> None:
    warnings.warn(f"drafter {name}: {problem}", stacklevel=2)


def build_kernels(resolved: ResolvedConfig, sharers: int = 1) -> "Kernels":
    from raydec_kernels import load_kernels

    name = "gpu" if resolved.on_gpu else resolved.settings.kernels
    try:
        return load_kernels(name, resolved.settings.threads or max(usable_cores() // sharers, 1))
    except ValueError as error:
        raise SetupError(str(error)) from error


def build_runner(
    resolved: ResolvedConfig,
    model: ResolvedModel,
    kernels: "Kernels",
    shard: Shard | None = None,
    group: "ProcessGroup | None" = None,
    progress: "Progress | None" = None,
    least: Callable[[int], int] = int,
    taps: tuple[int, ...] = (),
) -> "ModelRunner":
    """`least` agrees a value with the replica's other ranks. `taps` are by default those that its drafters read."""
    from raydec.engine.startup.checkpoints import open_checkpoint
    from raydec.engine.startup.gpu import check_kernels, start_on_device
    from raydec.models.weights.loader import load_decoder
    from raydec.worker.model_runner import ModelRunner

    shard = shard or Shard()
    if resolved.on_gpu:
        check_kernels(kernels, model)
    decoder = load_decoder(open_checkpoint(model), kernels, resolved.positions(model), shard, group, progress)
    if model is resolved.target and shard.tp_rank == 0:  # every rank of a stage has the same states
        decoder = replace(decoder, taps=taps or resolved.taps)
    on_device = kernels.name.startswith("gpu")
    runner = start_on_device(resolved, model, decoder, least) if on_device else ModelRunner(decoder, model.cache_config)
    if decoder.taps and shard.is_last_stage and not taps:
        runner.hidden_states = _build_store(resolved, kernels, runner.cache_config.pages)
    return runner


def _build_store(resolved: ResolvedConfig, kernels: "Kernels", pages: int) -> "HiddenStateStore":
    import torch

    from raydec.engine.startup.checkpoints import open_learned
    from raydec.worker.hidden_states import HiddenStateStore, ProjectedStates
    from raydec.worker.shared_table import SharedTable

    device = torch.device("cpu") if resolved.target.cache_config.residency else kernels.device  # where the pages are
    readers = {
        name: ProjectedStates(
            open_learned(model, resolved.target).projection(kernels, resolved.taps),
            SharedTable(pages * PAGE_SIZE, model.spec.hidden_size, kernels.dtype, device),
        )
        for name, model in resolved.draft_models.items()
        if model.learned
    }
    return HiddenStateStore(readers, kernels.device)


def _build_pool(resolved: ResolvedConfig, model: ResolvedModel, pages: int | None = None) -> PagePool:
    cache_config, stateful = model.cache_config, model.spec.stateful
    slots = (
        StateSlotPool(cache_config.streams, cache_config.snapshots, stateful)
        if stateful or cache_config.residency
        else None
    )
    return PagePool(pages or cache_config.pages, PAGE_SIZE, resolved.settings.prefix_cache, slots)


def _build_draft_model(resolved: ResolvedConfig, model: ResolvedModel, kernels: "Kernels") -> Drafter:
    from raydec.drafters.draft_model import DraftModelDrafter

    settings = resolved.settings
    drafter = DraftModelDrafter(
        build_runner(resolved, model, kernels),
        _build_pool(resolved, model),
        resolved.positions(model),
        settings.draft_context,
        resolved.limits.vocab_size,
        settings.verifier == "rejection",
    )
    drafter.propose([DraftRequest("warm-up", [0], 1, SamplingParams(seed=0), 0, 1, DraftBudget())], 0.0)
    drafter.release("warm-up")
    return drafter


def _build_learned(resolved: ResolvedConfig, model: ResolvedModel, kernels: "Kernels") -> Drafter:
    from raydec.drafters.draft_sampler import DraftSampler
    from raydec.drafters.learned import LearnedDrafter
    from raydec.engine.startup.checkpoints import open_learned
    from raydec.worker.cuda_graphs import cuda_graphs

    network, head = open_learned(model, resolved.target).load(kernels, resolved.positions(model))
    picker = DraftSampler(kernels, resolved.limits.vocab_size, resolved.settings.verifier == "rejection", head.tokens)
    capture = cuda_graphs() if kernels.device.type == "cuda" else None
    drafter = LearnedDrafter(network, head, picker, model.cache_config, model.spec.window, capture)
    drafter.warm_up(model.spec.hidden_size, resolved.limits.max_model_len, model.cache_config.streams)
    return drafter


def build_drafter(resolved: ResolvedConfig, kernels: "Kernels | None" = None) -> Drafter | None:
    """A learned one is of no use until `attach_states`."""
    drafters: dict[str, Drafter] = {name: NgramDrafter() for name in resolved.settings.named_drafters}
    for name, model in resolved.draft_models.items():
        kernels = kernels or build_kernels(resolved)
        drafters[name] = (_build_learned if model.learned else _build_draft_model)(resolved, model, kernels)
    return MultiDrafter(drafters) if len(drafters) > 1 else drafters.get(DEFAULT_DRAFTER)


def attach_states(drafter: Drafter | None, tables: Mapping[str, "Tensor"]) -> None:
    for name, rows in tables.items():
        learned: Any = drafter.drafters[name] if isinstance(drafter, MultiDrafter) else drafter
        learned.states = rows


def build_inline_drafter(resolved: ResolvedConfig, runner: "ModelRunner") -> Drafter | None:
    drafter, readers = (
        build_drafter(resolved, runner.model.kernels),
        runner.hidden_states.readers if runner.hidden_states else {},
    )
    attach_states(drafter, {name: reader.table.rows for name, reader in readers.items()})
    return drafter


def _build_health(resolved: ResolvedConfig, warn: Warn) -> DrafterHealth:
    records = {name: m.learned.record for name, m in resolved.draft_models.items() if m.learned and m.learned.record}
    health = DrafterHealth({name: record.acceptance for name, record in records.items()}, warn)
    for name, record in records.items():
        from raydec.engine.startup.checkpoints import open_checkpoint

        if record.fingerprint != open_checkpoint(resolved.target).fingerprint():
            health.note_foreign(name)
    return health


def _warm_up(resolved: ResolvedConfig, executor: Executor, gate: Gate) -> None:
    """Runs a few steps on page 0, which nobody holds yet."""
    chance = random.Random(0)
    for turn, count in enumerate(_WARM_UP_TOKENS if isinstance(gate, AdaptiveGate) else _WARM_UP_TOKENS[:1]):
        tokens = chance.choices(range(resolved.limits.vocab_size), k=min(count, resolved.limits.max_model_len))
        sampling_input = SamplingInput(SamplingParams(seed=0), 0, 1, 1, [], tokens[1:])
        plan = StepPlan([Segment("warm-up", tokens, 0, [0], len(tokens))], [sampling_input])
        start = perf_counter()
        executor.submit(plan)
        result = executor.collect()
        if turn and isinstance(gate, AdaptiveGate):
            gate.step_cost.observe(BatchShape.of(plan), result.active_experts, perf_counter() - start)


def build_gate(resolved: ResolvedConfig) -> Gate:
    settings = resolved.settings
    if settings.drafter == "none":
        return FixedGate(0)
    if isinstance(settings.depth, int):
        return FixedGate(settings.depth)
    draft_models = {name: model.cost for name, model in resolved.draft_models.items()}
    return AdaptiveGate(resolved.target.cost, draft_models, settings.max_depth)


def build_engine(
    resolved: ResolvedConfig, executor: Executor, drafter: Drafter | None, pages: int | None = None, warn: Warn = _warn
) -> Engine:
    """`pages` is how many the ranks found room for."""
    settings, gate = resolved.settings, build_gate(resolved)
    _warm_up(resolved, executor, gate)
    pool = _build_pool(resolved, resolved.target, pages)
    scheduler = Scheduler(pool, settings.max_batch_tokens, settings.max_running, settings.pp)
    guidance = StructuredOutputManager(
        GrammarCompiler(resolved.vocabulary, resolved.limits) if resolved.vocabulary else None
    )
    return Engine(scheduler, executor, gate, drafter, health=_build_health(resolved, warn), structured_output=guidance)


def build_local_engine(resolved: ResolvedConfig, progress: "Progress | None" = None) -> Engine:
    """One rank and an inline drafter, in this process."""
    from raydec.worker.executor import RankExecutor

    read_ahead(resolved.target)
    kernels = build_kernels(resolved)
    runner = build_runner(resolved, resolved.target, kernels, progress=progress)
    return build_engine(
        resolved, RankExecutor(runner), build_inline_drafter(resolved, runner), runner.cache_config.pages
    )
