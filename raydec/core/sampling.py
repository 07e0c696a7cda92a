"""A request's sampling options, and the keys that make its sampling noise reproducible."""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from raydec.core.errors import RequestError

MAX_LOGPROBS = 20  # top logprobs per token
MAX_STOPS = 256  # stop strings per request
MAX_STOP_LENGTH = 1024  # characters per stop string
MAX_BAD_WORDS = 1024  # token sequences per request; a word given as text makes up to two
MODEL_DEFAULTED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")  # by generation_config.json
_MIN_SAMPLING_TEMPERATURE = 1e-5  # a lower temperature means greedy decoding
_MAX_INT64 = 2**63 - 1  # stands for "no upper limit"

# The inclusive range of each numeric option.
_FLOAT_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}
_INTEGER_RANGES = {
    "max_tokens": (1, _MAX_INT64),
    "min_tokens": (0, _MAX_INT64),
    "top_k": (-1, _MAX_INT64),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
    "truncate_prompt_tokens": (-1, _MAX_INT64),
}
_LOGIT_BIAS_RANGE = (-100, 100)
_MAY_BE_NONE = ("max_tokens", "seed", "logprobs", "prompt_logprobs", "truncate_prompt_tokens")


def check_number(name: str, value: object, low: float, high: float, whole: bool = False) -> None:
    """Raises a `RequestError` for the field `name` unless `value` is in the range, and is an integer if `whole`."""
    types = int if whole else (int, float)
    if isinstance(value, bool) or not isinstance(value, types) or not low <= value <= high:
        kind = "an integer" if whole else "a number"
        bounds = f"of at least {low}" if high == _MAX_INT64 else f"from {low} to {high}"
        raise RequestError(name, f"must be {kind} {bounds}, not {value!r:.40}")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The sampling options of OpenAI's API, and vLLM's usual extensions.

    Every option also applies at each draft position, so all of them work with speculation on.
    An invalid value raises a `RequestError` that names the option.
    """

    max_tokens: int | None = None  # None generates until the context is full
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0  # 0 or -1 keeps all tokens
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
    logprobs: int | None = None  # how many top logprobs to report beside each token's own; None reports nothing
    prompt_logprobs: int | None = None  # the same, for the prompt's tokens
    bad_words: Sequence[str | Sequence[int]] = ()  # each is text or token ids; an engine gets only token ids
    allowed_token_ids: Sequence[int] = ()  # empty allows all
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # keeps this many of the prompt's last tokens; -1 keeps what fits

    def __post_init__(self) -> None:
        for name, (low, high) in _FLOAT_RANGES.items():
            check_number(name, getattr(self, name), low, high)
        for name, (low, high) in _INTEGER_RANGES.items():
            value = getattr(self, name)
            if value is not None or name not in _MAY_BE_NONE:
                check_number(name, value, low, high, whole=True)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens", f"is more than max_tokens ({self.max_tokens})")
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, *_LOGIT_BIAS_RANGE)

        # Copy the collections, so that the caller cannot change them later.
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))
        object.__setattr__(self, "allowed_token_ids", tuple(self.allowed_token_ids))
        bad_words = [self.bad_words] if isinstance(self.bad_words, str) else self.bad_words
        object.__setattr__(self, "bad_words", tuple(it if isinstance(it, str) else tuple(it) for it in bad_words))

        if len(self.bad_words) > MAX_BAD_WORDS or not all(0 < len(it) <= MAX_STOP_LENGTH for it in self.bad_words):
            problem = f"may hold up to {MAX_BAD_WORDS // 2} words, of 1 to {MAX_STOP_LENGTH} characters each"
            raise RequestError("bad_words", problem)
        if len(self.stop) > MAX_STOPS:
            raise RequestError("stop", f"may hold up to {MAX_STOPS} strings")
        if not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop):
            raise RequestError("stop", f"each must be a string of 1 to {MAX_STOP_LENGTH} characters")

    @property
    def greedy(self) -> bool:
        return self.temperature < _MIN_SAMPLING_TEMPERATURE

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def needs_history(self) -> bool:
        """Whether the sampler needs the sequence's earlier tokens."""
        return self.penalized or bool(self.bad_words)


def noise_key(seed: int, choice: int, position: int, rng_stream: int = 0) -> int:
    """Returns the signed 64-bit key from which the sampling kernel derives the noise for one position.

    The key depends on nothing but these arguments, so a token is the same in any batch and on any replica.
    The target samples with RNG stream 0. Under the coupled verifier the drafter shares that stream, so that it tends
    to sample the same token. Rejection sampling needs independent noise, and uses other streams.
    """
    packed = struct.pack("<Qqqq", seed % 2**64, choice, position, rng_stream)
    digest = hashlib.blake2b(packed, digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
