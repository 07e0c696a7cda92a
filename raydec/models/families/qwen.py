"""Qwen2, which has biases on Q, K and V; and Qwen3, with its MoE and VL forms, which norms each head instead."""

from dataclasses import replace
from typing import Any

from raydec.models.families.common import (
    EXPERT_NAMES,
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    attention_spec,
    decoder_spec,
    layer_types,
    require_values,
)
from raydec.models.layers.mlp import MlpSpec
from raydec.models.layers.moe import ExpertNames, MoeSpec
from raydec.models.spec import LayerSpec, ModelSpec, TensorNames

# Its config asks for multimodal RoPE. A text token's three positions are equal, which makes that ordinary RoPE.
_VL_NAMES = TensorNames(prefixes=("model.language_model.",), ignored_prefixes=("model.visual.",))
_VL_EXPERT_NAMES = (replace(EXPERT_NAMES[1], transposed=True), *EXPERT_NAMES)


def _build_dense_spec(config: Any, **attention_overrides: Any) -> ModelSpec:
    mlp = MlpSpec(config.intermediate_size)
    types = layer_types(config, FULL_ATTENTION, SLIDING_ATTENTION)
    layers = (LayerSpec(attention_spec(config, layer_type, **attention_overrides), mlp) for layer_type in types)
    return decoder_spec(config, layers)


def build_qwen2_spec(config: Any) -> ModelSpec:
    return _build_dense_spec(config, qkv_bias=True, output_bias=False)


def build_qwen3_spec(config: Any) -> ModelSpec:
    return _build_dense_spec(config, qk_norm=True)


def build_qwen3_moe_spec(config: Any, expert_names: tuple[ExpertNames, ...] = EXPERT_NAMES) -> ModelSpec:
    moe = MoeSpec(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        norm_topk_prob=getattr(config, "norm_topk_prob", True),
        names=expert_names,
    )

    def layer(index: int, layer_type: str) -> LayerSpec:
        is_moe = (
            moe.num_experts and index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0
        )
        mlp = moe if is_moe else MlpSpec(config.intermediate_size)
        return LayerSpec(attention_spec(config, layer_type, qk_norm=True), mlp)

    types = layer_types(config, SLIDING_ATTENTION if getattr(config, "sliding_window", None) else FULL_ATTENTION)
    return decoder_spec(config, (layer(index, layer_type) for index, layer_type in enumerate(types)))


def build_qwen3_vl_spec(config: Any) -> ModelSpec:
    return replace(build_qwen3_spec(config), names=_VL_NAMES)


def build_qwen3_vl_moe_spec(config: Any) -> ModelSpec:
    require_values(config, norm_topk_prob=(True,))
    return replace(build_qwen3_moe_spec(config, _VL_EXPERT_NAMES), names=_VL_NAMES)
