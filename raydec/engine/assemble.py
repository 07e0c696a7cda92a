"""Builds an engine's parts from a blueprint. torch is imported only by the parts that need it."""

import random
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

from raydec.core.cost import Work
from raydec.core.drafter_health import DrafterHealth
from raydec.core.errors import SetupError
from raydec.core.gate import AdaptiveGate, FixedGate, Gate
from raydec.core.pages import PagePool
from raydec.core.plan import Draw, Plan, Segment
from raydec.core.proposal import Ask, Drafter, Effort
from raydec.core.request import DEFAULT_DRAFTER
from raydec.core.sampling import SamplingParams
from raydec.core.scheduler import Scheduler
from raydec.core.slots import SlotPool
from raydec.drafters.ngram import NgramDrafter
from raydec.drafters.several import SeveralDrafters
from raydec.engine.blueprint import Blueprint, Model
from raydec.engine.engine import Engine
from raydec.engine.guidance import Guidance
from raydec.engine.machine import usable_cores
from raydec.engine.protocols import Executor
from raydec.engine.read_ahead import read_ahead
from raydec.models.capacity import PAGE_SIZE
from raydec.models.sharding import Shard
from raydec.text.matching import Grammars

if TYPE_CHECKING:
    from torch import Tensor

    from raydec.models.decoder import Group
    from raydec.models.loader import Progress
    from raydec.worker.runner import Runner
    from raydec.worker.states import StateStore
    from raydec_kernels import Kernels

_WARM_UP_TOKENS = (1, 1, 4, 8, 2, 16, 1)  # the first compiles, and the rest seed the cost model
Warn = Callable[[str, str], None]  # takes a drafter's name, and what is wrong with it


def _warn(name: str, problem: str) -> None:
    warnings.warn(f"drafter {name}: {problem}", stacklevel=2)


