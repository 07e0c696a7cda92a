"""Measures how fast a replica would serve tokens at full load, for the autoscaler."""

from dataclasses import dataclass
from statistics import fmean

from raydec.core.estimator import TimeEstimator
from raydec.core.request import RequestUpdate
from raydec.core.scheduling.step_plan import StepRecord
from raydec.core.speculation.cost_model import ModelCost

# The first guess at a step's overheads, which measurements then correct.
_STEP_OVERHEAD_SECONDS = 1e-3
_PROMPT_TOKENS_PER_ROW_OVERHEAD = 5  # this many prompt tokens have the overhead of one sampled row
_ROW_OVERHEADS_PER_DECODE = 2
_ACCEPTANCE_DECAY_PER_STEP = 0.99


@dataclass(frozen=True)
class ServiceRate:
    """The time that a fully loaded replica spends per token."""

    seconds_per_prompt_token: float
    seconds_per_output_token: float
    measured: bool = True  # False for a roofline estimate, from a replica that has served nothing yet


def mean_service_rate(rates: list[ServiceRate]) -> ServiceRate:
    """Averages the replicas' rates, and leaves out estimates once any rate is measured.

    Otherwise each new replica's pessimistic estimate would make the autoscaler ask for another.
    """
    counted = [rate for rate in rates if rate.measured] or rates
    return ServiceRate(
        seconds_per_prompt_token=fmean(rate.seconds_per_prompt_token for rate in counted),
        seconds_per_output_token=fmean(rate.seconds_per_output_token for rate in counted),
        measured=counted[0].measured,
    )


class ServiceRateMeter:
    """Fits a replica's step time as a fixed cost, plus a cost per prompt token, plus a cost per decoding stream.

    A single stream keeps a replica busy without loading it, so busy time alone would say little about capacity.
    The fit extrapolates to a full batch.
    """

    def __init__(self, model: ModelCost, max_running: int) -> None:
        bytes_per_second, flops, row_seconds = model.device_prior
        weight_read_seconds = (model.dense_bytes + model.top_k * model.expert_bytes) / bytes_per_second
        token_seconds = model.token_flops / flops
        self._estimator = TimeEstimator(
            [
                _STEP_OVERHEAD_SECONDS + weight_read_seconds,
                row_seconds / _PROMPT_TOKENS_PER_ROW_OVERHEAD + token_seconds,
                _ROW_OVERHEADS_PER_DECODE * row_seconds + token_seconds + model.head_flops / flops,
            ]
        )
        self._max_running = max_running
        self._measured = False
        # Decayed sums, whose ratio is the acceptance length.
        self._recent_decodes = 1.0
        self._recent_output_tokens = 1.0
        self._start_interval()

    def observe(self, step: StepRecord, updates: list[RequestUpdate]) -> None:
        """Records one engine step."""
        decoding = {sequence.id for sequence in step.decoding}
        prefills = [segment for segment in step.plan.segments if segment.request_id not in decoding]
        decodes = [update for update in updates if update.request_id in decoding]
        self.record(
            num_prompt_tokens=sum(len(segment.tokens) for segment in prefills),
            num_decodes=len(decodes),
            num_output_tokens=sum(len(update.tokens) for update in decodes),
            seconds=step.draft_seconds + step.step_seconds,
        )

    def record(self, num_prompt_tokens: int, num_decodes: int, num_output_tokens: int, seconds: float) -> None:
        """Records one step from its counts."""
        self._num_steps += 1
        self._num_prompt_tokens += num_prompt_tokens
        self._num_decodes += num_decodes
        self._seconds += seconds
        self._recent_decodes = _ACCEPTANCE_DECAY_PER_STEP * self._recent_decodes + num_decodes
        self._recent_output_tokens = _ACCEPTANCE_DECAY_PER_STEP * self._recent_output_tokens + num_output_tokens

    def read(self) -> ServiceRate:
        """Fits the steps since the last reading as one observation, and returns the current rate."""
        if self._seconds:
            self._estimator.observe([self._num_steps, self._num_prompt_tokens, self._num_decodes], self._seconds)
            self._measured = True
            self._start_interval()
        step_seconds, prompt_token_seconds, decode_seconds = self._estimator.seconds_per_unit
        acceptance_length = max(self._recent_output_tokens / max(self._recent_decodes, 1e-9), 1.0)
        output_token_seconds = (step_seconds / self._max_running + decode_seconds) / acceptance_length
        return ServiceRate(prompt_token_seconds, output_token_seconds, self._measured)

    def _start_interval(self) -> None:
        self._num_steps = 0
        self._num_prompt_tokens = 0
        self._num_decodes = 0
        self._seconds = 0.0
