"""The supported model families. Each is a function from transformers' config to a `ModelSpec`."""

from collections.abc import Callable
from typing import Any

from raydec.models.families import (
    deepseek,
    deepseek_v32,
    glm4_moe,
    gpt_oss,
    granite,
    laguna,
    llama,
    minimax_m2,
    mistral,
    qwen,
    qwen3_5,
)
from raydec.models.spec import ModelSpec

# By `model_type` in config.json. A multimodal model's function is given the config of its language model.
FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "deepseek_v3": deepseek.build_spec,
    "deepseek_v32": deepseek_v32.build_spec,
    "glm4_moe": glm4_moe.build_spec,
    "glm_moe_dsa": deepseek_v32.build_glm_spec,
    "gpt_oss": gpt_oss.build_spec,
    "granite": granite.build_dense_spec,
    "granitemoe": granite.build_moe_spec,
    "kimi_k2": deepseek.build_spec,
    "kimi_k25": deepseek.build_kimi_k25_spec,
    "laguna": laguna.build_spec,
    "llama": llama.build_spec,
    "minimax_m2": minimax_m2.build_spec,
    "mistral": mistral.build_mistral_spec,
    "mixtral": mistral.build_mixtral_spec,
    "qwen2": qwen.build_qwen2_spec,
    "qwen3": qwen.build_qwen3_spec,
    "qwen3_5": qwen3_5.build_dense_spec,
    "qwen3_5_moe": qwen3_5.build_moe_spec,
    "qwen3_5_moe_text": qwen3_5.build_moe_spec,
    "qwen3_5_text": qwen3_5.build_dense_spec,
    "qwen3_moe": qwen.build_qwen3_moe_spec,
    "qwen3_next": qwen3_5.build_moe_spec,
    "qwen3_vl": qwen.build_qwen3_vl_spec,
    "qwen3_vl_moe": qwen.build_qwen3_vl_moe_spec,
}
