"""`LearnedDrafterSpec`, which each architecture of learned drafter subclasses, and the plain values that it holds."""

from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from raydec.models.learned.weight_map import DrafterWeightMaps
from raydec.models.sharding import UNSHARDED, Shard
from raydec.models.spec import ModelSpec
from raydec.models.weights.source import ModelSource

if TYPE_CHECKING:
    from raydec.models.learned.networks import DraftNetwork, NetworkParts

# A drafter that raydec trained is a published kind of checkpoint with two additions, which other engines ignore.
TRAINING_RECORD_KEY = "raydec"  # in config.json
TRAINING_RECORD_VERSION = 1
EXTRAS_FILE = "raydec.safetensors"  # holds the confidence head and the reduced vocabulary


@dataclass(frozen=True)
class TrainingRecord:
    """What `raydec train-drafter` writes into config.json, so that a server can tell when the drafter is misused."""

    target_fingerprint: str  # of the weights that it was trained for
    acceptance: float  # the rate for the first token of a greedy draft, on held-out prompts


@dataclass(frozen=True, kw_only=True)
class DraftHeadSpec:
    """The optional parts of a drafter's LM head. A size of 0 means that the part is absent."""

    logit_scale: float = 1.0
    softcap: float = 0.0
    markov_rank: int = 0  # of DSpark's low-rank Markov head
    confidence_inputs: int = 0  # the input width of DSpark's confidence head
    selector_rank: int = 0  # of DFlash2's candidate selector
    selector_top_k: int = 0  # candidates that the selector chooses among


@dataclass(frozen=True, kw_only=True)
class LearnedDrafterSpec(ABC):
    """Describes a learned drafter apart from its decoder layers, which an ordinary `ModelSpec` describes.

    A tap is a hidden state of the target that the drafter reads. Tap i is the residual stream as it enters layer i,
    the tap numbered one past the last layer is the output of the final norm, and the next one is that norm's input.
    """

    is_own_checkpoint: ClassVar[bool] = True  # or else its tensors are in the target's

    taps: tuple[int, ...]  # in the order that they are concatenated
    draft_vocab_size: int  # columns of its LM head, which may cover only part of the target's vocabulary
    block_size: int = 1  # rows per request in one forward pass
    head: DraftHeadSpec = field(default_factory=DraftHeadSpec)
    training_record: TrainingRecord | None = None

    @property
    def max_drafts(self) -> int | None:
        """The deepest draft that it can make, or None if there is no limit."""
        return None

    def with_conventions(self, target: ModelSpec, last_tap: str, first_row: str) -> Self:
        """Applies the settings `draft_last_tap` and `draft_first_row`."""
        num_layers = len(target.layers)
        last = {"after_norm": num_layers, "before_norm": num_layers + 1}.get(last_tap)
        return replace(self, taps=tuple(last if last and tap >= num_layers else tap for tap in self.taps))

    @classmethod
    def matches(cls, config: dict[str, Any]) -> bool:
        """Whether a checkpoint with this config.json has this architecture."""
        return False

    @classmethod
    @abstractmethod
    def read(cls, source: ModelSource, target: ModelSpec) -> tuple[ModelSpec, Self]:
        """Reads the config at `source`, and raises `SetupError` unless it suits the target.

        The `ModelSpec` has the drafter's layers, and the target's vocabulary size.
        """

    @abstractmethod
    def weight_maps(
        self, spec: ModelSpec, target: ModelSpec, present: Container[str], shard: Shard = UNSHARDED
    ) -> DrafterWeightMaps:
        """Says where one shard's parameters are in a checkpoint that has the tensor names `present`."""

    @abstractmethod
    def build_network(self, parts: "NetworkParts") -> "DraftNetwork":
        """Puts the network together from its loaded layers and parameters."""
