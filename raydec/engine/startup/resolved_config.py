"""A deployment's settings after they have met its model: plain values, from which any process builds its part."""

from dataclasses import dataclass, field

from raydec.core.request import Limits
from raydec.core.settings import EngineSettings
from raydec.core.speculation.cost_model import ModelCost
from raydec.models.capacity import CacheConfig
from raydec.models.learned.spec import LearnedDrafterSpec
from raydec.models.sharding import Shard, all_shards
from raydec.models.spec import ModelSpec
from raydec.models.weights.source import Source


@dataclass(frozen=True)
class ResolvedModel:
    source: Source
    spec: ModelSpec
    cache_config: CacheConfig
    cost: ModelCost
    learned: LearnedDrafterSpec | None = None  # for a drafter that reads the target's hidden states


@dataclass(frozen=True)
class ResolvedConfig:
    settings: EngineSettings
    target: ResolvedModel
    draft_models: dict[str, ResolvedModel]  # by the drafter's name
    limits: Limits
    chat_template: str | None = field(default=None, repr=False)  # the operator's own, which other nodes can't read
    vocabulary: bytes = field(default=b"", repr=False)  # for a server's grammars, so that ranks load no tokenizer

    @property
    def on_gpu(self) -> bool:
        return self.target.cache_config.on_gpu

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(sorted({tap for m in self.draft_models.values() if m.learned for tap in m.learned.taps}))

    def positions(self, model: ResolvedModel) -> int:
        """That a model's passes can reach. A learned drafter's run past the end of a sequence."""
        if model.learned:
            return self.limits.max_model_len + model.cache_config.step_tokens
        return min(self.limits.max_model_len, model.spec.max_positions)

    @property
    def shards(self) -> list[Shard]:
        return all_shards(self.settings.tp, self.settings.pp, self.settings.expert_parallel)
