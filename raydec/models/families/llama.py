"""Llama, and SmolLM2 with it."""

from typing import Any

from raydec.models.families.common import decoder_spec
from raydec.models.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    return decoder_spec(config, mlp_bias=config.mlp_bias)
