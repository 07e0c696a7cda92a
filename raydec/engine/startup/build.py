"""Builds the engine around an executor and a drafter."""

import warnings
from typing import TYPE_CHECKING

from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.scheduling.step_sizer import StepSizer
from raydec.core.settings import ServeSettings
from raydec.core.speculation.adaptive_gate import AdaptiveGate
from raydec.core.speculation.answer_index import AnswerIndex
from raydec.core.speculation.drafter_health import DrafterHealth
from raydec.core.speculation.gate import FixedGate, Gate
from raydec.core.speculation.proposal import Drafter
from raydec.engine.engine import Engine
from raydec.engine.protocols import Executor
from raydec.engine.startup.drafter_kinds.base import DraftFollowers
from raydec.engine.startup.drafters import (
    WarnCallback,
    build_inline_drafter,
    describe_drafters,
    inline_drafter_group,
    prepare_drafting_ahead,
)
from raydec.engine.startup.model_runner import build_kernels, build_page_pool, build_runner, check_gpu_kernels
from raydec.engine.startup.read_ahead import read_ahead
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.engine.startup.warm_up import warm_up
from raydec.engine.structured_output import StructuredOutputManager
from raydec.text.grammar_compiler import GrammarCompiler

if TYPE_CHECKING:
    from raydec.models.weights.loader import Progress


def _issue_python_warning(drafter: str, problem: str) -> None:
    warnings.warn(f"drafter {drafter}: {problem}", stacklevel=2)


def build_gate(resolved: ResolvedConfig) -> Gate:
    """Builds the policy that chooses draft depths: adaptive, unless `depth` is a number or there is no drafter."""
    settings = resolved.settings
    if settings.drafter == "none":
        return FixedGate(0)
    if isinstance(settings.depth, int):
        return FixedGate(settings.depth)
    drafter_costs = {name: model.cost for name, model in resolved.model_drafters.items()}
    return AdaptiveGate(resolved.target.cost, drafter_costs, settings.max_depth, settings.pp)


def build_engine(
    resolved: ResolvedConfig,
    executor: Executor,
    drafter: Drafter | None,
    num_pages: int | None = None,
    warn: WarnCallback = _issue_python_warning,
    sizes_steps: bool = True,
) -> Engine:
    """Warms the executor up, and builds the engine.

    `num_pages` is the size of the KV cache that the ranks allocated, which on GPUs may be less than was resolved.
    `warn` is called when a drafter seems not to suit the target. Without `sizes_steps`, a prefill chunk is always
    as large as `max_batch_tokens` allows.
    """
    settings = resolved.settings
    gate = build_gate(resolved)
    sizer = None
    if sizes_steps and isinstance(settings, ServeSettings):  # only a server has streams to keep smooth
        sizer = StepSizer(resolved.target.cost, settings.step_target_seconds)
    timed = [each.step_cost for each in (gate, sizer) if isinstance(each, AdaptiveGate | StepSizer)]
    warm_up(executor, timed, resolved.limits)
    pool = build_page_pool(resolved, resolved.target, num_pages)
    scheduler = Scheduler(pool, settings.max_batch_tokens, settings.max_running, settings.pp, sizer)
    grammar_compiler = GrammarCompiler(resolved.vocabulary, resolved.limits) if resolved.vocabulary else None
    structured_output = StructuredOutputManager(grammar_compiler)
    health = DrafterHealth({}, warn)
    # An earlier answer often matches by chance, so it needs a gate that weighs each draft.
    keeps_answers = settings.answer_index_tokens and isinstance(gate, AdaptiveGate)
    answers = AnswerIndex(settings.answer_index_tokens) if keeps_answers else None
    engine = Engine(
        scheduler, executor, gate, drafter, health=health, structured_output=structured_output, answers=answers
    )
    engine.set_drafters(describe_drafters(resolved))
    return engine


def build_local_engine(resolved: ResolvedConfig, progress: "Progress | None" = None) -> Engine:
    """Builds an engine that runs rank 0 and the drafters in this process, and any other ranks in child processes.

    The engine's executor is a `RankExecutor`. The children end when it is garbage collected.
    """
    from raydec.worker.executor import RankExecutor

    read_ahead(resolved.target)
    broadcast = None
    draft_followers = None
    if resolved.settings.num_ranks == 1:
        kernels = build_kernels(resolved)
        check_gpu_kernels(resolved, kernels)
        runner = build_runner(resolved, resolved.target, kernels, progress=progress)
    else:
        from raydec.engine.follower_processes import FollowerProcesses

        followers = FollowerProcesses(resolved)
        runner = followers.load(progress)
        broadcast = followers.broadcast
        if group := inline_drafter_group(resolved, runner):
            draft_followers = DraftFollowers(group, broadcast)
    drafter = build_inline_drafter(resolved, runner, draft_followers)
    executor = RankExecutor(runner, broadcast, drafter=prepare_drafting_ahead(resolved, drafter))
    return build_engine(resolved, executor, drafter, runner.cache_config.num_pages)
