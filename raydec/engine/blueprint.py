"""A deployment's settings after they have met its model: plain values, from which any process builds its part."""

from dataclasses import dataclass, field

from raydec.core.cost import Footprint
from raydec.core.request import Limits
from raydec.core.settings import EngineSettings
from raydec.models.capacity import Capacity
from raydec.models.learned.spec import Learned
from raydec.models.sharding import Shard, all_shards
from raydec.models.source import Source
from raydec.models.spec import ModelSpec


@dataclass(frozen=True)
class Model:
    source: Source
    spec: ModelSpec
    capacity: Capacity
    footprint: Footprint
    learned: Learned | None = None  # for a drafter that reads the target's hidden states


@dataclass(frozen=True)
class Blueprint:
    settings: EngineSettings
    target: Model
    draft_models: dict[str, Model]  # by the drafter's name
    limits: Limits
    chat_template: str | None = field(default=None, repr=False)  # the operator's own, which other nodes can't read
    vocabulary: bytes = field(default=b"", repr=False)  # for a server's grammars, so that ranks load no tokenizer

    @property
    def on_gpu(self) -> bool:
        return self.target.capacity.on_gpu

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(sorted({tap for m in self.draft_models.values() if m.learned for tap in m.learned.taps}))

    def positions(self, model: Model) -> int:
        """That a model's passes can reach. A learned drafter's run past the end of a sequence."""
        if model.learned:
            return self.limits.max_model_len + model.capacity.step_tokens
        return min(self.limits.max_model_len, model.spec.max_positions)

    @property
    def shards(self) -> list[Shard]:
        return all_shards(self.settings.tp, self.settings.pp, self.settings.expert_parallel)
