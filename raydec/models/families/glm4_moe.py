"""GLM-4.5 to 4.7: DeepSeek-V3's experts and MTP layer, with grouped-query attention and partial RoPE."""

from typing import Any

from raydec.models.families import deepseek
from raydec.models.families.common import FULL_ATTENTION, attention_spec, layer_types, read_head_dim, read_rope
from raydec.models.spec import ModelSpec


def build_spec(config: Any) -> ModelSpec:
    rope = read_rope(config, read_head_dim(config), partial=True)
    attention = attention_spec(config, rope=rope, qk_norm=config.use_qk_norm, output_bias=False)
    return deepseek.build_spec_with(config, [attention] * len(layer_types(config, FULL_ATTENTION)))
