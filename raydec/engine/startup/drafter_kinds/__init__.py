"""The registry of drafter kinds. Start-up, training and the planner all find a drafter's kind here.

Importing this package must not import torch, since the n-gram drafter's process runs without it.
"""

from dataclasses import replace

from raydec.core.errors import SetupError
from raydec.core.settings import EngineSettings
from raydec.engine.startup.drafter_kinds.base import DrafterKind, ModelDrafterKind
from raydec.engine.startup.drafter_kinds.draft_model import DraftModelKind
from raydec.engine.startup.drafter_kinds.learned import LearnedKind
from raydec.engine.startup.drafter_kinds.ngram import NgramKind
from raydec.engine.startup.resolved_config import ResolvedModel
from raydec.models.learned.config import architecture_name, read_config_json
from raydec.models.learned.dflash import DFlashSpec
from raydec.models.learned.eagle3 import Eagle3Spec
from raydec.models.learned.mtp import MtpSpec
from raydec.models.learned.spec import LearnedDrafterSpec
from raydec.models.spec import ModelSpec
from raydec.models.weights.source import ModelSource, locate_model

# `--drafter` selects a built-in kind by its key. Anything else names a checkpoint, whose kind is the first of these
# that matches its config.json.
DRAFTER_KINDS: dict[str, DrafterKind] = {
    "ngram": NgramKind(built_in=True),
    "mtp": LearnedKind(MtpSpec, built_in=True),
    "eagle3": LearnedKind(Eagle3Spec, description="EAGLE-3"),
    "dflash": LearnedKind(DFlashSpec, description="DFlash, DSpark"),
    "draft_model": DraftModelKind(description="an ordinary language model"),
}


def is_built_in(drafter: str) -> bool:
    """Whether this value of `--drafter` is a kind's name. If such a kind has a model, it is part of the target's."""
    return drafter in DRAFTER_KINDS and DRAFTER_KINDS[drafter].built_in


def has_model(drafter: str) -> bool:
    """Whether this value of `--drafter` has weights to load."""
    return not is_built_in(drafter) or isinstance(DRAFTER_KINDS[drafter], ModelDrafterKind)


def find_model_kind(drafter: str, source: ModelSource) -> tuple[str, ModelDrafterKind]:
    """Returns the key and the kind for a value of `--drafter` that has a model, whose files are at `source`."""
    if not is_built_in(drafter):
        return _match_checkpoint(source)
    kind = DRAFTER_KINDS[drafter]
    assert isinstance(kind, ModelDrafterKind)
    return drafter, kind


def _match_checkpoint(source: ModelSource) -> tuple[str, ModelDrafterKind]:
    config = read_config_json(source)
    for key, kind in DRAFTER_KINDS.items():
        if isinstance(kind, ModelDrafterKind) and kind.matches(config):
            return key, kind
    supported = ", ".join(kind.description for kind in DRAFTER_KINDS.values() if not kind.built_in)
    raise SetupError(f"drafter {source.name} is of the kind {architecture_name(config)}; these work: {supported}")


def resolve_drafter(settings: EngineSettings, drafter: str, target: ResolvedModel) -> ResolvedModel:
    """Finds and describes the model for a value of `--drafter` that has one. Its cache has no pages yet."""
    source = target.source if is_built_in(drafter) else locate_model(drafter)
    key, kind = find_model_kind(drafter, source)
    return replace(kind.resolve(settings, source, target), drafter_kind=key)


def read_learned_config(source: ModelSource, target: ModelSpec) -> tuple[ModelSpec, LearnedDrafterSpec] | None:
    """Reads the config of the learned drafter at `source`. Returns None if the checkpoint is of another kind."""
    _, kind = _match_checkpoint(source)
    return kind.read_config(source, target) if isinstance(kind, LearnedKind) else None
