"""What each kind of attention and of MLP declares about itself. Sizes are the whole model's, unless given a shard."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from raydec.core.settings import EngineSettings
    from raydec.models.batch import ForwardBatch
    from raydec.models.cache_config import CacheConfig
    from raydec.models.process_group import ProcessGroup
    from raydec.models.sharding import Shard
    from raydec.models.spec import RopeSpec
    from raydec.models.weights.parameters import ParameterLoader
    from raydec.models.weights.weight_map import WeightMap
    from raydec_kernels import Kernels

FLOPS_PER_HEAD_ELEMENT = 4  # a multiply and an add for the score, and again for the value, per query and key


class LayerSite(NamedTuple):
    """Where a layer's tensors are in a checkpoint, and which rank's slices are wanted."""

    prefix: str  # of the layer's tensor names
    present: Container[str]  # see `weight_map.py`
    hidden_size: int
    shard: Shard
    has_experts: bool


class LoadContext(NamedTuple):
    """What a sublayer is loaded from."""

    parameters: ParameterLoader  # reads by the keys of the layer's weight map
    shard: Shard
    group: ProcessGroup | None
    eps: float  # the model's rms_norm_eps
    cos_sin_of: Callable[[RopeSpec], Tensor]


class CacheRead(NamedTuple):
    """One pass of a layer over its cache, on one rank."""

    window: int  # the most tokens of context that it reads; 0 means all
    elements: int  # read per token of context
    pair_flops: int  # per pair of a query token and a context token


@dataclass(frozen=True, kw_only=True)
class CacheCost:
    """What one rank keeps for one layer, and what a pass does with it."""

    token_elements: int = 0  # cached per token: in a ring with a sliding window, and otherwise in pages
    key_elements: int = 0  # those of them that are keys
    reads: tuple[CacheRead, ...] = ()
    state_elements: int = 0  # of one sequence's recurrent state


class AttentionLayer(Protocol):
    def new_cache(self, kernels: Kernels, cache_config: CacheConfig, ring_pages: int) -> Any:
        """Allocates the layer's cache, which has `page_tensors` and `state_tensors` as `PagedCache` does."""

    def __call__(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, cache: Any) -> Tensor:
        """[T, H] to [T, H]."""


class MlpLayer(Protocol):
    def __call__(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, active_experts: Tensor) -> Tensor:
        """[T, H] to [T, H], or on a GPU to its parts. Adds the number of distinct experts to `active_experts`."""


class SublayerSpec(ABC):
    @abstractmethod
    def weight_map(self, site: LayerSite) -> WeightMap:
        """One rank's slices of the checkpoint. The two sublayers of a layer share one space of keys."""

    @abstractmethod
    def can_split(self, tp: int, expert_parallel: bool) -> bool:
        """Whether `tp` ranks can share it."""

    @abstractmethod
    def kernel_checks(self, cache_dtype: str, context_parallel: bool) -> set[str]:
        """The names of the cases in `raydec_kernels.check_cases` that cover its kernels, other than the matmul."""

    @property
    @abstractmethod
    def num_launches(self) -> int:
        """Its Triton launches in a decode step, with the norm before it. A test compares this with the dry run."""


class AnyAttentionSpec(SublayerSpec):
    """The sublayer through which a token sees earlier ones."""

    num_heads: int
    sliding_window: int  # keys that a token sees, its own included; 0 means no limit
    is_recurrent = False  # it keeps a state of fixed size in each state slot, and no keys
    can_split_cache = False  # by position, under decode_context_parallel
    needs_previous_layer = False  # it reads what that layer left in `ForwardBatch.carried`, so can't start a stage

    @abstractmethod
    def load(self, context: LoadContext) -> AttentionLayer: ...

    @abstractmethod
    def cache_cost(self, shard: Shard) -> CacheCost: ...

    def recurrent_slot_bytes(self, shard: Shard, cache_config: CacheConfig) -> int:
        """What one rank keeps in each state slot, apart from a ring."""
        return 0

    def check_settings(self, settings: EngineSettings) -> None:
        """Raises SetupError for a setting that this kind of layer can't obey."""

    def for_mtp(self) -> AnyAttentionSpec:
        """The attention with which the MTP layer of such a model drafts."""
        return self


class AnyMlpSpec(SublayerSpec):
    intermediate_size: int
    num_experts: int  # routed ones; 0 if it is dense
    top_k: int

    @abstractmethod
    def load(self, context: LoadContext) -> MlpLayer: ...
