"""Each family turns its transformers config into a ModelSpec."""

from collections.abc import Callable
from typing import Any

from raydec.models.families import deepseek, gpt_oss, granitemoe, laguna, llama, qwen, qwen3_5
from raydec.models.spec import ModelSpec

FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "deepseek_v3": deepseek.describe,
    "gpt_oss": gpt_oss.describe,
    "granitemoe": granitemoe.describe,
    "kimi_k2": deepseek.describe,
    "kimi_k25": deepseek.describe_wrapped,
    "laguna": laguna.describe,
    "llama": llama.describe,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
    "qwen3_5": qwen3_5.describe_dense,
    "qwen3_5_moe": qwen3_5.describe_moe,
    "qwen3_5_moe_text": qwen3_5.describe_moe,
    "qwen3_5_text": qwen3_5.describe_dense,
    "qwen3_moe": qwen.describe_qwen3_moe,
}
