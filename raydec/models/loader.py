"""Streams a rank's slice of a checkpoint into a Decoder, a parameter at a time."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from raydec.models import spec
from raydec.models.checkpoint import Checkpoint
from raydec.models.decoder import Decoder, ExpertMlp, Group, Layer, Mlp
from raydec.models.layout import layer_layout, outer_layout
from raydec.models.mixers import Attention, DeltaNet, LatentAttention
from raydec.models.parameters import Parameters
from raydec.models.sharding import Shard
from raydec_kernels import DeltaRule, Kernels, Piece, Router

Progress = Callable[[float], None]  # takes the share that is done


def _attention(sizes: spec.Attention, found: Parameters, shard: Shard, rotations: Tensor, eps: float) -> Attention:
    return Attention(
        spec=sizes,
        eps=eps,
        kv_heads=len(shard.kv_heads(sizes)),
        rotations=rotations,
        qkv=found.linear("qkv"),
        output=found.linear("output"),
        output_gate=found.linear("output_gate"),
        head_gains=found.gain("head_gains").view(2, -1) if sizes.qk_norm else None,
        sinks=found.optional("sinks"),
    )


def _latent(sizes: spec.Latent, found: Parameters, kernels: Kernels, rotations: Tensor) -> LatentAttention:
    heads = found.floats("expand").split(sizes.plain_dim + sizes.value_dim)
    return LatentAttention(
        spec=sizes,
        rotations=rotations,
        compress=found.linear("compress"),
        latent_gain=found.gain("latent_gain"),
        query_gain=found.gain("query_gain") if sizes.query_rank else None,
        queries=found.linear("queries"),
        into_latent=kernels.pack((Piece(head[: sizes.plain_dim].T) for head in heads), len(heads)),
        out_of_latent=kernels.pack((Piece(head[sizes.plain_dim :]) for head in heads), len(heads)),
        output=found.linear("output"),
    )


def _delta_net(sizes: spec.DeltaNet, found: Parameters, shard: Shard, eps: float) -> DeltaNet:
    filters = found.vector("convolution").view(-1, sizes.taps).T.contiguous()
    return DeltaNet(
        spec=sizes,
        eps=eps,
        inputs=found.linear("inputs"),
        rule=DeltaRule(
            sizes.key_heads // shard.size, filters, found.vector("log_rates").exp(), found.vector("step_biases")
        ),
        output_gate=found.linear("output_gate"),
        output_gain=found.vector("output_gain"),  # the one norm that takes no offset
        output=found.linear("output"),
    )


def _mlp(found: Parameters) -> Mlp:
    return Mlp(found.weight("gate", "up"), found.weight("down"))


def _experts(sizes: spec.Experts, found: Parameters, shard: Shard) -> ExpertMlp:
    router = Router(
        found.weight("router"), sizes.top_k, sizes.normalize, found.optional("corrections"),
        sizes.groups, sizes.top_groups, sizes.scale, sizes.softcap,
    )  # fmt: skip
    return ExpertMlp(
        router,
        found.weight("expert_gate", "expert_up", sizes.clamp),
        found.weight("expert_down"),
        shard.experts(sizes),
        _mlp(found) if sizes.shared_width else None,
        found.weight("shared_gate") if sizes.shared_gate else None,
    )


def rotation_tables(positions: int, kernels: Kernels) -> Callable[[spec.Rope], Tensor]:
    @cache
    def rotations(rope: spec.Rope) -> Tensor:
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * torch.tensor(rope.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.amplitude).to(kernels.device)

    return rotations


def load_layer(
    model: spec.ModelSpec,
    sizes: spec.Layer,
    found: Parameters,
    kernels: Kernels,
    shard: Shard,
    rotations: Callable[[spec.Rope], Tensor],
) -> Layer:
    mixer: Attention | LatentAttention | DeltaNet
    if isinstance(sizes.mixer, spec.Attention):
        mixer = _attention(sizes.mixer, found, shard, rotations(sizes.mixer.rope), model.norm_eps)
    elif isinstance(sizes.mixer, spec.Latent):
        mixer = _latent(sizes.mixer, found, kernels, rotations(sizes.mixer.rope))
    else:
        mixer = _delta_net(sizes.mixer, found, shard, model.norm_eps)
    mlp = _experts(sizes.mlp, found, shard) if isinstance(sizes.mlp, spec.Experts) else _mlp(found)
    return Layer(found.gain("mixer_gain"), mixer, found.gain("mlp_gain"), mlp)


def load_decoder(
    checkpoint: Checkpoint,
    kernels: Kernels,
    positions: int,
    shard: Shard,
    group: Group | None = None,
    progress: Progress | None = None,
) -> Decoder:
    model, rotations = checkpoint.spec, rotation_tables(positions, kernels)
    checkpoint.check()
    outer = Parameters(checkpoint, outer_layout(model, shard, checkpoint.entries), kernels)
    embedding = outer.table("embedding") if shard.first else None
    head = outer.weight("head") if "head" in outer else embedding if shard.last else None
    layers = []
    for index in shard.layers(model):
        layout = layer_layout(model, shard, index, checkpoint.entries)
        found = Parameters(checkpoint, layout, kernels, model.quantization.on_load)
        layers.append(load_layer(model, model.layers[index], found, kernels, shard, rotations))
        if progress:
            progress(len(layers) / len(shard.layers(model)))
    final_gain = outer.gain("final_gain") * model.logit_scale if shard.last else None
    return Decoder(model, kernels, shard, group, embedding, layers, final_gain, head)
