"""What goes into an engine, and what comes out."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from raydec.core.errors import RequestError
from raydec.core.sampling import SamplingParams

MAX_DEPTH = 64
DEFAULT_DRAFTER = "default"  # the name of the one that `--drafter` gives


@dataclass(frozen=True)
class EngineRequest:
    id: str
    prompt: list[int]
    sampling: SamplingParams  # as `Limits.settle` returns it
    max_depth: int = MAX_DEPTH
    choice: int = 0  # which of a call's n answers this is
    priority: int = 0  # lower goes first
    output: list[int] = field(default_factory=list)  # already produced, when a stream is resumed
    drafter: str = DEFAULT_DRAFTER
    grammar: str | None = None  # llguidance's Lark, for the whole output
    prediction: list[int] = field(default_factory=list)  # the output that the client expects
    score_prompt: bool = False


@dataclass(frozen=True)
class Logprob:
    """Under the target's own distribution, before any sampling option."""

    value: float
    top: list[tuple[int, float]]


@dataclass
class Speculation:
    steps: int = 0  # target passes that yielded tokens, the prompt's aside
    drafted: int = 0
    accepted: int = 0

    @property
    def acceptance_length(self) -> float:
        """Tokens a step."""
        return 1 + self.accepted / self.steps if self.steps else 1.0

    def __add__(self, other: "Speculation") -> "Speculation":
        return Speculation(self.steps + other.steps, self.drafted + other.drafted, self.accepted + other.accepted)


@dataclass(frozen=True)
class RequestUpdate:
    """What one step gave one request."""

    request_id: str
    tokens: list[int]
    logprobs: list[Logprob]
    speculation: Speculation
    cached_tokens: int  # of the prompt
    finish_reason: str | None  # "stop", "length" or "error"
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # from its second token on, in the first update
    error: str | None = None  # why its grammar can't go on


@dataclass(frozen=True)
class Limits:
    """What a deployment accepts."""

    vocab_size: int
    max_model_len: int
    eos_tokens: tuple[int, ...]

    def resolve_sampling(
        self, prompt: list[int], sampling: SamplingParams, prompt_field: str = "prompt"
    ) -> SamplingParams:
        """Checks a request, and fixes its seed, its length and its stop tokens."""
        room = self.max_model_len - len(prompt)
        if not prompt:
            raise RequestError(prompt_field, "is empty")
        if room < 1:
            raise RequestError(
                prompt_field,
                f"has {len(prompt)} tokens, which leaves no room for an answer in a context of {self.max_model_len}",
            )
        if sampling.min_tokens > room:
            raise RequestError("min_tokens", f"is more than the {room} tokens that the context has room for")
        self.check_tokens(prompt_field, prompt)
        self.check_tokens("logit_bias", sampling.logit_bias)
        self.check_tokens("stop_token_ids", sampling.stop_token_ids)
        return replace(
            sampling,
            seed=secrets.randbits(63) if sampling.seed is None else sampling.seed,
            max_tokens=min(sampling.max_tokens or room, room),
            stop_token_ids=sorted({*sampling.stop_token_ids, *(() if sampling.ignore_eos else self.eos_tokens)}),
        )

    def check_tokens(self, name: str, tokens: Iterable[int]) -> None:
        for token in tokens:
            if type(token) is not int or not 0 <= token < self.vocab_size:
                raise RequestError(name, f"{token!r:.40} is not a token id from 0 to {self.vocab_size - 1}")
