"""A model's memory and work, counted from the layout that the loader follows."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from raydec.core.speculation.cost_model import ModelCost
from raydec.models.capacity import PAGE_SIZE, CacheConfig
from raydec.models.sharding import Shard
from raydec.models.spec import AnyAttentionSpec, AttentionSpec, DeltaNetSpec, MlaSpec, ModelSpec, MoeSpec
from raydec.models.weights.tensor_slice import ON_LOAD_GROUP, TensorSlice
from raydec.models.weights.weight_map import layer_weight_map, outer_weight_map

_remembered = lru_cache(128)  # a walk of a large model's layout takes 10 ms, and a plan asks again for each device


def _bytes(spec: ModelSpec, key: str, part: TensorSlice) -> int:
    scheme = spec.quantization.scheme_of(part.name_of(0)) if part.linear else None
    if scheme and key == "expand":  # it is turned on its side, which its scales can't follow
        return part.elements * 4
    if scheme:
        return part.packed_bytes(scheme, spec.float_bytes)
    if spec.quantization.on_load and part.linear and key not in ("head", "expand") and len(part.columns) % 8 == 0:
        group = math.gcd(ON_LOAD_GROUP, len(part.columns))
        return part.elements // 2 + part.elements // group * 2 + part.copies * len(part.rows) * 4
    return part.elements * (spec.float_bytes if len(part.shape) == 2 else 4)


def _parameters(spec: ModelSpec, shard: Shard) -> Iterator[tuple[str, TensorSlice]]:
    for layout in (
        outer_weight_map(spec, shard),
        *(layer_weight_map(spec, shard, index) for index in shard.layers(spec)),
    ):
        yield from ((key, part) for key, parts in layout.items() for part in parts)


def parameter_count(spec: ModelSpec) -> int:
    return sum(part.elements for _, part in _parameters(spec, Shard()))


@_remembered
def weight_bytes(spec: ModelSpec, shard: Shard) -> int:
    return sum(_bytes(spec, *parameter) for parameter in _parameters(spec, shard))


def _mixers(spec: ModelSpec, shard: Shard) -> list[AnyAttentionSpec]:
    return [spec.layers[index].attention for index in shard.layers(spec)]


def _token_elements(attention: AttentionSpec | MlaSpec, shard: Shard) -> int:
    return attention.head_dim * (1 if isinstance(attention, MlaSpec) else 2 * len(shard.kv_heads(attention)))


def _paged(spec: ModelSpec, shard: Shard) -> list[AttentionSpec | MlaSpec]:
    attending = [attention for attention in _mixers(spec, shard) if not isinstance(attention, DeltaNetSpec)]
    return [attention for attention in attending if not attention.window]


def kv_bytes_per_token(spec: ModelSpec, shard: Shard, element_bytes: int = 4) -> int:
    """Of the layers whose cache grows with the context."""
    return sum(_token_elements(attention, shard) for attention in _paged(spec, shard)) * element_bytes


def page_bytes(spec: ModelSpec, shard: Shard, cache_config: CacheConfig) -> int:
    """Under a resident budget a page also has bounds on its keys, to score it by."""
    bounds = sum(_token_elements(m, shard) * (2 if isinstance(m, MlaSpec) else 1) for m in _paged(spec, shard))
    bounds *= max(cache_config.element_bytes, 2)
    return PAGE_SIZE * kv_bytes_per_token(spec, shard, cache_config.element_bytes) + (
        bounds if cache_config.residency else 0
    )


def state_bytes(spec: ModelSpec, shard: Shard, cache_config: CacheConfig) -> int:
    """What all of the slots take, however long the context: rings, recurrent state and resident pages."""
    slot = 0
    for attention in _mixers(spec, shard):
        if isinstance(attention, DeltaNetSpec):
            row = 2 * attention.key_heads * attention.key_dim + attention.heads * (attention.value_dim + 2)
            slot += (
                4
                * (
                    attention.heads * attention.key_dim * attention.value_dim
                    + cache_config.log_rows(attention.conv_kernel_size) * row
                )
                // shard.tp_size
            )
        elif attention.window:
            slot += (
                cache_config.ring_pages(spec.window)
                * PAGE_SIZE
                * _token_elements(attention, shard)
                * cache_config.element_bytes
            )
    resident = cache_config.resident_pages * PAGE_SIZE * kv_bytes_per_token(spec, shard, cache_config.element_bytes)
    return cache_config.slots * slot + cache_config.streams * resident


@dataclass(frozen=True)
class CacheWork:
    """Of the layers that share a window; 0 is the whole context."""

    window: int
    bytes: float  # a token of context
    flops: float  # a (token, token of context) pair


@dataclass(frozen=True, kw_only=True)
class RankWork:
    """What one rank reads and computes in a pass, or one rank of each of several stages."""

    dense_bytes: float
    dense_flops: float  # a token
    head_bytes: float
    head_flops: float  # a sampled row
    experts: int
    top_k: int
    expert_bytes: float  # one expert in every layer
    expert_flops: float  # a token
    caches: tuple[CacheWork, ...]
    recurrent_bytes: float  # a stream's state, read and written
    recurrent_flops: float  # a token


@_remembered
def rank_work(spec: ModelSpec, shards: tuple[Shard, ...], element_bytes: int) -> RankWork:
    routed = [layer.mlp for layer in spec.layers if isinstance(layer.mlp, MoeSpec)]
    count, top_k = (routed[0].count, routed[0].top_k) if routed else (0, 0)
    sizes, elements, kv, pairs, recurrent = Counter[str](), Counter[str](), Counter[int](), Counter[int](), 0
    for shard in shards:
        for key, part in _parameters(spec, shard):
            is_head = key == "head" or (key == "embedding" and spec.tied_head and shard.is_last_stage)
            kind = "experts" if part.experts else "head" if is_head else key if key == "embedding" else "dense"
            sizes[kind] += _bytes(spec, key, part)
            elements[kind] += part.elements
        for attention in _mixers(spec, shard):
            heads = len(shard.part(attention.heads))
            if isinstance(attention, DeltaNetSpec):
                recurrent += heads * attention.key_dim * attention.value_dim
            else:
                kv[attention.window] += _token_elements(attention, shard) * element_bytes
                pairs[attention.window] += 4 * heads * attention.head_dim
    return RankWork(
        dense_bytes=sizes["dense"],
        dense_flops=2 * elements["dense"],
        head_bytes=sizes["head"],
        head_flops=2 * elements["head"],
        experts=count,
        top_k=top_k,
        expert_bytes=sizes["experts"] / max(count, 1),
        expert_flops=2 * elements["experts"] * top_k / max(count, 1),
        caches=tuple(CacheWork(window, kv[window], pairs[window]) for window in sorted(kv)),
        recurrent_bytes=2 * 4 * recurrent,
        recurrent_flops=7 * recurrent,  # a decay, and three products with it
    )


def model_cost(spec: ModelSpec, cache_config: CacheConfig | None = None) -> ModelCost:
    work = rank_work(spec, (Shard(),), cache_config.element_bytes if cache_config else 4)
    paged = next((cache for cache in work.caches if not cache.window), CacheWork(0, 0, 0))
    return ModelCost(
        dense_bytes=float(work.dense_bytes + work.head_bytes),
        token_flops=work.dense_flops + work.expert_flops,
        head_flops=work.head_flops,
        kv_bytes=paged.bytes,
        attention_flops=paged.flops,
        expert_bytes=work.expert_bytes,
        experts=work.experts,
        top_k=work.top_k,
        on_gpu=bool(cache_config and cache_config.on_gpu),
    )
