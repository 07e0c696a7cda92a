"""Measures how fast a replica would serve tokens at full load, for the autoscaler."""

from dataclasses import dataclass
from statistics import fmean

from raydec.core.estimator import TimeEstimator
from raydec.core.scheduling.step_plan import StepRecord
from raydec.core.speculation.cost_model import ModelCost

# The first guess at a step's overheads, which measurements then correct.
_STEP_OVERHEAD_SECONDS = 1e-3
_PROMPT_TOKENS_PER_ROW_OVERHEAD = 5  # this many prompt tokens have the overhead of one sampled row
_ROW_OVERHEADS_PER_DECODE = 2


@dataclass(frozen=True)
class ServiceRate:
    """The time that a fully loaded replica spends per token."""

    seconds_per_prompt_token: float
    seconds_per_output_token: float
    measured: bool = True  # False for a roofline estimate, from a replica that has served nothing yet

    def seconds(self, prompt_tokens: float, output_tokens: float) -> float:
        return prompt_tokens * self.seconds_per_prompt_token + output_tokens * self.seconds_per_output_token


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
    """Fits a replica's step time as a fixed cost, plus a cost per prompt token, per decoding stream and per draft.

    A single stream keeps a replica busy without loading it, so busy time alone would say little about capacity.
    The fit extrapolates to a full batch without speculation. A replica stops speculating when prompts back up, so a
    fleet that was sized on speculation's gain would refuse more requests in a burst.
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
                row_seconds + token_seconds + model.head_flops / flops,
            ]
        )
        self._max_running = max_running
        self._measured = False
        self._start_interval()

    def observe(self, step: StepRecord) -> None:
        """Records one engine step."""
        decoding = {sequence.id for sequence in step.decoding}
        decodes = [segment for segment in step.plan.segments if segment.request_id in decoding]
        num_decode_rows = sum(len(segment.tokens) for segment in decodes)
        self.record(
            num_prompt_tokens=sum(len(segment.tokens) for segment in step.plan.segments) - num_decode_rows,
            num_decodes=len(decodes),
            num_drafts=num_decode_rows - len(decodes),
            seconds=step.step_seconds,
        )

    def record(self, num_prompt_tokens: int, num_decodes: int, num_drafts: int, seconds: float) -> None:
        """Records one step from its counts."""
        self._num_steps += 1
        self._num_prompt_tokens += num_prompt_tokens
        self._num_decodes += num_decodes
        self._num_drafts += num_drafts
        self._seconds += seconds

    def read(self) -> ServiceRate:
        """Fits the steps since the last reading as one observation, and returns the current rate."""
        if self._seconds:
            amounts = [self._num_steps, self._num_prompt_tokens, self._num_decodes, self._num_drafts]
            self._estimator.observe(amounts, self._seconds)
            self._measured = True
            self._start_interval()
        step_seconds, prompt_token_seconds, decode_seconds, _ = self._estimator.seconds_per_unit
        return ServiceRate(prompt_token_seconds, step_seconds / self._max_running + decode_seconds, self._measured)

    def _start_interval(self) -> None:
        self._num_steps = 0
        self._num_prompt_tokens = 0
        self._num_decodes = 0
        self._num_drafts = 0
        self._seconds = 0.0
