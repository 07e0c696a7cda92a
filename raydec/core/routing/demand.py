"""Measures the work that a router holds and the rate at which more arrives, for the autoscaler."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from raydec.core.sampling import SamplingParams

BURST_WINDOWS_SECONDS = (1, 2, 4, 8, 16, 32, 64)
_NO_BURSTS = (0.0,) * len(BURST_WINDOWS_SECONDS)
_BACKLOG_HORIZON_TOKENS = 256  # a stream's output beyond this is too far off to count as backlog
_ARRIVAL_WINDOW_SECONDS = 30.0  # the time constant of the arrival rates
_BUCKET_SECONDS = 0.5  # arrivals are counted in buckets of this length
_INITIAL_OUTPUT_TOKENS = 128.0  # the typical length of an answer, until some have finished
_OUTPUT_LENGTH_SMOOTHING = 0.02  # the weight of each finished answer in the typical length
_LONG_ANSWER_GROWTH = 1.5  # an answer past the typical length is expected to reach this multiple of its own


@dataclass(frozen=True)
class Demand:
    """The work that one or more routers hold."""

    num_streams: int = 0  # queued or running
    prompt_tokens: float = 0.0  # still to be prefilled
    output_tokens: float = 0.0  # still expected, up to the backlog horizon
    prompt_tokens_per_second: float = 0.0  # arriving
    output_tokens_per_second: float = 0.0
    # The tokens that arrived within each of BURST_WINDOWS_SECONDS.
    burst_prompt_tokens: tuple[float, ...] = _NO_BURSTS
    burst_output_tokens: tuple[float, ...] = _NO_BURSTS

    def __add__(self, other: "Demand") -> "Demand":
        def add(ours: Any, theirs: Any) -> Any:
            return tuple(map(add, ours, theirs)) if isinstance(ours, tuple) else ours + theirs

        return Demand(*map(add, vars(self).values(), vars(other).values()))


@dataclass
class _ArrivalBucket:
    """The tokens of the requests that arrived at about one time."""

    time: float
    prompt_tokens: float = 0.0
    output_tokens: float = 0.0


class StreamProgress(NamedTuple):
    """How far one queued or running stream has got."""

    pending_prefill: int
    num_output_tokens: int
    sampling: SamplingParams


class DemandMeter:
    """Measures one router's demand. It guesses the length of an answer from those that have finished."""

    def __init__(self) -> None:
        self._typical_output_tokens = _INITIAL_OUTPUT_TOKENS
        self._prompt_tokens_per_second = 0.0
        self._output_tokens_per_second = 0.0
        self._updated_at = 0.0
        self._buckets: deque[_ArrivalBucket] = deque(maxlen=round(max(BURST_WINDOWS_SECONDS) / _BUCKET_SECONDS))

    def record_arrival(self, now: float, prompt_length: int, sampling: SamplingParams) -> None:
        self._decay_rates(now)
        self._prompt_tokens_per_second += prompt_length / _ARRIVAL_WINDOW_SECONDS
        output_tokens = self._expected_remaining(sampling, 0)
        self._output_tokens_per_second += output_tokens / _ARRIVAL_WINDOW_SECONDS
        if not self._buckets or now - self._buckets[-1].time >= _BUCKET_SECONDS:
            self._buckets.append(_ArrivalBucket(now))
        self._buckets[-1].prompt_tokens += prompt_length
        self._buckets[-1].output_tokens += output_tokens

    def record_finish(self, num_output_tokens: int) -> None:
        self._typical_output_tokens += _OUTPUT_LENGTH_SMOOTHING * (num_output_tokens - self._typical_output_tokens)

    def read(self, now: float, streams: Iterable[StreamProgress]) -> Demand:
        self._decay_rates(now)
        num_streams = 0
        prompt_tokens = 0
        output_tokens = 0.0
        for pending_prefill, num_output_tokens, sampling in streams:
            num_streams += 1
            prompt_tokens += pending_prefill
            output_tokens += min(self._expected_remaining(sampling, num_output_tokens), _BACKLOG_HORIZON_TOKENS)
        windows = [[each for each in self._buckets if now - each.time <= seconds] for seconds in BURST_WINDOWS_SECONDS]
        return Demand(
            num_streams,
            prompt_tokens,
            output_tokens,
            self._prompt_tokens_per_second,
            self._output_tokens_per_second,
            burst_prompt_tokens=tuple(sum((each.prompt_tokens for each in window), 0.0) for window in windows),
            burst_output_tokens=tuple(sum((each.output_tokens for each in window), 0.0) for window in windows),
        )

    def _expected_remaining(self, sampling: SamplingParams, num_output_tokens: int) -> float:
        max_tokens = sampling.max_tokens or 0
        if sampling.ignore_eos:
            return max_tokens - num_output_tokens
        expected_length = max(self._typical_output_tokens, _LONG_ANSWER_GROWTH * num_output_tokens)
        return min(max_tokens, expected_length) - num_output_tokens

    def _decay_rates(self, now: float) -> None:
        decay = math.exp((self._updated_at - now) / _ARRIVAL_WINDOW_SECONDS)
        self._updated_at = now
        self._prompt_tokens_per_second *= decay
        self._output_tokens_per_second *= decay
