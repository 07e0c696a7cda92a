"""The autoscaling policy: how many replicas the routers' demand needs, at the replicas' service rate."""

import math
from collections import deque

from raydec.core.routing.demand import Demand
from raydec.core.routing.service_rate import ServiceRate

_BACKLOG_DRAIN_SECONDS = 8.0  # the replicas should be able to clear the backlog in this time
_UTILISATION_GOAL = 0.8  # of a replica's streams, and of its time


class Scaler:
    """Scales up at once, and scales down only to the peak need of the last `hold_seconds`."""

    def __init__(self, max_running: int, hold_seconds: float) -> None:
        self._max_running = max_running
        self._hold_seconds = hold_seconds
        self._peaks: deque[tuple[float, int]] = deque()  # (time, replicas needed), for a sliding-window maximum

    def need(self, demand: Demand, rate: ServiceRate | None) -> int:
        """Returns the replicas needed now: enough for the streams, for the backlog, and for the arrival rate."""
        if not demand.num_streams:
            return 0
        replicas = demand.num_streams / (_UTILISATION_GOAL * self._max_running)
        if rate:
            backlog_seconds = _serving_seconds(rate, demand.prompt_tokens, demand.output_tokens)
            offered_load = _serving_seconds(rate, demand.prompt_tokens_per_second, demand.output_tokens_per_second)
            replicas = max(replicas, backlog_seconds / _BACKLOG_DRAIN_SECONDS, offered_load / _UTILISATION_GOAL)
        return min(math.ceil(replicas), demand.num_streams)  # one stream can't use two replicas

    def decide(self, now: float, need: int) -> int:
        """Records the current need, and returns the number of replicas to run."""
        while self._peaks and self._peaks[-1][1] <= need:
            self._peaks.pop()
        self._peaks.append((now, need))
        while self._peaks[0][0] < now - self._hold_seconds:
            self._peaks.popleft()
        return self._peaks[0][1]


def _serving_seconds(rate: ServiceRate, prompt_tokens: float, output_tokens: float) -> float:
    return prompt_tokens * rate.seconds_per_prompt_token + output_tokens * rate.seconds_per_output_token
