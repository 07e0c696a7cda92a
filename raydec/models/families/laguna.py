"""Laguna: full and sliding-window layers with their own head counts and RoPE, gated attention, and sigmoid routing."""

from typing import Any

from raydec.core.errors import SetupError
from raydec.models.families.common import (
    EXPERT_NAMES,
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    attention_spec,
    decoder_spec,
    layer_types,
    read_rope,
    require_values,
)
from raydec.models.layers.mlp import MlpSpec
from raydec.models.layers.moe import MoeSpec
from raydec.models.spec import LayerSpec, ModelSpec


def build_spec(config: Any) -> ModelSpec:
    require_values(
        config, gating=(True, "per-head", "per-element"), norm_topk_prob=(True,), swa_attention_sink_enabled=(False,)
    )
    moe = MoeSpec(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        names=EXPERT_NAMES,
        correction_bias_names=("mlp.experts.e_score_correction_bias", "mlp.gate.e_score_correction_bias"),
        routed_scaling_factor=float(config.moe_routed_scaling_factor),
        softcap=max(float(config.moe_router_logit_softcapping), 0.0),
        shared_intermediate_size=config.shared_expert_intermediate_size,
    )
    mlps: dict[str, MlpSpec | MoeSpec] = {"sparse": moe, "dense": MlpSpec(config.intermediate_size)}
    if unknown := set(config.mlp_layer_types) - set(mlps):
        raise SetupError(f"MLP type {min(unknown)!r} is not supported")
    gate_width = config.head_dim if config.gating == "per-element" else 1

    def layer(layer_type: str, num_heads: int, mlp_type: str) -> LayerSpec:
        rope = read_rope(config, config.head_dim, partial=True, layer_type=layer_type)
        gated_attention = attention_spec(
            config, layer_type, num_heads=num_heads, rope=rope, qk_norm=True, gate="softplus", gate_width=gate_width
        )
        return LayerSpec(gated_attention, mlps[mlp_type])

    types = layer_types(config, FULL_ATTENTION, SLIDING_ATTENTION)
    return decoder_spec(config, map(layer, types, config.num_attention_heads_per_layer, config.mlp_layer_types))