def build_kernels(blueprint: Blueprint, sharers: int = 1) -> "Kernels":
    from raydec_kernels import load_kernels

    name = "gpu" if blueprint.on_gpu else blueprint.settings.kernels
    try:
        return load_kernels(name, blueprint.settings.threads or max(usable_cores() // sharers, 1))
    except ValueError as error:
        raise SetupError(str(error)) from error


def build_runner(
    blueprint: Blueprint,
    model: Model,
    kernels: "Kernels",
    shard: Shard | None = None,
    group: "Group | None" = None,
    progress: "Progress | None" = None,
    least: Callable[[int], int] = int,
    taps: tuple[int, ...] = (),
) -> "Runner":
    """`least` agrees a value with the replica's other ranks. `taps` are by default those that its drafters read."""
    from raydec.engine.checkpoints import open_checkpoint
    from raydec.engine.gpu_start import check_kernels, start_on_device
    from raydec.models.loader import load_decoder
    from raydec.worker.runner import Runner

    shard = shard or Shard()
    if blueprint.on_gpu:
        check_kernels(kernels, model)
    decoder = load_decoder(open_checkpoint(model), kernels, blueprint.positions(model), shard, group, progress)
    if model is blueprint.target and shard.rank == 0:  # every rank of a stage has the same states
        decoder = replace(decoder, taps=taps or blueprint.taps)
    on_device = kernels.name.startswith("gpu")
    runner = start_on_device(blueprint, model, decoder, least) if on_device else Runner(decoder, model.capacity)
    if decoder.taps and shard.last and not taps:
        runner.states = _build_store(blueprint, kernels, runner.capacity.pages)
    return runner


def _build_store(blueprint: Blueprint, kernels: "Kernels", pages: int) -> "StateStore":
    import torch

    from raydec.engine.checkpoints import open_learned
    from raydec.worker.shared_table import SharedTable
    from raydec.worker.states import Reader, StateStore

    device = torch.device("cpu") if blueprint.target.capacity.residency else kernels.device  # where the pages are
    readers = {
        name: Reader(
            open_learned(model, blueprint.target).projection(kernels, blueprint.taps),
            SharedTable(pages * PAGE_SIZE, model.spec.hidden, kernels.dtype, device),
        )
        for name, model in blueprint.draft_models.items()
        if model.learned
    }
    return StateStore(readers, kernels.device)


def _build_pool(blueprint: Blueprint, model: Model, pages: int | None = None) -> PagePool:
    capacity, stateful = model.capacity, model.spec.stateful
    slots = SlotPool(capacity.streams, capacity.snapshots, stateful) if stateful or capacity.residency else None
    return PagePool(pages or capacity.pages, PAGE_SIZE, blueprint.settings.prefix_cache, slots)


def _build_draft_model(blueprint: Blueprint, model: Model, kernels: "Kernels") -> Drafter:
    from raydec.drafters.draft_model import DraftModel

    settings = blueprint.settings
    drafter = DraftModel(
        build_runner(blueprint, model, kernels),
        _build_pool(blueprint, model),
        blueprint.positions(model),
        settings.draft_context,
        blueprint.limits.vocab_size,
        settings.verifier == "rejection",
    )
    drafter.propose([Ask("warm-up", [0], 1, SamplingParams(seed=0), 0, 1, Effort())], 0.0)
    drafter.release("warm-up")
    return drafter


def _build_learned(blueprint: Blueprint, model: Model, kernels: "Kernels") -> Drafter:
    from raydec.drafters.drafting import Picker
    from raydec.drafters.learned import LearnedDrafter
    from raydec.engine.checkpoints import open_learned
    from raydec.worker.graphs import cuda_graphs

    network, head = open_learned(model, blueprint.target).load(kernels, blueprint.positions(model))
    picker = Picker(kernels, blueprint.limits.vocab_size, blueprint.settings.verifier == "rejection", head.tokens)
    capture = cuda_graphs() if kernels.device.type == "cuda" else None
    drafter = LearnedDrafter(network, head, picker, model.capacity, model.spec.window, capture)
    drafter.warm_up(model.spec.hidden, blueprint.limits.max_model_len, model.capacity.streams)
    return drafter


def build_drafter(blueprint: Blueprint, kernels: "Kernels | None" = None) -> Drafter | None:
    """A learned one is of no use until `attach_states`."""
    drafters: dict[str, Drafter] = {name: NgramDrafter() for name in blueprint.settings.named_drafters}
    for name, model in blueprint.draft_models.items():
        kernels = kernels or build_kernels(blueprint)
        drafters[name] = (_build_learned if model.learned else _build_draft_model)(blueprint, model, kernels)
    return SeveralDrafters(drafters) if len(drafters) > 1 else drafters.get(DEFAULT_DRAFTER)


def attach_states(drafter: Drafter | None, tables: Mapping[str, "Tensor"]) -> None:
    for name, rows in tables.items():
        learned: Any = drafter.drafters[name] if isinstance(drafter, SeveralDrafters) else drafter
        learned.states = rows


def build_inline_drafter(blueprint: Blueprint, runner: "Runner") -> Drafter | None:
    drafter, readers = build_drafter(blueprint, runner.model.kernels), runner.states.readers if runner.states else {}
    attach_states(drafter, {name: reader.table.rows for name, reader in readers.items()})
    return drafter


def _build_health(blueprint: Blueprint, warn: Warn) -> DrafterHealth:
    records = {name: m.learned.record for name, m in blueprint.draft_models.items() if m.learned and m.learned.record}
    health = DrafterHealth({name: record.acceptance for name, record in records.items()}, warn)
    for name, record in records.items():
        from raydec.engine.checkpoints import open_checkpoint

        if record.fingerprint != open_checkpoint(blueprint.target).fingerprint():
            health.note_foreign(name)
    return health


def _warm_up(blueprint: Blueprint, executor: Executor, gate: Gate) -> None:
    """Runs a few steps on page 0, which nobody holds yet."""
    chance = random.Random(0)
    for turn, count in enumerate(_WARM_UP_TOKENS if isinstance(gate, AdaptiveGate) else _WARM_UP_TOKENS[:1]):
        tokens = chance.choices(range(blueprint.limits.vocab_size), k=min(count, blueprint.limits.max_model_len))
        draw = Draw(SamplingParams(seed=0), 0, 1, 1, [], tokens[1:])
        plan = Plan([Segment("warm-up", tokens, 0, [0], len(tokens))], [draw])
        start = perf_counter()
        executor.submit(plan)
        result = executor.collect()
        if turn and isinstance(gate, AdaptiveGate):
            gate.step_cost.observe(Work.of(plan), result.experts, perf_counter() - start)


def build_gate(blueprint: Blueprint) -> Gate:
    settings = blueprint.settings
    if settings.drafter == "none":
        return FixedGate(0)
    if isinstance(settings.depth, int):
        return FixedGate(settings.depth)
    draft_models = {name: model.footprint for name, model in blueprint.draft_models.items()}
    return AdaptiveGate(blueprint.target.footprint, draft_models, settings.max_depth)


def build_engine(
    blueprint: Blueprint, executor: Executor, drafter: Drafter | None, pages: int | None = None, warn: Warn = _warn
) -> Engine:
    """`pages` is how many the ranks found room for."""
    settings, gate = blueprint.settings, build_gate(blueprint)
    _warm_up(blueprint, executor, gate)
    pool = _build_pool(blueprint, blueprint.target, pages)
    scheduler = Scheduler(pool, settings.max_batch_tokens, settings.max_running, settings.pp)
    guidance = Guidance(Grammars(blueprint.vocabulary, blueprint.limits) if blueprint.vocabulary else None)
    return Engine(scheduler, executor, gate, drafter, health=_build_health(blueprint, warn), guidance=guidance)


def build_local_engine(blueprint: Blueprint, progress: "Progress | None" = None) -> Engine:
    """One rank and an inline drafter, in this process."""
    from raydec.worker.executor import RankExecutor

    read_ahead(blueprint.target)
    kernels = build_kernels(blueprint)
    runner = build_runner(blueprint, blueprint.target, kernels, progress=progress)
    return build_engine(blueprint, RankExecutor(runner), build_inline_drafter(blueprint, runner), runner.capacity.pages)
