"""A few layers of each frontier model, at its published sizes or at toy ones."""

from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from raydec.models.decoder import Decoder, Moe
from raydec.models.families.common import EXPERT_NAMES
from raydec.models.families.gpt_oss import EXPERT_NAMES as INTERLEAVED
from raydec.models.spec import AttentionSpec, DeltaNetSpec, LayerSpec, MlaSpec, MlpSpec, ModelSpec, MoeSpec, RopeSpec
from raydec.models.weights.quantization_config import read_quantization

TP = 4  # a slice is one rank's of this many
_DEPTHS = {"kimi": 61, "qwen3.5": 48, "gpt-oss": 36, "laguna": 40}
_ROUTED_ONLY = ["lm_head", "*.self_attn", "*.shared_experts", "*.layers.0"]
_INT4 = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
_SCHEMES: dict[str, Any] = {
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": _INT4},
        "ignore": _ROUTED_ONLY,
    },
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": _ROUTED_ONLY},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "mxfp4": {"quant_method": "mxfp4"},
}


def _rope(size: int) -> RopeSpec:
    return RopeSpec(tuple(1e4 ** (-pair / size) for pair in range(0, size, 2)), 1.0)


def _attention(heads: int, kv_heads: int, size: int, rotated: int, **more: Any) -> AttentionSpec:
    return AttentionSpec(heads=heads, kv_heads=kv_heads, head_dim=size, rope=_rope(rotated), scale=size**-0.5, **more)


def _model(name: str, vocab: int, hidden: int, layers: list[LayerSpec], scheme: str = "") -> ModelSpec:
    return ModelSpec(
        family=name, vocab_size=vocab, hidden_size=hidden, layers=tuple(layers), max_positions=1 << 18, norm_eps=1e-5,
        tied_head=False, float_bytes=2, quantization=read_quantization(_SCHEMES.get(scheme)),
    )  # fmt: skip


def _kimi(scheme: str) -> ModelSpec:
    latent = MlaSpec(
        heads=64,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        rope=_rope(64),
        scale=0.145,
        interleaved=True,
        bias=False,
    )
    experts = MoeSpec(
        count=384, top_k=8, width=2048, names=EXPERT_NAMES, corrections=("mlp.gate.e_score_correction_bias",),
        scale=2.827, shared_width=2048, shared_names=("shared_experts",),
    )  # fmt: skip
    return _model(
        f"kimi {scheme}", 163840, 7168, [LayerSpec(latent, MlpSpec(18432)), *[LayerSpec(latent, experts)] * 3], scheme
    )


def _qwen() -> ModelSpec:
    experts = MoeSpec(count=256, top_k=8, width=1024, names=EXPERT_NAMES, shared_width=1024, shared_gate=True)
    recurrent = DeltaNetSpec(key_heads=16, heads=64, key_dim=128, value_dim=128, conv_kernel_size=4)
    full = _attention(32, 2, 256, 64, qk_norm=True, gate="sigmoid", gate_width=256)
    return _model("qwen3.5", 248320, 3072, [*[LayerSpec(recurrent, experts)] * 3, LayerSpec(full, experts)])


def _gpt_oss() -> ModelSpec:
    experts = MoeSpec(count=128, top_k=4, width=2880, names=(INTERLEAVED,), bias=True, clamp=(1.702, 7.0))
    mixers = [_attention(64, 8, 64, 64, window=n, sinks=True, qkv_bias=True, output_bias=True) for n in (128, 0)]
    return _model("gpt-oss", 201088, 2880, [LayerSpec(attention, experts) for attention in mixers], "mxfp4")


def _laguna() -> ModelSpec:
    corrections = ("mlp.experts.e_score_correction_bias",)
    experts = MoeSpec(count=256, top_k=8, width=512, names=EXPERT_NAMES, corrections=corrections, shared_width=512)
    gated: dict[str, Any] = {"qk_norm": True, "gate": "softplus"}
    full, sliding = _attention(48, 8, 128, 64, **gated), _attention(64, 8, 128, 128, window=512, **gated)
    return _model("laguna", 100352, 2048, [LayerSpec(full, MlpSpec(8192)), LayerSpec(sliding, experts)])


SHAPES = {spec.family: spec for spec in (*map(_kimi, ("int4", "nvfp4", "fp8")), _qwen(), _gpt_oss(), _laguna())}


def at_full_depth(decoder: Decoder) -> Decoder:
    """Repeats the layers that have experts. They are far larger than any cache, so each repeat is read afresh."""
    dense = [layer for layer in decoder.layers if not isinstance(layer.mlp, Moe)]
    repeats = islice(cycle(decoder.layers[len(dense) :]), _DEPTHS[decoder.spec.family.split()[0]] - len(dense))
    return replace(decoder, layers=[*dense, *repeats])


def toy(spec: ModelSpec) -> ModelSpec:
    """Its heads as they are, and the rest small enough for a CPU."""

    def shrunk(mlp: MlpSpec | MoeSpec) -> MlpSpec | MoeSpec:
        if isinstance(mlp, MlpSpec):
            return MlpSpec(512)
        return replace(mlp, count=16, top_k=4, width=256, shared_width=min(mlp.shared_width, 256))

    layers = tuple(LayerSpec(layer.attention, shrunk(layer.mlp)) for layer in (spec.layers[0], spec.layers[-1]))
    return replace(spec, vocab_size=4096, hidden_size=256, layers=layers)
