"""How many replicas the traffic needs, from the work that is waiting and the rate at which one serves it."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean

from raydec.core.estimator import TimeEstimator
from raydec.core.request import RequestUpdate
from raydec.core.sampling import SamplingParams
from raydec.core.speculation.cost_model import ModelCost
from raydec.core.speculation.gate import StepRecord

_HORIZON = 256  # a stream's tokens further off than this aren't yet a backlog
_DRAIN_SECONDS = 8.0  # in which the fleet should be able to clear its backlog
_UTILISATION = 0.8
_ARRIVAL_SECONDS = 30.0  # over which arrivals are averaged


@dataclass(frozen=True)
class ServiceRate:
    """Seconds that a fully loaded replica spends on a token."""

    prompt_token: float
    output_token: float
    measured: bool = True  # or else a roofline's guess, from a replica that has served nothing


def mean_service_rate(services: list[ServiceRate]) -> ServiceRate:
    """A new replica's guess must not move what the others have measured, or each start would call for the next."""
    counted = [service for service in services if service.measured] or services
    prompt, output = fmean(each.prompt_token for each in counted), fmean(each.output_token for each in counted)
    return ServiceRate(prompt, output, counted[0].measured)


@dataclass(frozen=True)
class Demand:
    """What the routers hold."""

    streams: int = 0  # queued or running
    prompt_tokens: float = 0.0  # not yet read
    output_tokens: float = 0.0  # expected, up to the horizon
    prompt_rate: float = 0.0  # tokens arriving a second
    output_rate: float = 0.0

    def __add__(self, other: "Demand") -> "Demand":
        return Demand(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


class DemandMeter:
    """Measures one router's demand. An answer's length is guessed from those that have ended."""

    def __init__(self) -> None:
        self._typical_length = 128.0
        self._prompt_rate = self._output_rate = self._time = 0.0

    def _expected(self, sampling: SamplingParams, produced: int = 0) -> float:
        most = sampling.max_tokens or 0
        return (most if sampling.ignore_eos else min(most, max(self._typical_length, 1.5 * produced))) - produced

    def _age(self, now: float) -> None:
        kept, self._time = math.exp((self._time - now) / _ARRIVAL_SECONDS), now
        self._prompt_rate *= kept
        self._output_rate *= kept

    def arrive(self, now: float, prompt_length: int, sampling: SamplingParams) -> None:
        self._age(now)
        self._prompt_rate += prompt_length / _ARRIVAL_SECONDS
        self._output_rate += self._expected(sampling) / _ARRIVAL_SECONDS

    def finish(self, length: int) -> None:
        self._typical_length += 0.02 * (length - self._typical_length)

    def read(self, now: float, streams: list[tuple[int, int, SamplingParams]]) -> Demand:
        """Each stream is its unread prompt tokens, its output so far, and its options."""
        self._age(now)
        output = sum(min(self._expected(sampling, produced), _HORIZON) for _, produced, sampling in streams)
        return Demand(len(streams), sum(stream[0] for stream in streams), output, self._prompt_rate, self._output_rate)


class ServiceRateMeter:
    """Measures a replica's service rate. One stream keeps a replica busy without loading it, so the fixed
    cost of a step is told apart from the cost of each stream and prompt token in it."""

    def __init__(self, model: ModelCost, max_running: int) -> None:
        bandwidth, flops, row = model.prior
        step, token = (model.dense_bytes + model.top_k * model.expert_bytes) / bandwidth, model.token_flops / flops
        self._seconds = TimeEstimator([1e-3 + step, row / 5 + token, 2 * row + token + model.head_flops / flops])
        self._max_running, self._measured = max_running, False
        self._amounts, self._elapsed = [0, 0, 0], 0.0
        self._decodes = self._yield = 1.0

    def observe(self, step_record: StepRecord, updates: list[RequestUpdate]) -> None:
        decoding = {sequence.id for sequence in step_record.decoding}
        prompt_tokens = sum(len(s.tokens) for s in step_record.plan.segments if s.request_id not in decoding)
        yields = [len(update.tokens) for update in updates if update.request_id in decoding]
        self.record(prompt_tokens, len(yields), sum(yields), step_record.draft_seconds + step_record.step_seconds)

    def record(self, prompt_tokens: int, decodes: int, produced: int, seconds: float) -> None:
        self._amounts = [total + new for total, new in zip(self._amounts, (1, prompt_tokens, decodes), strict=True)]
        self._elapsed += seconds
        self._decodes, self._yield = 0.99 * self._decodes + decodes, 0.99 * self._yield + produced

    def read(self) -> ServiceRate:
        if self._elapsed:
            self._seconds.observe(self._amounts, self._elapsed)
            self._amounts, self._elapsed, self._measured = [0, 0, 0], 0.0, True
        step, prompt_token, decode = self._seconds.rates
        acceptance_length = max(self._yield / max(self._decodes, 1e-9), 1.0)
        return ServiceRate(prompt_token, (step / self._max_running + decode) / acceptance_length, self._measured)


class Scaler:
    """Rises at once, and falls only to the most that was needed in the last `hold_seconds`."""

    def __init__(self, max_running: int, hold_seconds: float) -> None:
        self._max_running, self._hold_seconds = max_running, hold_seconds
        self._peaks: deque[tuple[float, int]] = deque()  # (time, need), the needs falling

    def need(self, demand: Demand, service: ServiceRate | None) -> int:
        if not demand.streams:
            return 0
        load = demand.streams / (_UTILISATION * self._max_running)
        if service:
            backlog = demand.prompt_tokens * service.prompt_token + demand.output_tokens * service.output_token
            arriving = demand.prompt_rate * service.prompt_token + demand.output_rate * service.output_token
            load = max(load, backlog / _DRAIN_SECONDS, arriving / _UTILISATION)
        return min(math.ceil(load), demand.streams)  # a stream can't be split

    def decide(self, now: float, need: int) -> int:
        while self._peaks and self._peaks[-1][1] <= need:
            self._peaks.pop()
        self._peaks.append((now, need))
        while self._peaks[0][0] < now - self._hold_seconds:
            self._peaks.popleft()
        return self._peaks[0][1]
