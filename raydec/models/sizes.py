"""Counts a model's memory, and the bytes and FLOPs of its forward pass, without loading it.

Weights are counted from the same weight maps that the loader follows.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from raydec.core.speculation.cost_model import ModelCost
from raydec.models.cache_config import PAGE_SIZE, CacheConfig
from raydec.models.layers.base import AnyAttentionSpec, CacheCost
from raydec.models.sharding import Shard
from raydec.models.spec import ModelSpec
from raydec.models.weights.on_load import on_load_format
from raydec.models.weights.tensor_slice import TensorSlice
from raydec.models.weights.weight_map import layer_weight_map, outer_weight_map

_FLOAT32_BYTES = 4
_BFLOAT16_BYTES = 2
_FLOPS_PER_WEIGHT = 2  # a multiply and an add, per token
_FLOPS_PER_STATE_ELEMENT = 7  # the decay, and three products with the recurrent state, per token
# Walking a large model's weight maps takes 10 ms, and the planner asks for the same counts once per type of GPU.
_MAX_CACHED_RESULTS = 128


def _loaded_bytes(spec: ModelSpec, key: str, tensor: TensorSlice) -> int:
    """The memory that a slice takes once it is loaded. `key` is its key in the weight map."""
    scheme = spec.quantization.scheme_of(tensor.name_of(0)) if tensor.linear else None
    if scheme and tensor.dequantized:
        return tensor.elements * _FLOAT32_BYTES
    if scheme:
        return tensor.packed_bytes(scheme, spec.float_bytes)
    if on_load := on_load_format(spec.quantization.on_load, key, tensor):
        return on_load.nbytes(tensor)
    is_matrix = len(tensor.shape) == 2
    return tensor.elements * (spec.float_bytes if is_matrix else _FLOAT32_BYTES)


def _keyed_slices(spec: ModelSpec, shard: Shard) -> Iterator[tuple[str, TensorSlice]]:
    """Yields every slice that the rank loads, with its key in the weight map."""
    weight_maps = [outer_weight_map(spec, shard)]
    weight_maps += [layer_weight_map(spec, shard, index) for index in shard.local_layers(spec)]
    for weight_map in weight_maps:
        for key, slices in weight_map.items():
            for tensor in slices:
                yield key, tensor


def parameter_count(spec: ModelSpec) -> int:
    """The parameters of the whole language model. A tied LM head isn't counted a second time."""
    return sum(tensor.elements for _, tensor in _keyed_slices(spec.quantized_on_load("none"), Shard()))


@lru_cache(_MAX_CACHED_RESULTS)
def weight_bytes(spec: ModelSpec, shard: Shard) -> int:
    """The memory that one rank's weights take once they are loaded."""
    return sum(_loaded_bytes(spec, key, tensor) for key, tensor in _keyed_slices(spec, shard))


def _attention_layers(spec: ModelSpec, shard: Shard) -> list[AnyAttentionSpec]:
    return [spec.layers[index].attention for index in shard.local_layers(spec)]


def _paged_costs(spec: ModelSpec, shard: Shard) -> list[CacheCost]:
    return [each.cache_cost(shard) for each in _attention_layers(spec, shard) if not each.sliding_window]


def kv_bytes_per_token(spec: ModelSpec, shard: Shard, element_bytes: int = _FLOAT32_BYTES) -> int:
    """One rank's KV cache per token of context. Only full-attention layers count, since the others' size is fixed."""
    return sum(cost.token_elements for cost in _paged_costs(spec, shard)) * element_bytes


def page_bytes(spec: ModelSpec, shard: Shard, cache_config: CacheConfig) -> int:
    """One page over all of a rank's layers. Under a resident budget, this includes the bounds on the page's keys."""
    kv_bytes = PAGE_SIZE * kv_bytes_per_token(spec, shard, cache_config.element_bytes)
    if cache_config.residency is None:
        return kv_bytes
    bound_elements = 2 * sum(cost.key_elements for cost in _paged_costs(spec, shard))  # a maximum and a minimum
    return kv_bytes + bound_elements * max(cache_config.element_bytes, _BFLOAT16_BYTES)


def state_bytes(spec: ModelSpec, shard: Shard, cache_config: CacheConfig) -> int:
    """One rank's caches that don't grow with the context: all rings, recurrent state and resident pages."""
    slot_bytes = 0
    for attention in _attention_layers(spec, shard):
        slot_bytes += attention.recurrent_slot_bytes(shard, cache_config)
        if attention.sliding_window:
            ring_tokens = cache_config.ring_pages(spec.sliding_window) * PAGE_SIZE
            slot_bytes += ring_tokens * attention.cache_cost(shard).token_elements * cache_config.element_bytes
    resident_tokens = cache_config.resident_pages * PAGE_SIZE
    resident_bytes = resident_tokens * kv_bytes_per_token(spec, shard, cache_config.element_bytes)
    return cache_config.num_state_slots * slot_bytes + cache_config.max_running * resident_bytes


