"""Llama, and models with its architecture such as SmolLM2: grouped-query attention and a dense MLP in every layer."""

from typing import Any

from raydec.models.families.common import FULL_ATTENTION, attention_spec, decoder_spec, layer_types
from raydec.models.layers.mlp import MlpSpec
from raydec.models.spec import LayerSpec, ModelSpec


def build_spec(config: Any) -> ModelSpec:
    layer = LayerSpec(attention_spec(config), MlpSpec(config.intermediate_size, config.mlp_bias))
    return decoder_spec(config, (layer for _ in layer_types(config, FULL_ATTENTION)))
