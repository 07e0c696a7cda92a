"""Streams a rank's slice of a checkpoint into a Decoder, a layer at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from raydec.models.checkpoint import Checkpoint
from raydec.models.decoder import Attention, Decoder, ExpertMlp, Group, Layer, Mlp
from raydec.models.layout import layer_layout, outer_layout
from raydec.models.sharding import Shard
from raydec.models.spec import ModelSpec, Rope
from raydec_kernels import Kernels

Progress = Callable[[float], None]  # takes the share that is done


def _gain(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, copy=True)  # a view would keep its file mapped


def _rotations(rope: Rope, positions: int) -> Tensor:
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * torch.tensor(rope.frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.amplitude)


def _load_layer(checkpoint: Checkpoint, spec: ModelSpec, shard: Shard, kernels: Kernels, index: int) -> Layer:
    layout = layer_layout(spec, shard, index, checkpoint.tensors)

    def read(name: str) -> Tensor:
        return checkpoint.read(layout[name])

    def optional(name: str) -> Tensor | None:
        return read(name) if name in layout else None

    attention = Attention(
        spec,
        kernels.pack(read("qkv"), bias=optional("qkv_bias")),
        kernels.pack(read("output"), bias=optional("output_bias")),
        _gain(read("head_gains")).view(2, -1) if spec.qk_norm else None,
        len(shard.kv_heads(spec)),
    )
    mlp: Mlp | ExpertMlp
    if experts := spec.experts_in(index):
        inward, outward = (experts.count, -1, spec.hidden), (experts.count, spec.hidden, -1)
        mlp = ExpertMlp(
            experts,
            kernels.pack(read("router")),
            kernels.pack(read("gate").reshape(inward), read("up").reshape(inward)),
            kernels.pack(read("down").reshape(outward)),
        )
    else:
        mlp = Mlp(
            kernels.pack(read("gate"), read("up"), optional("gate_up_bias")),
            kernels.pack(read("down"), bias=optional("down_bias")),
        )
    return Layer(_gain(read("attention_gain")), attention, _gain(read("mlp_gain")), mlp)


def load_decoder(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    kernels: Kernels,
    positions: int,
    shard: Shard,
    group: Group | None = None,
    progress: Progress | None = None,
) -> Decoder:
    checkpoint.check(spec)
    outer = outer_layout(spec, shard, checkpoint.tensors)
    embedding = kernels.pack(checkpoint.read(outer["embedding"]))
    head = kernels.pack(checkpoint.read(outer["head"])) if "head" in outer else embedding
    layers = []
    for index in range(spec.layers):
        layers.append(_load_layer(checkpoint, spec, shard, kernels, index))
        if progress:
            progress(len(layers) / spec.layers)
    final_gain = _gain(checkpoint.read(outer["final_gain"])) * spec.logit_scale
    return Decoder(spec, kernels, group, embedding, _rotations(spec.rope, positions), layers, final_gain, head)
