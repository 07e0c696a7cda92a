"""A model's memory and work, counted from the layout that the loader follows."""

from raydec.core.cost import Footprint
from raydec.models.layout import all_parts
from raydec.models.sharding import Shard
from raydec.models.spec import ModelSpec

_KV_ELEMENT_BYTES = 4


def weight_bytes(spec: ModelSpec, shard: Shard) -> int:
    return sum(part.elements for part in all_parts(spec, shard)) * spec.weight_bytes


def kv_bytes_per_token(spec: ModelSpec, shard: Shard) -> int:
    return 2 * spec.layers * len(shard.kv_heads(spec)) * spec.head_dim * _KV_ELEMENT_BYTES


def footprint(spec: ModelSpec) -> Footprint:
    table, experts = spec.vocab_size * spec.hidden, spec.experts
    count, top_k = (experts.count, experts.top_k) if experts else (0, 0)
    expert = 3 * spec.hidden * experts.width * len(experts.layers) if experts else 0
    layers = weight_bytes(spec, Shard()) // spec.weight_bytes - table * (1 if spec.tied_head else 2) - count * expert
    return Footprint(
        dense_bytes=(layers + table) * spec.weight_bytes,
        token_flops=2 * (layers + top_k * expert),
        head_flops=2 * table,
        kv_bytes=kv_bytes_per_token(spec, Shard()),
        attention_flops=4 * spec.layers * spec.heads * spec.head_dim,
        expert_bytes=expert * spec.weight_bytes,
        experts=count,
        top_k=top_k,
    )
