"""The published sizes of a few large models, which the roofline page offers without needing their configs.

The specs hold only what memory and speed depend on, so they can't be served.
"""

from dataclasses import replace
from typing import Any

from raydec.models.layers.attention import AttentionSpec
from raydec.models.layers.gated_delta_net import DeltaNetSpec
from raydec.models.layers.mla import MlaSpec
from raydec.models.layers.mlp import MlpSpec
from raydec.models.layers.moe import ExpertNames, MoeSpec
from raydec.models.spec import LayerSpec, ModelSpec, RopeSpec
from raydec.models.weights.quantization_config import read_quantization

_NO_ROPE = RopeSpec((), 1.0)  # a placeholder, as are the attention scales: neither affects a prediction
_EXPERT_NAMES = (ExpertNames(router="mlp.gate", gate_up="mlp.experts.gate_up_proj", down="mlp.experts.down_proj"),)
_INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"experts": {"targets": ["experts"], "weights": {"num_bits": 4, "group_size": 32}}},
}


def _model(
    layers: list[LayerSpec], *, vocab_size: int, hidden_size: int, max_positions: int, quantization: Any = None
) -> ModelSpec:
    return ModelSpec(
        family="catalog",
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        layers=tuple(layers),
        max_position_embeddings=max_positions,
        rms_norm_eps=0.0,
        tie_word_embeddings=False,
        float_bytes=2,
        quantization=read_quantization(quantization),
    )


def _kimi() -> ModelSpec:
    mla = MlaSpec(
        num_heads=64,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        rope_interleave=True,
        bias=False,
        rope=_NO_ROPE,
        scale=1.0,
    )
    moe = MoeSpec(
        num_experts=384,
        top_k=8,
        intermediate_size=2048,
        names=_EXPERT_NAMES,
        correction_bias_names=("bias",),
        shared_intermediate_size=2048,
    )
    layers = [LayerSpec(mla, MlpSpec(18432))] + 60 * [LayerSpec(mla, moe)]
    return _model(layers, vocab_size=163840, hidden_size=7168, max_positions=262144, quantization=_INT4_EXPERTS)


def _qwen3_5() -> ModelSpec:
    moe = MoeSpec(
        num_experts=256,
        top_k=8,
        intermediate_size=1024,
        names=_EXPERT_NAMES,
        shared_intermediate_size=1024,
        shared_gate=True,
    )
    delta_net = DeltaNetSpec(num_key_heads=16, num_heads=64, key_head_dim=128, value_head_dim=128, conv_kernel_size=4)
    attention = AttentionSpec(
        num_heads=32,
        num_kv_heads=2,
        head_dim=256,
        qk_norm=True,
        gate="sigmoid",
        gate_width=256,
        rope=_NO_ROPE,
        scale=1.0,
    )
    layers = 12 * (3 * [LayerSpec(delta_net, moe)] + [LayerSpec(attention, moe)])
    return _model(layers, vocab_size=248320, hidden_size=3072, max_positions=262144)


def _qwen3() -> ModelSpec:
    attention = AttentionSpec(num_heads=64, num_kv_heads=4, head_dim=128, qk_norm=True, rope=_NO_ROPE, scale=1.0)
    moe = MoeSpec(num_experts=128, top_k=8, intermediate_size=1536, names=_EXPERT_NAMES)
    return _model(94 * [LayerSpec(attention, moe)], vocab_size=151936, hidden_size=4096, max_positions=40960)


def _gpt_oss() -> ModelSpec:
    moe = MoeSpec(num_experts=128, top_k=4, intermediate_size=2880, names=_EXPERT_NAMES, bias=True)
    full = AttentionSpec(
        num_heads=64, num_kv_heads=8, head_dim=64, sinks=True, qkv_bias=True, output_bias=True, rope=_NO_ROPE, scale=1.0
    )
    sliding = replace(full, sliding_window=128)
    layers = 18 * [LayerSpec(sliding, moe), LayerSpec(full, moe)]
    mxfp4 = {"quant_method": "mxfp4"}
    return _model(layers, vocab_size=201088, hidden_size=2880, max_positions=131072, quantization=mxfp4)


CATALOG = {
    "Kimi-K2.5 and K2.6, INT4": _kimi(),
    "Qwen3.5-122B-A10B": _qwen3_5(),
    "Qwen3-235B-A22B": _qwen3(),
    "gpt-oss-120b, MXFP4": _gpt_oss(),
}
