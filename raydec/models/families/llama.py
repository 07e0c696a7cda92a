"""Llama, and SmolLM2 with it."""

from typing import Any

from raydec.models.families.common import FULL, attention, decoder_spec, layer_types
from raydec.models.spec import Layer, Mlp, ModelSpec


def describe(config: Any) -> ModelSpec:
    layer = Layer(attention(config), Mlp(config.intermediate_size, config.mlp_bias))
    return decoder_spec(config, (layer for _ in layer_types(config, FULL)))
