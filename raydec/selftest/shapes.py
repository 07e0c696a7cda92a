"""The models that `--shape` names: a few layers of each frontier model, at its published sizes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, NamedTuple, TypeVar

from raydec.models.decoder import Decoder
from raydec.models.families.common import EXPERT_NAMES
from raydec.models.families.gpt_oss import EXPERT_NAMES as GPT_OSS_EXPERT_NAMES
from raydec.models.layers.attention import AttentionSpec
from raydec.models.layers.base import AnyMlpSpec
from raydec.models.layers.gated_delta_net import DeltaNetSpec
from raydec.models.layers.mla import MlaSpec
from raydec.models.layers.mlp import MlpSpec
from raydec.models.layers.moe import Moe, MoeSpec
from raydec.models.learned.dflash import DFlashSpec
from raydec.models.spec import LayerSpec, ModelSpec, RopeSpec
from raydec.models.weights.quantization_config import read_quantization

Layer = TypeVar("Layer")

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


class _DrafterSizes(NamedTuple):
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    block_size: int
    num_taps: int


# Kimi's is z-lab/Kimi-K2.6-DFlash, whose MLP's width follows from the size of its file. Qwen3.5's is SpecForge's config
# for the 35B model, with the MLP in the same proportion to the hidden size. The others borrow that one.
_KIMI_DRAFTER = _DrafterSizes(6, 64, 8, 128, intermediate_size=18432, block_size=8, num_taps=6)


def published_drafter(target: ModelSpec) -> tuple[ModelSpec, DFlashSpec]:
    """Returns a DFlash drafter for a target, of a published shape."""
    sizes = _DrafterSizes(8, 32, 4, 128, intermediate_size=3 * target.hidden_size, block_size=16, num_taps=5)
    if target.family.startswith("kimi"):
        sizes = _KIMI_DRAFTER
    attention = replace(_attention(sizes.num_heads, sizes.num_kv_heads, sizes.head_dim, sizes.head_dim), qk_norm=True)
    layers = [LayerSpec(attention, MlpSpec(sizes.intermediate_size))] * sizes.num_layers
    taps = {1 + index * (len(target.layers) - 2) // sizes.num_taps for index in range(sizes.num_taps)}
    learned = DFlashSpec(
        taps=tuple(sorted(taps)),
        draft_vocab_size=target.vocab_size,
        block_size=sizes.block_size,
        mask_token=0,
        sample_from_anchor=False,
        bidirectional=(True,) * sizes.num_layers,
        embedding_scale=1.0,
        is_laguna=False,
    )
    return _model("drafter", layers, target.vocab_size, target.hidden_size), learned


def _repeat_moe_layers(family: str, layers: Sequence[Layer], num_dense: int) -> list[Layer]:
    num_moe = _NUM_LAYERS[family.split()[0]] - num_dense
    return [*layers[:num_dense], *islice(cycle(layers[num_dense:]), num_moe)]


def whole_model(spec: ModelSpec) -> ModelSpec:
    """Repeats the MoE layers until there are as many layers as in the real model."""
    num_dense = sum(not isinstance(layer.mlp, MoeSpec) for layer in spec.layers)
    return replace(spec, layers=tuple(_repeat_moe_layers(spec.family, spec.layers, num_dense)))


def at_full_depth(decoder: Decoder) -> Decoder:
    """Does the same to a loaded decoder.

    The repeats share their weights. Those are far larger than any hardware cache, so the timing is still realistic.
    """
    num_dense = sum(not isinstance(layer.mlp, Moe) for layer in decoder.layers)
    return replace(decoder, layers=_repeat_moe_layers(decoder.spec.family, decoder.layers, num_dense))


def at_toy_size(spec: ModelSpec) -> ModelSpec:
    """Shrinks a model to run on a CPU. It keeps the first and last layers, and their attention heads' real sizes."""

    def shrink(mlp: AnyMlpSpec) -> AnyMlpSpec:
        if not isinstance(mlp, MoeSpec):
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
