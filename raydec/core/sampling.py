"""A request's sampling options, and the keys of its noise."""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from raydec.core.errors import RequestError

MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
_GREEDY_BELOW = 1e-5

_REAL_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}
_WHOLE_RANGES = {
    "max_tokens": (1, 2**63 - 1),
    "min_tokens": (0, 2**63 - 1),
    "top_k": (-1, 2**63 - 1),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
}


def check_number(name: str, value: object, low: float, high: float, whole: bool = False) -> None:
    kinds = int if whole else (int, float)
    if isinstance(value, bool) or not isinstance(value, kinds) or not low <= value <= high:
        span = f"of at least {low}" if high == 2**63 - 1 else f"from {low} to {high}"
        raise RequestError(name, f"must be {'an integer' if whole else 'a number'} {span}, not {value!r:.40}")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The options of OpenAI's API, and the usual extensions. Each acts at every drafted position."""

    max_tokens: int | None = None  # None: until the context is full
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0  # 0 or -1: all tokens
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to report beside each token

    def __post_init__(self) -> None:
        for name, (low, high) in _REAL_RANGES.items():
            check_number(name, getattr(self, name), low, high)
        for name, (low, high) in _WHOLE_RANGES.items():
            if getattr(self, name) is not None or name in ("min_tokens", "top_k"):
                check_number(name, getattr(self, name), low, high, whole=True)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens", f"is more than max_tokens ({self.max_tokens})")
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, -100, 100)
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))
        if len(self.stop) > MAX_STOPS:
            raise RequestError("stop", f"may hold up to {MAX_STOPS} strings")
        if not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop):
            raise RequestError("stop", f"each must be a string of 1 to {MAX_STOP_LENGTH} characters")

    @property
    def greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


def noise_key(seed: int, choice: int, position: int, stream: int = 0) -> int:
    """A signed 64-bit key for the noise of one draw.

    Stream 0 is the target's, which a coupled drafter shares. The rejection rule uses others.
    """
    digest = hashlib.blake2b(struct.pack("<Qqqq", seed % 2**64, choice, position, stream), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
