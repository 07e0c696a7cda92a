"""Each family turns its transformers config into a ModelSpec."""

from collections.abc import Callable
from typing import Any

from raydec.models.families import granitemoe, llama, qwen
from raydec.models.spec import ModelSpec

FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "granitemoe": granitemoe.describe,
    "llama": llama.describe,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
    "qwen3_moe": qwen.describe_qwen3_moe,
}
