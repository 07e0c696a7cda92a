"""DeepSeek-V3, and Kimi K2 with it: latent attention, and sigmoid routing within groups, beside a shared expert."""

import math
from dataclasses import replace
from typing import Any

from raydec.models.families.common import EXPERT_NAMES, FULL, decoder_spec, layer_types, read_rope, require
from raydec.models.spec import LayerSpec, MlaSpec, MlpSpec, ModelSpec, MoeSpec, TensorNames

_WRAPPED = TensorNames(
    prefixes=("language_model.model.", "model.language_model."),
    layers=("layers", "blocks"),  # transformers saves the second
    heads=("language_model.lm_head.weight", "lm_head.weight"),
    skipped=("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector."),
)


def _softmax_scale(config: Any) -> float:
    """YaRN's correction goes on the whole head here, not only on its rotated part."""
    rope, scale = config.rope_parameters, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim") or rope["factor"] <= 1:
        return float(scale)
    return float(scale * (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2)


def describe(config: Any) -> ModelSpec:
    heads = config.num_attention_heads
    require(config, scoring_func=("sigmoid",), topk_method=("noaux_tc",), moe_layer_freq=(1,), index_topk=())
    require(config, num_key_value_heads=(heads,))
    latent = MlaSpec(
        heads=heads,
        q_lora_rank=config.q_lora_rank,
        kv_lora_rank=config.kv_lora_rank,
        qk_nope_head_dim=config.qk_nope_head_dim,
        qk_rope_head_dim=config.qk_rope_head_dim,
        v_head_dim=config.v_head_dim,
        rope=read_rope(config, config.qk_rope_head_dim),
        scale=_softmax_scale(config),
        interleaved=bool(config.rope_interleave),
        bias=config.attention_bias,
    )
    experts = MoeSpec(
        count=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        names=EXPERT_NAMES,
        normalize=bool(config.norm_topk_prob),
        corrections=("mlp.gate.e_score_correction_bias",),
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
        scale=float(config.routed_scaling_factor),
        shared_width=config.moe_intermediate_size * config.n_shared_experts,
        shared_names=("shared_experts",),
    )
    count, dense = len(layer_types(config, FULL)), config.first_k_dense_replace or 0
    layers = (
        LayerSpec(latent, MlpSpec(config.intermediate_size) if index < dense else experts) for index in range(count)
    )
    predictors = tuple(f"model.layers.{count + index}." for index in range(config.num_mtp_layers))
    return decoder_spec(config, layers, names=TensorNames(skipped=predictors))


def describe_wrapped(config: Any) -> ModelSpec:
    return replace(describe(config), names=_WRAPPED)
