"""raydec: speculative decoding for mixture-of-experts models. Names outside `__all__` are private."""

from typing import TYPE_CHECKING, Any

from raydec.core.errors import RequestError, SetupError
from raydec.core.sampling import SamplingParams

if TYPE_CHECKING:
    from raydec.engine.llm import LLM, Completion

__all__ = ["LLM", "Completion", "RequestError", "SamplingParams", "SetupError"]


def __getattr__(name: str) -> Any:
    if name in ("LLM", "Completion"):  # on demand, since they bring torch
        from raydec.engine import llm

        return getattr(llm, name)
    raise AttributeError(f"module 'raydec' has no attribute {name!r}")
