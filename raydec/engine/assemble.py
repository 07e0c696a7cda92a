"""Builds an engine's parts from a blueprint. torch is imported only by the parts that need it."""

import random
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

from raydec.core.cost import Work
from raydec.core.errors import SetupError
from raydec.core.gate import AdaptiveGate, FixedGate, Gate
from raydec.core.pages import PagePool
from raydec.core.plan import Draw, Plan, Segment
from raydec.core.proposal import Ask, Effort
from raydec.core.sampling import SamplingParams
from raydec.core.scheduler import Scheduler
from raydec.core.slots import SlotPool
from raydec.drafters.ngram import NgramDrafter
from raydec.engine.blueprint import Blueprint, Model
from raydec.engine.engine import Engine
from raydec.engine.machine import usable_cores
from raydec.engine.protocols import Drafter, Executor
from raydec.engine.read_ahead import read_ahead
from raydec.models.capacity import PAGE_SIZE
from raydec.models.sharding import Shard

if TYPE_CHECKING:
    from raydec.models.decoder import Group
    from raydec.models.loader import Progress
    from raydec.worker.runner import Runner
    from raydec_kernels import Kernels

_WARM_UP_TOKENS = (1, 1, 4, 8, 2, 16, 1)  # the first compiles, and the rest seed the cost model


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
) -> "Runner":
    """`least` agrees a value with the replica's other ranks."""
    from raydec.engine.gpu_start import check_kernels, start_on_device
    from raydec.models.checkpoint import Checkpoint
    from raydec.models.loader import load_decoder
    from raydec.models.tensor_files import TensorFiles
    from raydec.worker.runner import Runner

    checkpoint = Checkpoint(model.source.name, model.spec, TensorFiles(model.source.weight_files()))
    positions = min(blueprint.limits.max_model_len, model.spec.max_positions)
    if blueprint.on_gpu:
        check_kernels(kernels, model)
    decoder = load_decoder(checkpoint, kernels, positions, shard or Shard(), group, progress)
    if kernels.name.startswith("gpu"):
        return start_on_device(blueprint, model, decoder, least)
    return Runner(decoder, model.capacity)


def _build_pool(blueprint: Blueprint, model: Model, pages: int | None = None) -> PagePool:
    capacity, stateful = model.capacity, model.spec.stateful
    slots = SlotPool(capacity.streams, capacity.snapshots, stateful) if stateful or capacity.residency else None
    return PagePool(pages or capacity.pages, PAGE_SIZE, blueprint.settings.prefix_cache, slots)


def build_drafter(
    blueprint: Blueprint, kernels: "Kernels | None" = None, progress: "Progress | None" = None
) -> Drafter | None:
    if blueprint.draft_model is None:
        return NgramDrafter() if blueprint.settings.drafter == "ngram" else None
    from raydec.drafters.draft_model import DraftModel

    model, settings, limits = blueprint.draft_model, blueprint.settings, blueprint.limits
    drafter = DraftModel(
        build_runner(blueprint, model, kernels or build_kernels(blueprint), progress=progress),
        _build_pool(blueprint, model),
        min(limits.max_model_len, model.spec.max_positions),
        settings.draft_context,
        limits.vocab_size,
        settings.verifier == "rejection",
    )
    drafter.propose([Ask("warm-up", [0], 1, SamplingParams(seed=0), 0, 1, Effort())], 0.0)
    drafter.release("warm-up")
    return drafter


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
    draft_model = blueprint.draft_model.footprint if blueprint.draft_model else None
    return AdaptiveGate(blueprint.target.footprint, draft_model, settings.max_depth)


def build_engine(blueprint: Blueprint, executor: Executor, drafter: Drafter | None, pages: int | None = None) -> Engine:
    """`pages` is how many the ranks found room for."""
    settings, gate = blueprint.settings, build_gate(blueprint)
    _warm_up(blueprint, executor, gate)
    pool = _build_pool(blueprint, blueprint.target, pages)
    return Engine(
        Scheduler(pool, settings.max_batch_tokens, settings.max_running, settings.pp), executor, gate, drafter
    )


def build_local_engine(blueprint: Blueprint, progress: "Progress | None" = None) -> Engine:
    """One rank and an inline drafter, in this process."""
    from raydec.worker.executor import RankExecutor

    read_ahead(blueprint.target)
    kernels = build_kernels(blueprint)
    runner = build_runner(blueprint, blueprint.target, kernels, progress=progress)
    return build_engine(blueprint, RankExecutor(runner), build_drafter(blueprint, kernels), runner.capacity.pages)
