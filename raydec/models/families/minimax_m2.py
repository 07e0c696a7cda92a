"""MiniMax-M2: Mixtral's experts with sigmoid routing, partial RoPE, and a QK norm over all heads together."""

from typing import Any

from raydec.models.families.common import (
    EXPERT_NAMES,
    FULL_ATTENTION,
    attention_spec,
    decoder_spec,
    layer_types,
    read_head_dim,
    read_rope,
    require_values,
)
from raydec.models.families.mistral import MIXTRAL_EXPERT_NAMES
from raydec.models.layers.moe import MoeSpec
from raydec.models.spec import LayerSpec, ModelSpec, TensorNames


def build_spec(config: Any) -> ModelSpec:
    num_layers = len(layer_types(config, FULL_ATTENTION))
    require_values(
        config,
        use_qk_norm=(True,),
        qk_norm_type=("per_layer",),
        use_routing_bias=(True,),
        scoring_func=("sigmoid",),
        shared_intermediate_size=(0,),
        attention_bias=(False,),
        attn_type_list=([1] * num_layers,),  # 0 is MiniMax-M1's linear attention
    )
    rope = read_rope(config, read_head_dim(config), partial=True)
    attention = attention_spec(config, rope=rope, qk_norm=True, norms_all_heads_together=True)
    moe = MoeSpec(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        names=(MIXTRAL_EXPERT_NAMES, *EXPERT_NAMES),
        correction_bias_names=("block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias"),
    )
    # The config counts MTP modules, for which transformers has no code. A checkpoint that has them loads without.
    num_mtp_modules = getattr(config, "num_mtp_modules", None) or 0
    ignored = tuple(f"model.layers.{num_layers + index}." for index in range(num_mtp_modules))
    return decoder_spec(config, [LayerSpec(attention, moe)] * num_layers, names=TensorNames(ignored_prefixes=ignored))
