"""raydec: speculative decoding for mixture-of-experts models.

The names in `__all__` are the public Python API. Every other name in the package is private.
"""

from typing import TYPE_CHECKING, Any

from raydec.core.errors import RequestError, SetupError
from raydec.core.sampling import SamplingParams

if TYPE_CHECKING:
    from raydec.client import AsyncResumingTransport, ResumingTransport
    from raydec.engine.llm import LLM, Completion

__all__ = [
    "LLM",
    "AsyncResumingTransport",
    "Completion",
    "RequestError",
    "ResumingTransport",
    "SamplingParams",
    "SetupError",
]


def __getattr__(name: str) -> Any:
    if name in ("LLM", "Completion"):  # imported on first use, because they import torch, which is slow
        from raydec.engine import llm

        return getattr(llm, name)
    if name in ("AsyncResumingTransport", "ResumingTransport"):
        from raydec import client

        return getattr(client, name)
    raise AttributeError(f"module 'raydec' has no attribute {name!r}")
