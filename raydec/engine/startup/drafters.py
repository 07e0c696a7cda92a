"""Builds the drafters that the settings name, and connects the learned ones to the target's hidden states."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, cast

from raydec.core.request import DEFAULT_DRAFTER
from raydec.core.speculation.drafter_health import DrafterHealth
from raydec.core.speculation.proposal import Drafter
from raydec.drafters.multi import MultiDrafter
from raydec.engine.startup.drafter_kinds import DRAFTER_KINDS
from raydec.engine.startup.drafter_kinds.base import ModelDrafterKind, ModelFreeDrafterKind
from raydec.engine.startup.model_runner import build_kernels
from raydec.engine.startup.resolved_config import ResolvedConfig

if TYPE_CHECKING:
    from torch import Tensor

    from raydec.drafters.learned import LearnedDrafter
    from raydec.worker.model_runner import ModelRunner
    from raydec_kernels import Kernels

WarnCallback = Callable[[str, str], None]  # takes a drafter's name, and a description of what is wrong with it


def build_drafter(resolved: ResolvedConfig, kernels: "Kernels | None" = None) -> Drafter | None:
    """Returns one `Drafter` that serves all the named drafters, or None if speculation is off.

    Without `kernels`, they are loaded only if some drafter has a model. A learned drafter can't propose until
    `attach_hidden_states` has been called.
    """
    drafters: dict[str, Drafter] = {}
    for name, drafter in resolved.settings.named_drafters.items():
        if model := resolved.model_drafters.get(name):
            kind = DRAFTER_KINDS[model.drafter_kind]
            assert isinstance(kind, ModelDrafterKind)
            kernels = kernels or build_kernels(resolved)
            drafters[name] = kind.build(resolved, model, kernels)
        else:
            kind = DRAFTER_KINDS[drafter]
            assert isinstance(kind, ModelFreeDrafterKind)
            drafters[name] = kind.build(resolved)
    return MultiDrafter(drafters) if len(drafters) > 1 else drafters.get(DEFAULT_DRAFTER)


def attach_hidden_states(drafter: Drafter | None, tables: Mapping[str, "Tensor"]) -> None:
    """Gives each learned drafter, by name, the table in which the target stores hidden states for it."""
    for name, table in tables.items():
        learned = drafter.drafters[name] if isinstance(drafter, MultiDrafter) else drafter
        cast("LearnedDrafter", learned).hidden_states = table


def build_inline_drafter(resolved: ResolvedConfig, runner: "ModelRunner") -> Drafter | None:
    """Builds the drafters in the process of the target's `runner`, whose kernels and hidden states they share."""
    drafter = build_drafter(resolved, runner.model.kernels)
    if runner.hidden_states:
        attach_hidden_states(
            drafter, {name: reader.table.rows for name, reader in runner.hidden_states.projections.items()}
        )
    return drafter


def build_drafter_health(resolved: ResolvedConfig, warn: WarnCallback) -> DrafterHealth:
    """Sets up the warnings for drafters from `raydec train-drafter`.

    One is given at once for a drafter that was trained on other weights, and later if acceptance falls well below
    what training measured.
    """
    records = {
        name: model.learned.training_record
        for name, model in resolved.model_drafters.items()
        if model.learned and model.learned.training_record
    }
    health = DrafterHealth({name: record.acceptance for name, record in records.items()}, warn)
    for name, record in records.items():
        from raydec.engine.startup.checkpoints import open_checkpoint

        if record.target_fingerprint != open_checkpoint(resolved.target).fingerprint():
            health.report_target_mismatch(name)
    return health
