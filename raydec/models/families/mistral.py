"""Mistral, which is Llama with one sliding window for all layers if any, and Mixtral, which adds experts."""

import copy
from typing import Any

from raydec.models.families.common import (
    EXPERT_NAMES,
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    attention_spec,
    decoder_spec,
    layer_types,
)
from raydec.models.layers.mlp import MlpSpec
from raydec.models.layers.moe import ExpertNames, MoeSpec
from raydec.models.spec import LayerSpec, ModelSpec

MIXTRAL_EXPERT_NAMES = ExpertNames(
    router="block_sparse_moe.gate.weight",
    gate="block_sparse_moe.experts.{}.w1.weight",
    up="block_sparse_moe.experts.{}.w3.weight",
    down="block_sparse_moe.experts.{}.w2.weight",
)


def _build_spec(config: Any, mlp: MlpSpec | MoeSpec) -> ModelSpec:
    if (config.sliding_window or 0) >= config.max_position_embeddings:  # it hides nothing, and pages cache better
        config = copy.copy(config)
        config.sliding_window = None
    types = layer_types(config, SLIDING_ATTENTION if config.sliding_window else FULL_ATTENTION)
    return decoder_spec(config, (LayerSpec(attention_spec(config, layer_type), mlp) for layer_type in types))


def build_mistral_spec(config: Any) -> ModelSpec:
    return _build_spec(config, MlpSpec(config.intermediate_size))


def build_mixtral_spec(config: Any) -> ModelSpec:
    moe = MoeSpec(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        names=(MIXTRAL_EXPERT_NAMES, *EXPERT_NAMES),
    )
    return _build_spec(config, moe)
