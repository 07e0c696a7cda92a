"""Granite, dense or with experts: fixed multipliers on embeddings, residuals, attention scores and logits."""

from typing import Any

from raydec.models.families.common import FULL_ATTENTION, attention_spec, decoder_spec, layer_types
from raydec.models.layers.mlp import MlpSpec
from raydec.models.layers.moe import ExpertNames, MoeSpec
from raydec.models.spec import LayerSpec, ModelSpec

# As published, and as transformers holds them.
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


def build_dense_spec(config: Any) -> ModelSpec:
    return _build_spec(config, MlpSpec(config.intermediate_size, config.mlp_bias))


def build_moe_spec(config: Any) -> ModelSpec:
    moe = MoeSpec(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        names=_EXPERT_NAMES,
    )
    return _build_spec(config, moe)


def _build_spec(config: Any, mlp: MlpSpec | MoeSpec) -> ModelSpec:
    layer = LayerSpec(attention_spec(config, scale=float(config.attention_multiplier)), mlp)
    return decoder_spec(
        config,
        (layer for _ in layer_types(config, FULL_ATTENTION)),
        embedding_scale=float(config.embedding_multiplier),
        residual_scale=float(config.residual_multiplier),
        logit_scale=1 / config.logits_scaling,
    )
