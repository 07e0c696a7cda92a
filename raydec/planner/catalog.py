"""The published sizes of a few models, so that the roofline page can offer them with no config at hand.

Only what memory and speed depend on is stated: these specs can't be served.
"""

from typing import Any

from raydec.models.spec import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertNames,
    LayerSpec,
    MlaSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    RopeSpec,
)
from raydec.models.weights.quantization_config import read_quantization

_UNSTATED: dict[str, Any] = {"rope": RopeSpec((), 1.0), "scale": 1.0}
_NAMES = (ExpertNames(router="mlp.gate", gate_up="mlp.experts.gate_up_proj", down="mlp.experts.down_proj"),)
_INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"experts": {"targets": ["experts"], "weights": {"num_bits": 4, "group_size": 32}}},
}


def _model(vocabulary: int, hidden: int, context: int, layers: list[LayerSpec], scheme: Any = None) -> ModelSpec:
    return ModelSpec(
        family="catalog", vocab_size=vocabulary, hidden_size=hidden, layers=tuple(layers), max_positions=context,
        norm_eps=0.0, tied_head=False, float_bytes=2, quantization=read_quantization(scheme),
    )  # fmt: skip


def _kimi() -> ModelSpec:
    dims: dict[str, Any] = {"plain_dim": 128, "rope_dim": 64, "value_dim": 128}
    latent = MlaSpec(heads=64, q_lora_rank=1536, kv_lora_rank=512, interleaved=True, bias=False, **dims, **_UNSTATED)
    experts = MoeSpec(count=384, top_k=8, width=2048, names=_NAMES, corrections=("bias",), shared_width=2048)
    return _model(
        163840, 7168, 262144, [LayerSpec(latent, MlpSpec(18432))] + 60 * [LayerSpec(latent, experts)], _INT4_EXPERTS
    )


def _qwen3_5() -> ModelSpec:
    experts = MoeSpec(count=256, top_k=8, width=1024, names=_NAMES, shared_width=1024, shared_gate=True)
    recurrent = LayerSpec(DeltaNetSpec(key_heads=16, heads=64, key_dim=128, value_dim=128, conv_kernel_size=4), experts)
    full = AttentionSpec(heads=32, kv_heads=2, head_dim=256, qk_norm=True, gate="sigmoid", gate_width=256, **_UNSTATED)
    return _model(248320, 3072, 262144, 12 * [recurrent, recurrent, recurrent, LayerSpec(full, experts)])


def _qwen3() -> ModelSpec:
    attention = AttentionSpec(heads=64, kv_heads=4, head_dim=128, qk_norm=True, **_UNSTATED)
    return _model(
        151936, 4096, 40960, 94 * [LayerSpec(attention, MoeSpec(count=128, top_k=8, width=1536, names=_NAMES))]
    )


def _gpt_oss() -> ModelSpec:
    experts = MoeSpec(count=128, top_k=4, width=2880, names=_NAMES, bias=True)
    extras: dict[str, Any] = {"sinks": True, "qkv_bias": True, "output_bias": True} | _UNSTATED
    pair = [LayerSpec(AttentionSpec(heads=64, kv_heads=8, head_dim=64, window=n, **extras), experts) for n in (128, 0)]
    return _model(201088, 2880, 131072, 18 * pair, {"quant_method": "mxfp4"})


CATALOG = {
    "Kimi-K2.5 and K2.6, INT4": _kimi(),
    "Qwen3.5-122B-A10B": _qwen3_5(),
    "Qwen3-235B-A22B": _qwen3(),
    "gpt-oss-120b, MXFP4": _gpt_oss(),
}
