"""The kind of drafter that copies from a request's own text."""

from raydec.core.speculation.proposal import Drafter
from raydec.drafters.ngram import NgramDrafter
from raydec.engine.startup.drafter_kinds.base import ModelFreeDrafterKind
from raydec.engine.startup.resolved_config import ResolvedConfig


class NgramKind(ModelFreeDrafterKind):
    """Builds an `NgramDrafter`, which has no settings."""

    def build(self, resolved: ResolvedConfig) -> Drafter:
        return NgramDrafter()
