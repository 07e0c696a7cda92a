"""The settings once they have been resolved against the models and the machine.

These are plain, picklable values. Every process of a deployment gets a copy, and builds its own part from it.
"""

from dataclasses import dataclass, field

from raydec.core.request import RequestLimits
from raydec.core.settings import EngineSettings
from raydec.core.speculation.cost_model import ModelCost
from raydec.models.cache_config import CacheConfig
from raydec.models.learned.spec import LearnedDrafterSpec
from raydec.models.sharding import UNSHARDED, Shard, drafter_shards, target_shards
from raydec.models.spec import ModelSpec
from raydec.models.weights.source import ModelSource


@dataclass(frozen=True)
class ResolvedModel:
    """The target, or a drafter's model: where its files are, its shape, its caches, and what a pass of it costs."""

    source: ModelSource
    spec: ModelSpec
    cache_config: CacheConfig
    cost: ModelCost
    learned: LearnedDrafterSpec | None = None  # set for a drafter that reads the target's hidden states
    drafter_kind: str = ""  # a key of `DRAFTER_KINDS`, or empty for the target


@dataclass(frozen=True)
class ResolvedConfig:
    """Everything needed to build an engine, apart from the weights themselves. `resolve_config` makes one."""

    settings: EngineSettings
    target: ResolvedModel
    model_drafters: dict[str, ResolvedModel]  # by drafter name, for the drafters that have a model
    limits: RequestLimits
    # The text of the `chat_template` setting, since other nodes may not have the file that it names.
    chat_template: str | None = field(default=None, repr=False)
    # The serialised vocabulary, with which a server's ranks compile grammars without loading a tokenizer.
    vocabulary: bytes = field(default=b"", repr=False)
    # If set, rank 0 stores these taps unprojected, in ascending order. Any drafter that reads only them can be loaded.
    kept_taps: tuple[int, ...] = ()
    captured_taps: tuple[int, ...] = ()  # for a drafter to learn from: its own taps, then the final hidden state
    swapped_drafters: dict[str, str] | None = None  # by name, if they are not those that the settings name

    @property
    def named_drafters(self) -> dict[str, str]:
        return self.swapped_drafters or self.settings.named_drafters

    @property
    def num_drafter_actors(self) -> int:
        """Only learned drafters are sharded."""
        return self.settings.drafter_tp if any(model.learned for model in self.model_drafters.values()) else 1

    @property
    def on_gpu(self) -> bool:
        return self.target.cache_config.on_gpu

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's hidden states that are kept, or that any of its learned drafters reads, in ascending order."""
        taps = {tap for model in self.model_drafters.values() if model.learned for tap in model.learned.taps}
        return self.kept_taps or tuple(sorted(taps))

    @property
    def shards(self) -> list[Shard]:
        """The target's shard for each rank of a replica."""
        return target_shards(self.settings)

    @property
    def drafter_shards(self) -> list[Shard]:
        """The shards of its learned drafters."""
        return drafter_shards(self.settings, is_learned=True)

    @property
    def drafter_is_inline(self) -> bool:
        return getattr(self.settings, "drafter_mode", "inline") == "inline"

    @property
    def hidden_state_shards(self) -> list[Shard]:
        """Shard i says which columns of the hidden states rank i stores. For drafter actors, rank 0 stores them all."""
        return self.drafter_shards if self.drafter_is_inline else [UNSHARDED]

    def max_positions(self, model: ResolvedModel) -> int:
        """How many positions a model's passes can reach. A learned drafter's rows run past the end of a sequence."""
        if model.learned:
            return self.limits.max_model_len + model.cache_config.max_step_tokens
        return min(self.limits.max_model_len, model.spec.max_position_embeddings)
