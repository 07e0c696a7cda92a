"""A model's memory and work, counted from the layout that the loader follows."""

import math
from collections.abc import Iterator

from raydec.core.cost import Footprint
from raydec.models.capacity import PAGE_SIZE, Capacity
from raydec.models.layout import layer_layout, outer_layout
from raydec.models.parts import ON_LOAD_GROUP, Part
from raydec.models.sharding import Shard
from raydec.models.spec import Attention, DeltaNet, Experts, Latent, Mixer, ModelSpec


def _bytes(spec: ModelSpec, key: str, part: Part) -> int:
    scheme = spec.quantization.scheme_of(part.name_of(0)) if part.linear else None
    if scheme and key == "expand":  # it is turned on its side, which its scales can't follow
        return part.elements * 4
    if scheme:
        return part.packed_bytes(scheme, spec.float_bytes)
    if spec.quantization.on_load and part.linear and key not in ("head", "expand") and len(part.columns) % 8 == 0:
        group = math.gcd(ON_LOAD_GROUP, len(part.columns))
        return part.elements // 2 + part.elements // group * 2 + part.copies * len(part.rows) * 4
    return part.elements * (spec.float_bytes if len(part.shape) == 2 else 4)


def _parameters(spec: ModelSpec, shard: Shard) -> Iterator[tuple[str, Part]]:
    for layout in (outer_layout(spec, shard), *(layer_layout(spec, shard, index) for index in shard.layers(spec))):
        yield from ((key, part) for key, parts in layout.items() for part in parts)


def parameter_count(spec: ModelSpec) -> int:
    return sum(part.elements for _, part in _parameters(spec, Shard()))


def weight_bytes(spec: ModelSpec, shard: Shard) -> int:
    return sum(_bytes(spec, *parameter) for parameter in _parameters(spec, shard))


def _mixers(spec: ModelSpec, shard: Shard) -> list[Mixer]:
    return [spec.layers[index].mixer for index in shard.layers(spec)]


def _token_elements(mixer: Attention | Latent, shard: Shard) -> int:
    return mixer.head_dim * (1 if isinstance(mixer, Latent) else 2 * len(shard.kv_heads(mixer)))


def _paged(spec: ModelSpec, shard: Shard) -> list[Attention | Latent]:
    attending = [mixer for mixer in _mixers(spec, shard) if not isinstance(mixer, DeltaNet)]
    return [mixer for mixer in attending if not mixer.window]


def kv_bytes_per_token(spec: ModelSpec, shard: Shard, element_bytes: int = 4) -> int:
    """Of the layers whose cache grows with the context."""
    return sum(_token_elements(mixer, shard) for mixer in _paged(spec, shard)) * element_bytes


def page_bytes(spec: ModelSpec, shard: Shard, capacity: Capacity) -> int:
    """Under a resident budget a page also has bounds on its keys, to score it by."""
    bounds = sum(_token_elements(m, shard) * (8 if isinstance(m, Latent) else 4) for m in _paged(spec, shard))
    return PAGE_SIZE * kv_bytes_per_token(spec, shard, capacity.element_bytes) + (bounds if capacity.residency else 0)


def state_bytes(spec: ModelSpec, shard: Shard, capacity: Capacity) -> int:
    """What all of the slots take, however long the context: rings, recurrent state and resident pages."""
    slot = 0
    for mixer in _mixers(spec, shard):
        if isinstance(mixer, DeltaNet):
            row = 2 * mixer.key_heads * mixer.key_dim + mixer.heads * (mixer.value_dim + 2)
            slot += (
                4 * (mixer.heads * mixer.key_dim * mixer.value_dim + capacity.log_rows(mixer.taps) * row) // shard.size
            )
        elif mixer.window:
            slot += (
                capacity.ring_pages(spec.window) * PAGE_SIZE * _token_elements(mixer, shard) * capacity.element_bytes
            )
    resident = capacity.resident_pages * PAGE_SIZE * kv_bytes_per_token(spec, shard, capacity.element_bytes)
    return capacity.slots * slot + capacity.streams * resident


def footprint(spec: ModelSpec, capacity: Capacity | None = None) -> Footprint:
    routed = [layer.mlp for layer in spec.layers if isinstance(layer.mlp, Experts)]
    count, top_k = (routed[0].count, routed[0].top_k) if routed else (0, 0)
    dense_bytes = expert_bytes = elements = 0.0
    for key, part in _parameters(spec, Shard()):
        if part.experts:
            expert_bytes += _bytes(spec, key, part) / count
            elements += part.elements * top_k / count
        elif key != "embedding" or spec.tied_head:
            dense_bytes += _bytes(spec, key, part)
            elements += part.elements * (key not in ("embedding", "head"))
    return Footprint(
        dense_bytes=dense_bytes,
        token_flops=2 * elements,
        head_flops=2 * spec.vocab_size * spec.hidden,
        kv_bytes=kv_bytes_per_token(spec, Shard(), capacity.element_bytes if capacity else 4),
        attention_flops=sum(4 * mixer.heads * mixer.head_dim for mixer in _paged(spec, Shard())),
        expert_bytes=expert_bytes,
        experts=count,
        top_k=top_k,
        on_gpu=bool(capacity and capacity.on_gpu),
    )
