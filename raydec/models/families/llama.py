"""Llama, and SmolLM2 with it."""

from typing import Any

from raydec.models.families.common import FULL, attention, decoder_spec, layer_types
from raydec.models.spec import LayerSpec, MlpSpec, ModelSpec


def describe(config: Any) -> ModelSpec:
    layer = LayerSpec(attention(config), MlpSpec(config.intermediate_size, config.mlp_bias))
    return decoder_spec(config, (layer for _ in layer_types(config, FULL)))
