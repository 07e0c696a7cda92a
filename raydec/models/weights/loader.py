"""Builds one rank's `Decoder` from a checkpoint, reading and packing one parameter at a time.

The string keys in this file are those of the weight maps in `weight_map.py`.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from raydec.models.decoder import Decoder, DecoderLayer, ProcessGroup
from raydec.models.layers.attention import Attention
from raydec.models.layers.gated_delta_net import GatedDeltaNet
from raydec.models.layers.mla import MlaAttention
from raydec.models.layers.mlp import Mlp
from raydec.models.layers.moe import Moe
from raydec.models.sharding import Shard
from raydec.models.spec import AttentionSpec, DeltaNetSpec, LayerSpec, MlaSpec, ModelSpec, MoeSpec, RopeSpec
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.parameters import Parameters
from raydec.models.weights.weight_map import layer_weight_map, outer_weight_map
from raydec_kernels import DeltaRule, ExpertRouter, Kernels, WeightMatrix

Progress = Callable[[float], None]  # is called with the fraction that is done, from 0 to 1
RopeTables = Callable[[RopeSpec], Tensor]


def _load_attention(
    spec: AttentionSpec, parameters: Parameters, shard: Shard, cos_sin: Tensor, eps: float
) -> Attention:
    return Attention(
        spec=spec,
        eps=eps,
        num_local_kv_heads=len(shard.kv_heads(spec)),
        rotations=cos_sin,
        qkv_proj=parameters.linear("qkv"),
        o_proj=parameters.linear("output"),
        output_gate=parameters.linear("output_gate"),
        qk_norm_weights=parameters.norm_weight("qk_norm").view(2, -1) if spec.qk_norm else None,
        sinks=parameters.optional("sinks"),
    )


def _load_mla(spec: MlaSpec, parameters: Parameters, kernels: Kernels, cos_sin: Tensor) -> MlaAttention:
    # For each head, kv_b_proj has the rows that make its key from the latent, and then those that make its value.
    num_key_rows = spec.qk_nope_head_dim
    heads = parameters.floats("kv_b_proj").split(num_key_rows + spec.v_head_dim)
    return MlaAttention(
        spec=spec,
        rotations=cos_sin,
        fused_qkv_a_proj=parameters.linear("qkv_a_proj"),
        kv_a_norm=parameters.norm_weight("kv_a_norm"),
        q_a_norm=parameters.norm_weight("q_a_norm") if spec.q_lora_rank else None,
        q_proj=parameters.linear("q_proj"),
        w_uk=kernels.pack((WeightMatrix(head[:num_key_rows].T) for head in heads), len(heads)),
        w_uv=kernels.pack((WeightMatrix(head[num_key_rows:]) for head in heads), len(heads)),
        o_proj=parameters.linear("output"),
    )


def _load_gated_delta_net(spec: DeltaNetSpec, parameters: Parameters, shard: Shard, eps: float) -> GatedDeltaNet:
    rule = DeltaRule(
        key_heads=spec.key_heads // shard.tp_size,
        convolution=parameters.vector("conv1d").view(-1, spec.conv_kernel_size).T.contiguous(),
        decay_rates=parameters.vector("A_log").exp(),
        step_biases=parameters.vector("dt_bias"),
    )
    return GatedDeltaNet(
        spec=spec,
        eps=eps,
        in_proj=parameters.linear("in_proj"),
        rule=rule,
        output_gate=parameters.linear("output_gate"),
        output_norm=parameters.vector("output_norm"),  # the only norm to which `norm_weight_offset` doesn't apply
        out_proj=parameters.linear("output"),
    )


def _load_mlp(parameters: Parameters) -> Mlp:
    return Mlp(gate_up=parameters.weight("gate", "up"), down=parameters.weight("down"))


def _load_moe(spec: MoeSpec, parameters: Parameters, shard: Shard) -> Moe:
    router = ExpertRouter(
        weight=parameters.weight("router"),
        top_k=spec.top_k,
        normalize=spec.normalize,
        corrections=parameters.optional("correction_bias"),
        groups=spec.groups,
        top_groups=spec.top_groups,
        scale=spec.scale,
        softcap=spec.softcap,
    )
    return Moe(
        router=router,
        gate_up=parameters.weight("expert_gate", "expert_up", spec.clamp),
        down=parameters.weight("expert_down"),
        local_experts=shard.experts(spec),
        shared_expert=_load_mlp(parameters) if spec.shared_width else None,
        shared_expert_gate=parameters.weight("shared_expert_gate") if spec.shared_gate else None,
    )


def rotation_tables(positions: int, kernels: Kernels) -> RopeTables:
    """Returns a function that gives a RoPE's cosines and then sines [positions, rotary size], on the kernels' device.

    It caches its results, so layers with the same RoPE share one table.
    """

    @cache
    def cos_sin_table(rope: RopeSpec) -> Tensor:
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * torch.tensor(rope.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.amplitude).to(kernels.device)

    return cos_sin_table


def load_layer(
    model: ModelSpec, layer: LayerSpec, parameters: Parameters, kernels: Kernels, shard: Shard, cos_sin_of: RopeTables
) -> DecoderLayer:
    """Loads one rank's shard of a layer. `parameters` must read from that layer's weight map for the same shard."""
    spec = layer.attention
    attention: Attention | MlaAttention | GatedDeltaNet
    if isinstance(spec, AttentionSpec):
        attention = _load_attention(spec, parameters, shard, cos_sin_of(spec.rope), model.norm_eps)
    elif isinstance(spec, MlaSpec):
        attention = _load_mla(spec, parameters, kernels, cos_sin_of(spec.rope))
    else:
        attention = _load_gated_delta_net(spec, parameters, shard, model.norm_eps)
    mlp = _load_moe(layer.mlp, parameters, shard) if isinstance(layer.mlp, MoeSpec) else _load_mlp(parameters)
    return DecoderLayer(
        input_norm=parameters.norm_weight("mixer_gain"),
        attention=attention,
        post_attention_norm=parameters.norm_weight("mlp_gain"),
        mlp=mlp,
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
    outer = Parameters(checkpoint, outer_weight_map(model, shard, checkpoint.entries), kernels)
    embedding = outer.table("embedding") if shard.is_first_stage else None
    lm_head = None
    if "head" in outer:
        lm_head = outer.weight("head")
    elif shard.is_last_stage:  # the LM head is tied to the embedding, which this rank has loaded
        lm_head = embedding

    cos_sin_of = rotation_tables(positions, kernels)
    layer_indices = shard.layers(model)
    layers = []
    for index in layer_indices:
        weight_map = layer_weight_map(model, shard, index, checkpoint.entries)
        parameters = Parameters(checkpoint, weight_map, kernels, to_int4=model.quantization.on_load)
        layers.append(load_layer(model, model.layers[index], parameters, kernels, shard, cos_sin_of))
        if progress:
            progress(len(layers) / len(layer_indices))

    final_norm = outer.norm_weight("final_gain") * model.logit_scale if shard.is_last_stage else None
    return Decoder(
        spec=model,
        kernels=kernels,
        shard=shard,
        group=group,
        embedding=embedding,
        layers=layers,
        final_norm=final_norm,
        head=lm_head,
    )
