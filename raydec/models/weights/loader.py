"""Streams a rank's slice of a checkpoint into a Decoder, a parameter at a time."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from raydec.models import spec
from raydec.models.decoder import Decoder, DecoderLayer, Mlp, Moe, ProcessGroup
from raydec.models.layers.attention import Attention, DeltaNet, MlaAttention
from raydec.models.sharding import Shard
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.parameters import Parameters
from raydec.models.weights.weight_map import layer_weight_map, outer_weight_map
from raydec_kernels import DeltaRule, ExpertRouter, Kernels, WeightMatrix

Progress = Callable[[float], None]  # takes the share that is done


def _attention(sizes: spec.AttentionSpec, found: Parameters, shard: Shard, rotations: Tensor, eps: float) -> Attention:
    return Attention(
        spec=sizes,
        eps=eps,
        kv_heads=len(shard.kv_heads(sizes)),
        rotations=rotations,
        qkv=found.linear("qkv"),
        output=found.linear("output"),
        output_gate=found.linear("output_gate"),
        qk_norm_weights=found.norm_weight("head_gains").view(2, -1) if sizes.qk_norm else None,
        sinks=found.optional("sinks"),
    )


def _latent(sizes: spec.MlaSpec, found: Parameters, kernels: Kernels, rotations: Tensor) -> MlaAttention:
    heads = found.floats("expand").split(sizes.qk_nope_head_dim + sizes.v_head_dim)
    return MlaAttention(
        spec=sizes,
        rotations=rotations,
        compress=found.linear("compress"),
        latent_gain=found.norm_weight("latent_gain"),
        query_gain=found.norm_weight("query_gain") if sizes.q_lora_rank else None,
        queries=found.linear("queries"),
        into_latent=kernels.pack((WeightMatrix(head[: sizes.qk_nope_head_dim].T) for head in heads), len(heads)),
        out_of_latent=kernels.pack((WeightMatrix(head[sizes.qk_nope_head_dim :]) for head in heads), len(heads)),
        output=found.linear("output"),
    )


def _delta_net(sizes: spec.DeltaNetSpec, found: Parameters, shard: Shard, eps: float) -> DeltaNet:
    filters = found.vector("convolution").view(-1, sizes.conv_kernel_size).T.contiguous()
    return DeltaNet(
        spec=sizes,
        eps=eps,
        inputs=found.linear("inputs"),
        rule=DeltaRule(
            sizes.key_heads // shard.tp_size, filters, found.vector("log_rates").exp(), found.vector("step_biases")
        ),
        output_gate=found.linear("output_gate"),
        output_gain=found.vector("output_gain"),  # the one norm that takes no offset
        output=found.linear("output"),
    )


def _mlp(found: Parameters) -> Mlp:
    return Mlp(found.weight("gate", "up"), found.weight("down"))


def _experts(sizes: spec.MoeSpec, found: Parameters, shard: Shard) -> Moe:
    router = ExpertRouter(
        found.weight("router"), sizes.top_k, sizes.normalize, found.optional("corrections"),
        sizes.groups, sizes.top_groups, sizes.scale, sizes.softcap,
    )  # fmt: skip
    return Moe(
        router,
        found.weight("expert_gate", "expert_up", sizes.clamp),
        found.weight("expert_down"),
        shard.experts(sizes),
        _mlp(found) if sizes.shared_width else None,
        found.weight("shared_gate") if sizes.shared_gate else None,
    )


def rotation_tables(positions: int, kernels: Kernels) -> Callable[[spec.RopeSpec], Tensor]:
    @cache
    def rotations(rope: spec.RopeSpec) -> Tensor:
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * torch.tensor(rope.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.amplitude).to(kernels.device)

    return rotations


def load_layer(
    model: spec.ModelSpec,
    sizes: spec.LayerSpec,
    found: Parameters,
    kernels: Kernels,
    shard: Shard,
    rotations: Callable[[spec.RopeSpec], Tensor],
) -> DecoderLayer:
    mixer: Attention | MlaAttention | DeltaNet
    if isinstance(sizes.attention, spec.AttentionSpec):
        mixer = _attention(sizes.attention, found, shard, rotations(sizes.attention.rope), model.norm_eps)
    elif isinstance(sizes.attention, spec.MlaSpec):
        mixer = _latent(sizes.attention, found, kernels, rotations(sizes.attention.rope))
    else:
        mixer = _delta_net(sizes.attention, found, shard, model.norm_eps)
    mlp = _experts(sizes.mlp, found, shard) if isinstance(sizes.mlp, spec.MoeSpec) else _mlp(found)
    return DecoderLayer(found.norm_weight("mixer_gain"), mixer, found.norm_weight("mlp_gain"), mlp)


def load_decoder(
    checkpoint: Checkpoint,
    kernels: Kernels,
    positions: int,
    shard: Shard,
    group: ProcessGroup | None = None,
    progress: Progress | None = None,
) -> Decoder:
    model, rotations = checkpoint.spec, rotation_tables(positions, kernels)
    checkpoint.check()
    outer = Parameters(checkpoint, outer_weight_map(model, shard, checkpoint.entries), kernels)
    embedding = outer.table("embedding") if shard.is_first_stage else None
    head = outer.weight("head") if "head" in outer else embedding if shard.is_last_stage else None
    layers = []
    for index in shard.layers(model):
        layout = layer_weight_map(model, shard, index, checkpoint.entries)
        found = Parameters(checkpoint, layout, kernels, model.quantization.on_load)
        layers.append(load_layer(model, model.layers[index], found, kernels, shard, rotations))
        if progress:
            progress(len(layers) / len(shard.layers(model)))
    final_norm = outer.norm_weight("final_gain") * model.logit_scale if shard.is_last_stage else None
    return Decoder(model, kernels, shard, group, embedding, layers, final_norm, head)
