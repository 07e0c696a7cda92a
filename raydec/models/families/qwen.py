"""Qwen2 has biases on Q, K and V. Qwen3 norms each query and key head, and has a form with experts."""

from typing import Any

from raydec.models.families.common import EXPERT_NAMES, FULL, SLIDING, attention, decoder_spec, layer_types
from raydec.models.spec import LayerSpec, MlpSpec, ModelSpec, MoeSpec


def _describe_dense(config: Any, **differences: Any) -> ModelSpec:
    mlp, types = MlpSpec(config.intermediate_size), layer_types(config, FULL, SLIDING)
    return decoder_spec(config, (LayerSpec(attention(config, kind, **differences), mlp) for kind in types))


def describe_qwen2(config: Any) -> ModelSpec:
    return _describe_dense(config, qkv_bias=True, output_bias=False)


def describe_qwen3(config: Any) -> ModelSpec:
    return _describe_dense(config, qk_norm=True)


def describe_qwen3_moe(config: Any) -> ModelSpec:
    experts = MoeSpec(
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        normalize=config.norm_topk_prob,
        names=EXPERT_NAMES,
    )

    def layer(index: int, kind: str) -> LayerSpec:
        sparse = experts.count and index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0
        return LayerSpec(
            attention(config, kind, qk_norm=True), experts if sparse else MlpSpec(config.intermediate_size)
        )

    types = layer_types(config, SLIDING if config.sliding_window else FULL)
    return decoder_spec(config, (layer(*each) for each in enumerate(types)))
