"""Granite MoE: experts in every layer, and fixed multipliers on the embedding, residuals, scores and logits."""

from typing import Any

from raydec.models.families.common import decoder_spec
from raydec.models.spec import ExpertNames, Experts, ModelSpec

_EXPERT_NAMES = (
    ExpertNames(
        router="block_sparse_moe.router.layer.weight",
        gate_up="block_sparse_moe.input_linear.weight",
        down="block_sparse_moe.output_linear.weight",
    ),
    ExpertNames(
        router="block_sparse_moe.router.weight",
        gate_up="block_sparse_moe.experts.gate_up_proj",
        down="block_sparse_moe.experts.down_proj",
    ),
)


def describe(config: Any) -> ModelSpec:
    layers = frozenset(range(config.num_hidden_layers))
    return decoder_spec(
        config,
        experts=Experts(
            config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, True, layers, _EXPERT_NAMES
        ),
        attention_scale=float(config.attention_multiplier),
        embedding_scale=float(config.embedding_multiplier),
        residual_scale=float(config.residual_multiplier),
        logit_scale=1 / config.logits_scaling,
    )
