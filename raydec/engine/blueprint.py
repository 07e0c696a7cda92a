"""A deployment's settings after they have met its model: plain values, from which any process builds its part."""

from dataclasses import dataclass

from raydec.core.request import Limits
from raydec.core.settings import EngineSettings
from raydec.models.source import Source
from raydec.models.spec import ModelSpec


@dataclass(frozen=True)
class Model:
    source: Source
    spec: ModelSpec


@dataclass(frozen=True)
class Blueprint:
    settings: EngineSettings
    target: Model
    draft_model: Model | None
    limits: Limits
    pages: int
    cache_tokens: int
