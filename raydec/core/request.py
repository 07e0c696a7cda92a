"""The request that goes into an engine, the updates that come out, and the limits that a request must fit."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from raydec.core.errors import ContextLengthError, RequestError
from raydec.core.sampling import SamplingParams
from raydec.core.speculation.depth_reason import DepthReason

MAX_DEPTH = 64  # the most draft tokens that any setting may allow one request in one step
DEFAULT_DRAFTER = "default"  # the name of the drafter that `--drafter` configures


@dataclass(frozen=True)
class EngineRequest:
    """One sequence to generate, already tokenised and validated. vLLM's counterpart is `EngineCoreRequest`."""

    # Behind a router this is the attempt id, "<request id>/<counter>", and so is every `request_id` in a replica.
    id: str
    prompt: list[int]
    sampling: SamplingParams  # as `resolve_sampling` returns it, with a seed and `max_tokens`
    max_depth: int = MAX_DEPTH  # the router's cap on draft tokens per step
    choice: int = 0  # this sequence's index among the `n` choices of its HTTP request
    priority: int = 0  # a lower value is scheduled first
    output: list[int] = field(default_factory=list)  # tokens generated before a failover, which it resumes from
    drafter: str = DEFAULT_DRAFTER
    grammar: str | None = None  # constrains the whole output, in llguidance's Lark syntax
    prediction: list[int] = field(default_factory=list)  # OpenAI's predicted output, a source of drafts
    return_prompt_logprobs: bool = False  # whether to return the logprobs of the prompt's tokens
    cache_salt: bytes = b""  # requests share cached prefixes and earlier answers only if this digest is the same
    learn: bool = True  # whether a server that learns a drafter may capture it


@dataclass(frozen=True)
class Logprob:
    """A token's log probability under the target's raw distribution, before any sampling option is applied."""

    value: float
    top: list[tuple[int, float]]  # (token id, log probability) of the likeliest tokens at this position
    rank: int = 0  # of the token among all, where the likeliest is 1


@dataclass
class SpeculationStats:
    """Counts of how a request's drafts fared, over one step or summed over many."""

    steps: int = 0  # target forward passes that yielded tokens, not counting the prompt's prefill
    drafted: int = 0  # draft tokens that the target verified
    accepted: int = 0  # draft tokens that were kept

    @property
    def acceptance_length(self) -> float:
        """The mean number of tokens per decode step: the accepted drafts, and one of the target's own."""
        return 1 + self.accepted / self.steps if self.steps else 1.0

    def __add__(self, other: "SpeculationStats") -> "SpeculationStats":
        return SpeculationStats(self.steps + other.steps, self.drafted + other.drafted, self.accepted + other.accepted)


@dataclass(frozen=True)
class RequestUpdate:
    """The output of one step for one request. vLLM's counterpart is `EngineCoreOutput`."""

    request_id: str
    tokens: list[int]
    logprobs: list[Logprob]  # one per token, or empty if the request did not ask for them
    speculation: SpeculationStats
    cached_tokens: int  # prompt tokens that came from the prefix cache
    finish_reason: str | None  # "stop", "length" or "error"; None while the request goes on
    # Only in the first update. It starts at the prompt's second token, since nothing predicts the first.
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    error: str | None = None  # why the request's grammar failed, if the finish reason is "error"
    depth_reason: DepthReason | None = None  # why the step verified no more drafts; None after a prefill


@dataclass(frozen=True)
class RequestLimits:
    """The facts about a deployment's model that requests are validated against."""

    vocab_size: int
    max_model_len: int
    eos_tokens: tuple[int, ...]
    sampling_defaults: tuple[tuple[str, float], ...] = ()  # the model's own, by the option's name

    def resolve_sampling(
        self, prompt: list[int], sampling: SamplingParams, prompt_field: str = "prompt"
    ) -> SamplingParams:
        """Validates a request, and returns its options with the seed, `max_tokens` and the stop tokens filled in.

        With these fixed, any replica generates the same tokens for it. Errors in the prompt name `prompt_field`.
        """
        max_output_tokens = self.max_model_len - len(prompt)
        if not prompt:
            raise RequestError(prompt_field, "is empty")
        if max_output_tokens < 1:
            raise self.overflow(prompt_field, str(len(prompt)))
        if sampling.min_tokens > max_output_tokens:
            raise RequestError(
                "min_tokens", f"is more than the {max_output_tokens} tokens that the context has room for"
            )
        self.check_tokens(prompt_field, prompt)
        self.check_tokens("logit_bias", sampling.logit_bias)
        self.check_tokens("stop_token_ids", sampling.stop_token_ids)
        self.check_tokens("allowed_token_ids", sampling.allowed_token_ids)
        for word in sampling.bad_words:
            self.check_tokens("bad_words", word)
        stop_token_ids = set(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            stop_token_ids.update(self.eos_tokens)
        return replace(
            sampling,
            seed=secrets.randbits(63) if sampling.seed is None else sampling.seed,
            max_tokens=min(sampling.max_tokens or max_output_tokens, max_output_tokens),
            stop_token_ids=sorted(stop_token_ids),
        )

    def overflow(self, name: str, num_tokens: str) -> ContextLengthError:
        """Some clients match Anthropic's wording of this error, and others OpenAI's, so it has both."""
        return ContextLengthError(
            name,
            f"the prompt is too long: {num_tokens} tokens > {self.max_model_len - 1} maximum. This model's maximum "
            f"context length is {self.max_model_len} tokens, which must leave room for an answer.",
        )

    def check_tokens(self, name: str, tokens: Iterable[object]) -> None:
        """Raises a `RequestError` for the field `name` unless every token is an id in the vocabulary."""
        for token in tokens:
            if type(token) is not int or not 0 <= token < self.vocab_size:
                raise RequestError(name, f"{token!r:.40} is not a token id from 0 to {self.vocab_size - 1}")