@dataclass(frozen=True)
class CacheWork:
    """The attention cost of all the layers that read at most the same number of tokens."""

    window: int  # in tokens; 0 means full attention
    bytes: float  # read per token of context
    flops: float  # per pair of a query token and a context token


@dataclass(frozen=True, kw_only=True)
class RankWork:
    """The bytes that a forward pass reads and the FLOPs that it computes on one rank, summed over pipeline stages.

    The planner sends this class and `CacheWork` to `raydec/console/roofline.js`, which reads the fields by name.
    """

    dense_bytes: float  # all weights but the embedding, the LM head and the routed experts
    dense_flops: float  # per token
    head_bytes: float  # the LM head
    head_flops: float  # per sampled row
    experts: int  # routed experts per MoE layer
    top_k: int
    expert_bytes: float  # read if one expert is active in every MoE layer
    expert_flops: float  # per token
    caches: tuple[CacheWork, ...]
    recurrent_bytes: float  # per sequence, whose recurrent state is read and written once
    recurrent_flops: float  # per token


def _weight_category(spec: ModelSpec, shard: Shard, key: str, tensor: TensorSlice) -> str:
    """The term of `RankWork` that a slice counts towards. An embedding counts only where it is the LM head too."""
    if tensor.experts:
        return "experts"
    if key == "embedding":
        is_head = shard.is_last_stage and "head" not in outer_weight_map(spec, shard)
        return "head" if is_head else "embedding"
    return "head" if key == "head" else "dense"


@lru_cache(_MAX_CACHED_RESULTS)
def rank_work(spec: ModelSpec, shards: tuple[Shard, ...], element_bytes: int) -> RankWork:
    """Counts a pass through `shards`, one from each pipeline stage. `element_bytes` is the KV cache's."""
    bytes_by_category = Counter[str]()
    weights_by_category = Counter[str]()
    kv_bytes_by_window = Counter[int]()
    pair_flops_by_window = Counter[int]()
    state_elements = 0
    for shard in shards:
        for key, tensor in _keyed_slices(spec, shard):
            category = _weight_category(spec, shard, key, tensor)
            bytes_by_category[category] += _loaded_bytes(spec, key, tensor)
            weights_by_category[category] += tensor.elements
        for attention in _attention_layers(spec, shard):
            cost = attention.cache_cost(shard)
            state_elements += cost.state_elements
            for read in cost.reads:
                kv_bytes_by_window[read.window] += read.elements * element_bytes
                pair_flops_by_window[read.window] += read.pair_flops

    moe = next((layer.mlp for layer in spec.layers if layer.mlp.num_experts), None)
    num_experts = moe.num_experts if moe else 0
    top_k = moe.top_k if moe else 0
    return RankWork(
        dense_bytes=bytes_by_category["dense"],
        dense_flops=_FLOPS_PER_WEIGHT * weights_by_category["dense"],
        head_bytes=bytes_by_category["head"],
        head_flops=_FLOPS_PER_WEIGHT * weights_by_category["head"],
        experts=num_experts,
        top_k=top_k,
        expert_bytes=bytes_by_category["experts"] / max(num_experts, 1),
        expert_flops=_FLOPS_PER_WEIGHT * weights_by_category["experts"] * top_k / max(num_experts, 1),
        caches=tuple(
            CacheWork(window=window, bytes=kv_bytes_by_window[window], flops=pair_flops_by_window[window])
            for window in sorted(kv_bytes_by_window)
        ),
        recurrent_bytes=2 * _FLOAT32_BYTES * state_elements,
        recurrent_flops=_FLOPS_PER_STATE_ELEMENT * state_elements,
    )


def model_cost(spec: ModelSpec, cache_config: CacheConfig | None = None) -> ModelCost:
    """The unsharded model's bytes and FLOPs, which the step cost model starts from. The default cache is a CPU's."""
    work = rank_work(spec, (Shard(),), cache_config.element_bytes if cache_config else _FLOAT32_BYTES)
    full_attention = next((cache for cache in work.caches if not cache.window), CacheWork(window=0, bytes=0, flops=0))
    return ModelCost(
        dense_bytes=float(work.dense_bytes + work.head_bytes),
        token_flops=work.dense_flops + work.expert_flops,
        head_flops=work.head_flops,
        kv_bytes=full_attention.bytes,
        attention_flops=full_attention.flops,
        expert_bytes=work.expert_bytes,
        num_experts=work.experts,
        top_k=work.top_k,
        on_gpu=bool(cache_config and cache_config.on_gpu),
    )
