"""Where each of a rank's parameters lies in a checkpoint. Checking, counting and loading all follow this."""

import math
from collections.abc import Container
from dataclasses import dataclass

from raydec.models.sharding import Shard
from raydec.models.spec import Experts, ModelSpec


@dataclass(frozen=True)
class Part:
    """A checkpoint's tensor, or the `span` of its `axis` that this rank reads."""

    name: str
    shape: tuple[int, ...]
    axis: int = 0
    span: range | None = None

    @property
    def elements(self) -> int:
        whole = math.prod(self.shape)
        return whole if self.span is None else whole // self.shape[self.axis] * len(self.span)


Layout = dict[str, list[Part]]  # a parameter is its parts, joined along their first axis


def _attention(spec: ModelSpec, shard: Shard, prefix: str) -> Layout:
    def columns(heads: range) -> range:
        return range(heads.start * spec.head_dim, heads.stop * spec.head_dim)

    queries, keys = columns(shard.part(spec.heads)), columns(shard.kv_heads(spec))
    wide, narrow = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    projections = [("q", wide, queries), ("k", narrow, keys), ("v", narrow, keys)]
    layout = {
        "qkv": [Part(f"{prefix}{x}_proj.weight", (rows, spec.hidden), 0, span) for x, rows, span in projections],
        "output": [Part(f"{prefix}o_proj.weight", (spec.hidden, wide), 1, queries)],
    }
    if spec.qkv_bias:
        layout["qkv_bias"] = [Part(f"{prefix}{x}_proj.bias", (rows,), 0, span) for x, rows, span in projections]
    if spec.output_bias and shard.rank == 0:  # the ranks' outputs are summed, so only one adds it
        layout["output_bias"] = [Part(f"{prefix}o_proj.bias", (spec.hidden,))]
    if spec.qk_norm:
        layout["head_gains"] = [Part(f"{prefix}{x}_norm.weight", (spec.head_dim,)) for x in "qk"]
    return layout


def _mlp(spec: ModelSpec, shard: Shard, prefix: str) -> Layout:
    width, span = spec.mlp_width, shard.part(spec.mlp_width)
    layout = {x: [Part(f"{prefix}{x}_proj.weight", (width, spec.hidden), 0, span)] for x in ("gate", "up")}
    layout["down"] = [Part(f"{prefix}down_proj.weight", (spec.hidden, width), 1, span)]
    if spec.mlp_bias:
        layout["gate_up_bias"] = [Part(f"{prefix}{x}_proj.bias", (width,), 0, span) for x in ("gate", "up")]
        if shard.rank == 0:
            layout["down_bias"] = [Part(f"{prefix}down_proj.bias", (spec.hidden,))]
    return layout


def _experts(hidden: int, experts: Experts, shard: Shard, prefix: str, present: Container[str]) -> Layout:
    names = next((n for n in experts.names if prefix + n.down.format(0) in present), experts.names[0])
    count, width, span = experts.count, experts.width, shard.part(experts.width)
    layout = {"router": [Part(prefix + names.router, (count, hidden))]}
    if names.gate_up:
        fused = (prefix + names.gate_up, (count, 2 * width, hidden), 1)
        layout["gate"] = [Part(*fused, span)]
        layout["up"] = [Part(*fused, range(width + span.start, width + span.stop))]
        layout["down"] = [Part(prefix + names.down, (count, hidden, width), 2, span)]
    else:
        assert names.gate and names.up
        layout["gate"] = [Part(prefix + names.gate.format(e), (width, hidden), 0, span) for e in range(count)]
        layout["up"] = [Part(prefix + names.up.format(e), (width, hidden), 0, span) for e in range(count)]
        layout["down"] = [Part(prefix + names.down.format(e), (hidden, width), 1, span) for e in range(count)]
    return layout


def layer_layout(spec: ModelSpec, shard: Shard, layer: int, present: Container[str] = ()) -> Layout:
    """`present` is the checkpoint's tensor names, which settle how it spells its experts."""
    prefix, experts = f"model.layers.{layer}.", spec.experts_in(layer)
    return {
        "attention_gain": [Part(f"{prefix}input_layernorm.weight", (spec.hidden,))],
        "mlp_gain": [Part(f"{prefix}post_attention_layernorm.weight", (spec.hidden,))],
        **_attention(spec, shard, f"{prefix}self_attn."),
        **(_experts(spec.hidden, experts, shard, prefix, present) if experts else _mlp(spec, shard, f"{prefix}mlp.")),
    }


def outer_layout(spec: ModelSpec, shard: Shard, present: Container[str] = ()) -> Layout:
    table = (spec.vocab_size, spec.hidden)
    layout = {
        "embedding": [Part("model.embed_tokens.weight", table)],
        "final_gain": [Part("model.norm.weight", (spec.hidden,))],
    }
    if shard.rank == 0 and (not spec.tied_head or "lm_head.weight" in present):  # only rank 0 samples
        layout["head"] = [Part("lm_head.weight", table)]
    return layout


def all_parts(spec: ModelSpec, shard: Shard, present: Container[str] = ()) -> list[Part]:
    layouts = [outer_layout(spec, shard, present)]
    layouts += [layer_layout(spec, shard, layer, present) for layer in range(spec.layers)]
    return [part for layout in layouts for parts in layout.values() for part in parts]
