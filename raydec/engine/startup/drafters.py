"""Builds the drafters that the settings name, and connects the learned ones to the target's hidden states."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from raydec.core.request import DEFAULT_DRAFTER
from raydec.core.scheduling.step_plan import Segment
from raydec.core.speculation.draft_command import DraftCommand
from raydec.core.speculation.loaded_drafter import LoadedDrafter
from raydec.core.speculation.proposal import Drafter
from raydec.drafters.multi import MultiDrafter
from raydec.engine.startup.drafter_kinds import DRAFTER_KINDS
from raydec.engine.startup.drafter_kinds.base import DraftFollowers, ModelDrafterKind, ModelFreeDrafterKind
from raydec.engine.startup.drafter_kinds.learned import build_draft_runner
from raydec.engine.startup.model_runner import build_kernels
from raydec.engine.startup.resolved_config import ResolvedConfig

if TYPE_CHECKING:
    from torch import Tensor

    from raydec.models.process_group import ProcessGroup
    from raydec.worker.executor import DraftsAhead
    from raydec.worker.hidden_states import HiddenStateStore
    from raydec.worker.model_runner import ModelRunner
    from raydec_kernels import Kernels

WarnCallback = Callable[[str, str], None]  # takes a drafter's name, and a description of what is wrong with it


def build_drafter(
    resolved: ResolvedConfig, kernels: "Kernels | None" = None, followers: DraftFollowers | None = None
) -> Drafter | None:
    """Returns one `Drafter` that serves all the named drafters, or None if speculation is off.

    Without `kernels`, they are loaded only if some drafter has a model. A learned drafter can't propose until
    `attach_hidden_states` has been called. If it is sharded, each of its `followers` must run a `DraftFollower`.
    """
    drafters: dict[str, Drafter] = {}
    for name, drafter in resolved.named_drafters.items():
        if model := resolved.model_drafters.get(name):
            kind = DRAFTER_KINDS[model.drafter_kind]
            assert isinstance(kind, ModelDrafterKind)
            kernels = kernels or build_kernels(resolved)
            drafters[name] = kind.build(resolved, model, kernels, followers and _naming_commands(followers, name))
        else:
            kind = DRAFTER_KINDS[drafter]
            assert isinstance(kind, ModelFreeDrafterKind)
            drafters[name] = kind.build(resolved)
    return MultiDrafter(drafters) if len(drafters) > 1 else drafters.get(DEFAULT_DRAFTER)


def _naming_commands(followers: DraftFollowers, name: str) -> DraftFollowers:
    return followers._replace(broadcast=lambda command: followers.broadcast(replace(command, drafter=name)))


def attach_hidden_states(
    drafter: Drafter | None, tables: Mapping[str, "Tensor"], store: "HiddenStateStore | None" = None
) -> None:
    """Gives each learned drafter its table of hidden states, and their `store` if it is in this process.

    `tables` has one for each drafter's name, or else the one that all of them read.
    """
    if not tables or drafter is None:
        return
    from raydec.drafters.learned import LearnedDrafter
    from raydec.worker.hidden_states import ALL_TAPS

    for name, each in (drafter.drafters if isinstance(drafter, MultiDrafter) else {DEFAULT_DRAFTER: drafter}).items():
        if isinstance(each, LearnedDrafter):
            each.hidden_states.attach(tables[ALL_TAPS if ALL_TAPS in tables else name], store)


def build_inline_drafter(
    resolved: ResolvedConfig, runner: "ModelRunner", followers: DraftFollowers | None = None
) -> Drafter | None:
    """Builds the drafters in the process of the target's `runner`, whose kernels and hidden states they share."""
    drafter = build_drafter(resolved, runner.model.kernels, followers)
    if store := runner.hidden_states:
        attach_hidden_states(drafter, {name: each.table.rows for name, each in store.projections.items()}, store)
    return drafter


def prepare_drafting_ahead(resolved: ResolvedConfig, drafter: Drafter | None) -> "DraftsAhead | None":
    """Returns the drafter, warmed up for it, if it can draft behind the target's sampler.

    That takes one block drafter, in the process of a target that has a single pipeline stage.
    """
    from raydec.drafters.block import BlockDrafter

    if not isinstance(drafter, BlockDrafter) or not drafter.can_draft_ahead or resolved.settings.pp > 1:
        return None
    drafter.warm_up_drafting_ahead()
    return drafter


class DraftFollower:
    """Holds a shard, other than the first, of each learned drafter. `store` is the rank's, if it runs inside one."""

    def __init__(
        self,
        resolved: ResolvedConfig,
        kernels: "Kernels",
        tp_rank: int,
        group: "ProcessGroup",
        store: "HiddenStateStore | None" = None,
    ) -> None:
        self._runners = {
            name: build_draft_runner(resolved, model, kernels, tp_rank, group)
            for name, model in resolved.model_drafters.items()
            if model.learned
        }
        for name, projected in store.projections.items() if store else ():
            self._runners[name].hidden_states.attach(projected.table.rows, store)

    def run(self, command: DraftCommand) -> None:
        self._runners[command.drafter].follow(command)


def inline_drafter_group(resolved: ResolvedConfig, runner: "ModelRunner") -> "ProcessGroup | None":
    """Returns the ranks' own group if the drafter is sharded inside them."""
    return runner.model.group if resolved.drafter_is_inline and resolved.settings.drafter_tp > 1 else None


def follow_rank0(
    resolved: ResolvedConfig, runner: "ModelRunner", receive: Callable[[], list[Segment] | DraftCommand | None]
) -> None:
    """The loop of every other rank: runs each step and each draft command, until `receive` raises."""
    import torch

    drafter = None
    if group := inline_drafter_group(resolved, runner):
        tp_rank = runner.model.shard.tp_rank
        drafter = DraftFollower(resolved, runner.model.kernels, tp_rank, group, runner.hidden_states)
    with torch.inference_mode():
        while True:
            message = receive()
            if isinstance(message, DraftCommand):
                assert drafter
                drafter.run(message)
            elif message:
                runner.run(message)


def describe_drafters(resolved: ResolvedConfig) -> dict[str, LoadedDrafter]:
    described = dict.fromkeys(resolved.named_drafters, LoadedDrafter())
    for name, model in resolved.model_drafters.items():
        described[name] = LoadedDrafter(model.source.location, model.cost)
        if model.learned and (record := model.learned.training_record):
            from raydec.engine.startup.checkpoints import open_checkpoint

            suits_target = record.target_fingerprint == open_checkpoint(resolved.target).fingerprint()
            described[name] = replace(described[name], trained_acceptance=record.acceptance, suits_target=suits_target)
    return described
