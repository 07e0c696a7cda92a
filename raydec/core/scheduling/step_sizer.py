"""Sizes a step's prefill chunks by their predicted time, so that a long prompt doesn't stall the running streams."""

import bisect

from raydec.core.scheduling.sequence import Sequence
from raydec.core.scheduling.step_plan import StepRecord
from raydec.core.speculation.cost_model import BatchShape, ModelCost, StepCostModel

# The default target is the longest of these three.
_TARGET_SINGLE_TOKEN_STEPS = 6.0
_TARGET_DECODE_STEPS = 2.0  # of the batch's own decodes, so that prefill gets half of the time beside a large batch
_MIN_TARGET_SECONDS = 0.1

# With no stream to stall, a new request still waits for the running step. So a step longer than this is cut, as far
# as that keeps this share of the largest step's tokens per second.
_IDLE_STEP_SECONDS = 1.0
_MIN_IDLE_EFFICIENCY = 0.95

_MIN_PREFILL_TOKENS = 8  # per step, whatever the target
_DECODE_STEPS_PER_TIMING = 16
_SINGLE_TOKEN = BatchShape(1, 1, 1, 1, 1)


def _with_chunk(shape: BatchShape, start: int, num_tokens: int) -> BatchShape:
    sequences, tokens, sampled, context, pairs = shape
    pairs += num_tokens * (start + num_tokens // 2)
    return BatchShape(sequences + 1, tokens + num_tokens, sampled, context + start + num_tokens, pairs)


class PrefillBudget:
    """The time that one step has left for prefill chunks."""

    def __init__(self, cost: StepCostModel, decodes: BatchShape, target_seconds: float, has_streams: bool) -> None:
        self._cost = cost
        self._shape = decodes
        self._target_seconds = target_seconds
        self._has_streams = has_streams
        self._idle_seconds = _IDLE_STEP_SECONDS
        self._is_empty = True

    def take(self, start: int, num_tokens: int, ends_prompt: bool) -> int:
        """Returns how many of these tokens from position `start` on fit, and adds them to the step."""
        if self._has_streams:
            num_taken = self._fitting(start, num_tokens, self._target_seconds)
        else:
            if self._is_empty:
                self._idle_seconds = max(self._idle_seconds, self._paying_seconds(start, num_tokens))
            num_taken = self._fitting(start, num_tokens, self._idle_seconds)
            if not self._is_empty and not (ends_prompt and num_taken == num_tokens):
                # An earlier prompt gets its first token from this step, and shouldn't wait for part of a longer one.
                num_taken = self._fitting(start, num_tokens, self._target_seconds)
        if self._is_empty:
            num_taken = max(num_taken, min(num_tokens, _MIN_PREFILL_TOKENS))
        self._is_empty = False
        self._shape = _with_chunk(self._shape, start, num_taken)
        return num_taken

    def _seconds(self, start: int, num_tokens: int) -> float:
        return self._cost.predict(_with_chunk(self._shape, start, num_tokens))

    def _fitting(self, start: int, num_tokens: int, seconds: float) -> int:
        return bisect.bisect_right(range(1, num_tokens + 1), seconds, key=lambda count: self._seconds(start, count))

    def _paying_seconds(self, start: int, num_tokens: int) -> float:
        """The time of the smallest chunk that goes nearly as fast as all `num_tokens` at once."""
        middle = start + num_tokens // 2  # smaller chunks are priced here, where attention costs the same on average
        min_rate = _MIN_IDLE_EFFICIENCY * num_tokens / self._seconds(start, num_tokens)

        def pays(count: int) -> bool:
            return count / self._seconds(middle - count // 2, count) >= min_rate

        return self._seconds(start, 1 + bisect.bisect_left(range(1, num_tokens), True, key=pays))


class StepSizer:
    """Learns the time of a step, and gives each one a `PrefillBudget`. With no `target_seconds` it chooses its own.

    It has a cost model of its own, since only an adaptive gate has one.
    """

    def __init__(self, model: ModelCost, target_seconds: float | None = None) -> None:
        self.step_cost = StepCostModel(model)
        self._target_seconds = target_seconds
        self._num_steps = 0
        # It is predicted after a step without prefill, since a long run of chunks makes the model drift.
        self._single_token_seconds = 0.0

    def budget(self, decodes: list[Sequence], has_streams: bool) -> PrefillBudget:
        """`has_streams` says whether any sequence is decoding, in this step or in another stage's."""
        shape = BatchShape.without_drafts(decodes)
        target_seconds = self._target_seconds or max(
            _TARGET_SINGLE_TOKEN_STEPS * (self._single_token_seconds or self.step_cost.predict(_SINGLE_TOKEN)),
            _TARGET_DECODE_STEPS * self.step_cost.predict(shape) if decodes else 0.0,
            _MIN_TARGET_SECONDS,
        )
        return PrefillBudget(self.step_cost, shape, target_seconds, has_streams)

    def observe(self, step: StepRecord) -> None:
        self._num_steps += 1
        has_prefill = len(step.plan.segments) > len(step.decoding)
        if has_prefill or self._num_steps % _DECODE_STEPS_PER_TIMING == 0:
            self.step_cost.observe(BatchShape.from_plan(step.plan), step.result.mean_active_experts, step.step_seconds)
            if not has_prefill:
                self._single_token_seconds = self.step_cost.predict(_SINGLE_TOKEN)
