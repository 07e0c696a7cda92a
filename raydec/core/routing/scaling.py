"""The autoscaling policy: how many replicas the routers' demand needs, given their speed and their cold start.

A replica that takes minutes to start is too late for the burst that asked for it. So the fleet is sized for the bursts
that arrived lately, which the next one is likely to resemble, and not for the queue that they left.
"""

import math
from collections import deque

from raydec.core.routing.demand import BURST_WINDOWS_SECONDS, Demand
from raydec.core.routing.service_rate import ServiceRate

_UTILISATION_GOAL = 0.8  # of a replica's streams, and of its time
_BURST_MEMORY_COLD_STARTS = 10  # a burst is remembered for this many cold starts
_MAX_MEMORY_SECONDS = 3600.0  # and a replica that once waited long for its GPUs keeps no others for longer than this


class SlidingPeak:
    """The maximum of the values that were added lately."""

    def __init__(self) -> None:
        self._peaks: deque[tuple[float, int]] = deque()  # (time, value), with falling values

    def add(self, now: float, value: int, window_seconds: float) -> int:
        """Returns the maximum over the window, which includes this value."""
        while self._peaks and self._peaks[-1][1] <= value:
            self._peaks.pop()
        self._peaks.append((now, value))
        while self._peaks[0][0] < now - window_seconds:
            self._peaks.popleft()
        return self._peaks[0][1]


class Scaler:
    """Scales up at once, and down only to the peak need of the last `hold_seconds` or the last cold start.

    `goal_seconds` is how long a request of a burst may wait for its first token.
    """

    def __init__(self, max_running: int, hold_seconds: float, goal_seconds: float) -> None:
        self._max_running = max_running
        self._hold_seconds = hold_seconds
        self._goal_seconds = goal_seconds
        self._needs = SlidingPeak()
        self._bursts = SlidingPeak()
        self._mean_num_streams = 0.0  # over about one cold start
        self._decided_at: float | None = None

    def decide(
        self, now: float, demand: Demand, rate: ServiceRate | None, cold_start_seconds: float, at_least: int = 0
    ) -> int:
        """Returns the number of replicas to run. `at_least` counts as a need, so it is held as any other is."""
        cold_start_seconds = min(cold_start_seconds, _MAX_MEMORY_SECONDS)
        # A replica that starts within the goal is in time for the requests that asked for it.
        lateness_seconds = cold_start_seconds if cold_start_seconds > self._goal_seconds else 0.0
        self._follow_streams(now, demand.num_streams, lateness_seconds)
        burst_need = self._burst_need(demand, rate)
        need = max(self._lasting_need(demand, rate, lateness_seconds), burst_need, at_least)
        headroom = burst_need if burst_need > 1 else 0  # a stray request mustn't keep a fleet from scaling to zero
        memory_seconds = _BURST_MEMORY_COLD_STARTS * max(cold_start_seconds - self._goal_seconds, 0.0)
        return max(
            self._needs.add(now, need, max(self._hold_seconds, cold_start_seconds)),
            self._bursts.add(now, headroom, min(memory_seconds, _MAX_MEMORY_SECONDS)),
        )

    def _follow_streams(self, now: float, num_streams: int, cold_start_seconds: float) -> None:
        elapsed = 0.0 if self._decided_at is None else now - self._decided_at
        self._decided_at = now
        weight = 1 - math.exp(-elapsed / cold_start_seconds) if cold_start_seconds else 1.0
        self._mean_num_streams += weight * (num_streams - self._mean_num_streams)

    def _lasting_need(self, demand: Demand, rate: ServiceRate | None, cold_start_seconds: float) -> int:
        """Returns the replicas for the streams, the backlog and the arrivals that will outlast a cold start."""
        num_streams = min(demand.num_streams, max(self._mean_num_streams, 1.0))
        replicas = num_streams / (_UTILISATION_GOAL * self._max_running)
        if rate:
            backlog_seconds = rate.seconds(demand.prompt_tokens, demand.output_tokens)
            offered_load = rate.seconds(demand.prompt_tokens_per_second, demand.output_tokens_per_second)
            drain_seconds = self._goal_seconds + cold_start_seconds
            replicas = max(replicas, backlog_seconds / drain_seconds, offered_load / _UTILISATION_GOAL)
        return min(math.ceil(replicas), demand.num_streams)  # one stream can't use two replicas

    def _burst_need(self, demand: Demand, rate: ServiceRate | None) -> int:
        """Returns the replicas that would do each window's arrivals within that window and the goal."""
        if rate is None:
            return 0
        work_seconds = map(rate.seconds, demand.burst_prompt_tokens, demand.burst_output_tokens)
        loads = (
            work / (window + self._goal_seconds)
            for work, window in zip(work_seconds, BURST_WINDOWS_SECONDS, strict=True)
        )
        return min(math.ceil(max(loads) / _UTILISATION_GOAL), demand.num_streams)
