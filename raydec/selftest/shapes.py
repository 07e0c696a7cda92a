"""The models that `--shape` names: a few layers of each frontier model, at its published sizes."""

from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from raydec.models.decoder import Decoder
from raydec.models.families.common import EXPERT_NAMES
from raydec.models.families.gpt_oss import EXPERT_NAMES as GPT_OSS_EXPERT_NAMES
from raydec.models.layers.moe import Moe
from raydec.models.spec import AttentionSpec, DeltaNetSpec, LayerSpec, MlaSpec, MlpSpec, ModelSpec, MoeSpec, RopeSpec
from raydec.models.weights.quantization_config import read_quantization

TP_SIZE = 4  # the checks run one rank's shard, of this many
_NUM_LAYERS = {"kimi": 61, "qwen3.5": 48, "gpt-oss": 36, "laguna": 40}  # of the real models
_ALL_BUT_ROUTED_EXPERTS = ["lm_head", "*.self_attn", "*.shared_experts", "*.layers.0"]
# As they appear under `quantization_config` in a checkpoint's config.json.
_QUANTIZATION_CONFIGS: dict[str, Any] = {
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}},
        "ignore": _ALL_BUT_ROUTED_EXPERTS,
    },
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": _ALL_BUT_ROUTED_EXPERTS},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "mxfp4": {"quant_method": "mxfp4"},
}


def _rope(rotary_dim: int) -> RopeSpec:
    inverse_frequencies = tuple(1e4 ** (-index / rotary_dim) for index in range(0, rotary_dim, 2))
    return RopeSpec(inverse_frequencies, 1.0)


def _attention(num_heads: int, num_kv_heads: int, head_dim: int, rotary_dim: int) -> AttentionSpec:
    return AttentionSpec(
        num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim, rope=_rope(rotary_dim), scale=head_dim**-0.5
    )


def _model(name: str, layers: list[LayerSpec], vocab_size: int, hidden_size: int, quantization: str = "") -> ModelSpec:
    return ModelSpec(
        family=name,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        layers=tuple(layers),
        max_position_embeddings=1 << 18,
        rms_norm_eps=1e-5,
        tie_word_embeddings=False,
        float_bytes=2,
        quantization=read_quantization(_QUANTIZATION_CONFIGS.get(quantization)),
    )


def _kimi(quantization: str) -> ModelSpec:
    mla = MlaSpec(
        num_heads=64,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        rope=_rope(64),
        scale=0.145,
        rope_interleave=True,
        bias=False,
    )
    moe = MoeSpec(
        num_experts=384,
        top_k=8,
        intermediate_size=2048,
        names=EXPERT_NAMES,
        correction_bias_names=("mlp.gate.e_score_correction_bias",),
        routed_scaling_factor=2.827,
        shared_intermediate_size=2048,
        shared_names=("shared_experts",),
    )
    layers = [LayerSpec(mla, MlpSpec(18432)), *[LayerSpec(mla, moe)] * 3]
    return _model(f"kimi {quantization}", layers, vocab_size=163840, hidden_size=7168, quantization=quantization)


def _qwen() -> ModelSpec:
    moe = MoeSpec(
        num_experts=256,
        top_k=8,
        intermediate_size=1024,
        names=EXPERT_NAMES,
        shared_intermediate_size=1024,
        shared_gate=True,
    )
    delta_net = DeltaNetSpec(num_key_heads=16, num_heads=64, key_head_dim=128, value_head_dim=128, conv_kernel_size=4)
    full = replace(_attention(32, 2, head_dim=256, rotary_dim=64), qk_norm=True, gate="sigmoid", gate_width=256)
    layers = [*[LayerSpec(delta_net, moe)] * 3, LayerSpec(full, moe)]
    return _model("qwen3.5", layers, vocab_size=248320, hidden_size=3072)


def _gpt_oss() -> ModelSpec:
    moe = MoeSpec(
        num_experts=128, top_k=4, intermediate_size=2880, names=(GPT_OSS_EXPERT_NAMES,), bias=True, clamp=(1.702, 7.0)
    )
    full = replace(_attention(64, 8, head_dim=64, rotary_dim=64), sinks=True, qkv_bias=True, output_bias=True)
    layers = [LayerSpec(replace(full, sliding_window=128), moe), LayerSpec(full, moe)]
    return _model("gpt-oss", layers, vocab_size=201088, hidden_size=2880, quantization="mxfp4")


def _laguna() -> ModelSpec:
    bias_names = ("mlp.experts.e_score_correction_bias",)
    moe = MoeSpec(
        num_experts=256,
        top_k=8,
        intermediate_size=512,
        names=EXPERT_NAMES,
        correction_bias_names=bias_names,
        shared_intermediate_size=512,
    )
    full = replace(_attention(48, 8, head_dim=128, rotary_dim=64), qk_norm=True, gate="softplus")
    sliding = replace(
        _attention(64, 8, head_dim=128, rotary_dim=128), qk_norm=True, gate="softplus", sliding_window=512
    )
    layers = [LayerSpec(full, MlpSpec(8192)), LayerSpec(sliding, moe)]
    return _model("laguna", layers, vocab_size=100352, hidden_size=2048)


SHAPES = {spec.family: spec for spec in (*map(_kimi, ("int4", "nvfp4", "fp8")), _qwen(), _gpt_oss(), _laguna())}


def at_full_depth(decoder: Decoder) -> Decoder:
    """Repeats the MoE layers until there are as many layers as in the real model.

    The repeats share their weights. Those are far larger than any hardware cache, so the timing is still realistic.
    """
    model_name = decoder.spec.family.split()[0]
    dense_layers = [layer for layer in decoder.layers if not isinstance(layer.mlp, Moe)]
    moe_layers = decoder.layers[len(dense_layers) :]
    repeated = islice(cycle(moe_layers), _NUM_LAYERS[model_name] - len(dense_layers))
    return replace(decoder, layers=[*dense_layers, *repeated])


def at_toy_size(spec: ModelSpec) -> ModelSpec:
    """Shrinks a model to run on a CPU. It keeps the first and last layers, and their attention heads' real sizes."""

    def shrink(mlp: MlpSpec | MoeSpec) -> MlpSpec | MoeSpec:
        if isinstance(mlp, MlpSpec):
            return MlpSpec(512)
        return replace(
            mlp,
            num_experts=16,
            top_k=4,
            intermediate_size=256,
            shared_intermediate_size=min(mlp.shared_intermediate_size, 256),
        )

    layers = tuple(LayerSpec(layer.attention, shrink(layer.mlp)) for layer in (spec.layers[0], spec.layers[-1]))
    return replace(spec, vocab_size=4096, hidden_size=256, layers=layers)
