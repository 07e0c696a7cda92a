"""A deployment's settings after they have met its model: plain values, from which any process builds its part."""

from dataclasses import dataclass

from raydec.core.cost import Footprint
from raydec.core.request import Limits
from raydec.core.settings import EngineSettings
from raydec.models.capacity import Capacity
from raydec.models.sharding import Shard, all_shards
from raydec.models.source import Source
from raydec.models.spec import ModelSpec


@dataclass(frozen=True)
class Model:
    source: Source
    spec: ModelSpec
    capacity: Capacity
    footprint: Footprint


@dataclass(frozen=True)
class Blueprint:
    settings: EngineSettings
    target: Model
    draft_model: Model | None
    limits: Limits

    @property
    def on_gpu(self) -> bool:
        return self.target.capacity.on_gpu

    @property
    def shards(self) -> list[Shard]:
        return all_shards(self.settings.tp, self.settings.pp, self.settings.expert_parallel)
