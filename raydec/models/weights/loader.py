"""Builds one rank's `Decoder` from a checkpoint, reading and packing one parameter at a time.

The string keys in this file are those of the weight maps in `weight_map.py`.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from raydec.models.decoder import Decoder, DecoderLayer
from raydec.models.layers.base import LoadContext
from raydec.models.process_group import ProcessGroup
from raydec.models.sharding import Shard
from raydec.models.spec import LayerSpec, RopeSpec
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.parameters import ParameterLoader
from raydec.models.weights.weight_map import layer_weight_map, outer_weight_map
from raydec_kernels import Kernels

Progress = Callable[[float], None]  # is called with the fraction that is done, from 0 to 1
RopeTables = Callable[[RopeSpec], Tensor]


def rope_tables(positions: int, kernels: Kernels) -> RopeTables:
    """Returns a function that gives a RoPE's cosines and then sines [positions, rotary size], on the kernels' device.

    It caches its results, so layers with the same RoPE share one table.
    """

    @cache
    def cos_sin_table(rope: RopeSpec) -> Tensor:
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * torch.tensor(rope.inv_freq)
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.attention_factor).to(kernels.device)

    return cos_sin_table


def load_layer(layer: LayerSpec, context: LoadContext) -> DecoderLayer:
    return DecoderLayer(
        input_norm=context.parameters.read_norm_weight("input_norm"),
        post_attention_norm=context.parameters.read_norm_weight("post_attention_norm"),
        attention=layer.attention.load(context),
        mlp=layer.mlp.load(context),
    )


def load_decoder(
    checkpoint: Checkpoint,
    kernels: Kernels,
    positions: int,
    shard: Shard,
    group: ProcessGroup | None = None,
    progress: Progress | None = None,
) -> Decoder:
    """Checks the whole checkpoint, and loads one rank's shard of it. `positions` is the length of the RoPE tables."""
    model = checkpoint.spec
    checkpoint.check()
    quantize = model.quantization.on_load
    outer = ParameterLoader(checkpoint, outer_weight_map(model, shard, checkpoint.entries), kernels, quantize)
    embedding = outer.pack_embedding("embedding") if shard.is_first_stage else None
    lm_head = None
    if "head" in outer:
        lm_head = outer.pack_weight("head")
    elif shard.is_last_stage:  # the LM head is tied to the embedding, which this rank has loaded
        lm_head = embedding

    cos_sin_of = rope_tables(positions, kernels)
    layer_indices = shard.local_layers(model)
    layers = []
    for index in layer_indices:
        weight_map = layer_weight_map(model, shard, index, checkpoint.entries)
        parameters = ParameterLoader(checkpoint, weight_map, kernels, quantize)
        layers.append(
            load_layer(model.layers[index], LoadContext(parameters, shard, group, model.rms_norm_eps, cos_sin_of))
        )
        if progress:
            progress(len(layers) / len(layer_indices))

    final_norm = outer.read_norm_weight("final_norm") * model.logit_scale if shard.is_last_stage else None
    return Decoder(
        spec=model,
        kernels=kernels,
        shard=shard,
        group=group,
        embedding=embedding,
        layers=layers,
        final_norm=final_norm,
        lm_head=lm_head,
    )
