"""DeepSeek-V3 and Kimi K2: MLA, and MoE layers with grouped sigmoid routing and a shared expert."""

import math
from dataclasses import replace
from typing import Any

from raydec.models.families.common import (
    EXPERT_NAMES,
    FULL_ATTENTION,
    decoder_spec,
    layer_types,
    read_rope,
    require_values,
)
from raydec.models.layers.base import AnyAttentionSpec
from raydec.models.layers.mla import MlaSpec
from raydec.models.layers.mlp import MlpSpec
from raydec.models.layers.moe import MoeSpec
from raydec.models.spec import LayerSpec, ModelSpec, TensorNames

_KIMI_K25_NAMES = TensorNames(
    prefixes=("language_model.model.", "model.language_model."),
    layer_lists=("layers", "blocks"),  # transformers saves the layers as "blocks"
    lm_heads=("language_model.lm_head.weight", "lm_head.weight"),
    ignored_prefixes=("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector."),
)


def _softmax_scale(config: Any) -> float:
    """With `mscale_all_dim`, YaRN's magnitude correction applies to the whole head, so it joins the softmax scale."""
    rope = config.rope_parameters
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim") or rope["factor"] <= 1:
        return float(scale)
    mscale = 1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])  # YaRN's formula
    return float(scale * mscale**2)


def mla_fields(config: Any) -> dict[str, Any]:
    require_values(config, num_key_value_heads=(config.num_attention_heads,))
    return {
        "num_heads": config.num_attention_heads,
        "q_lora_rank": config.q_lora_rank,
        "kv_lora_rank": config.kv_lora_rank,
        "qk_nope_head_dim": config.qk_nope_head_dim,
        "qk_rope_head_dim": config.qk_rope_head_dim,
        "v_head_dim": config.v_head_dim,
        "rope": read_rope(config, config.qk_rope_head_dim),
        "scale": _softmax_scale(config),
        "rope_interleave": bool(getattr(config, "rope_interleave", True)),
        "bias": config.attention_bias,
    }


def mla_spec(config: Any) -> MlaSpec:
    require_values(config, index_topk=())
    return MlaSpec(**mla_fields(config))


def count_mtp_layers(config: Any) -> int:
    """Only some of transformers' config classes know the published key, and have a default for it."""
    return int(getattr(config, "num_mtp_layers", None) or getattr(config, "num_nextn_predict_layers", None) or 0)


def build_spec(config: Any) -> ModelSpec:
    return build_spec_with(config, [mla_spec(config)] * len(layer_types(config, FULL_ATTENTION)))


def build_spec_with(config: Any, attentions: list[AnyAttentionSpec]) -> ModelSpec:
    """DeepSeek's dense layers, experts and MTP layers, around any attention for each layer."""
    require_values(config, scoring_func=("sigmoid",), topk_method=("noaux_tc",), moe_layer_freq=(1,))
    moe = MoeSpec(
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        names=EXPERT_NAMES,
        norm_topk_prob=bool(config.norm_topk_prob),
        correction_bias_names=("mlp.gate.e_score_correction_bias",),
        num_expert_groups=config.n_group or 1,
        topk_groups=config.topk_group or 1,
        routed_scaling_factor=float(config.routed_scaling_factor),
        shared_intermediate_size=config.moe_intermediate_size * config.n_shared_experts,
        shared_names=("shared_experts",),
    )
    dense = MlpSpec(config.intermediate_size)
    num_layers = len(attentions)
    num_dense_layers = config.first_k_dense_replace or 0
    mlp_types = getattr(config, "mlp_layer_types", None)
    is_dense = [mlp_types[index] == "dense" if mlp_types else index < num_dense_layers for index in range(num_layers)]
    layers = (LayerSpec(attention, dense if is_dense[index] else moe) for index, attention in enumerate(attentions))
    # The checkpoint numbers its multi-token prediction (MTP) layers after the model's own. Only a drafter loads them.
    mtp_prefixes = tuple(f"model.layers.{num_layers + index}." for index in range(count_mtp_layers(config)))
    return decoder_spec(config, layers, names=TensorNames(ignored_prefixes=mtp_prefixes))


def build_kimi_k25_spec(config: Any) -> ModelSpec:
    """Kimi K2.5 and K2.6 hold the same language model inside a multimodal one, so only the tensor names differ."""
    return replace(build_spec(config), names=_KIMI_K25_NAMES)
