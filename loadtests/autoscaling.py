"""Compares the autoscaler with one that follows the queue alone, on a trace that is played twice in the simulator.

No policy can foresee a deployment's first burst, nor have a replica ready before one cold start has passed. So the
second pass, in which the traffic has a history, is reported beside the first.
"""

import math
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer

from loadtests.report import LoadTestReport
from raydec.core.routing.demand import Demand
from raydec.core.routing.scaling import Scaler, SlidingPeak
from raydec.core.routing.service_rate import ServiceRate
from raydec.core.settings import ServeSettings
from raydec.planner.assumptions import GPUS
from raydec.planner.configs import read_planned_model
from raydec.planner.estimate import LayoutEstimate
from raydec.planner.simulator.acceptance import UniformAcceptance
from raydec.planner.simulator.arrivals import scale_arrivals
from raydec.planner.simulator.experiment import mean_load, size_replica
from raydec.planner.simulator.fleet import FleetSimulator, Scenario
from raydec.planner.simulator.replica import OFF
from raydec.planner.simulator.trace import read_trace

_TP = 4
_UTILISATION_GOAL = 0.8
_BACKLOG_DRAIN_SECONDS = 8.0


class QueueScaler(Scaler):
    """The baseline, which asks for what the queue needs now, whatever a start takes."""

    def __init__(self, max_running: int, hold_seconds: float, goal_seconds: float) -> None:
        super().__init__(max_running, hold_seconds, goal_seconds)
        self._peak = SlidingPeak()

    def decide(
        self, now: float, demand: Demand, rate: ServiceRate | None, cold_start_seconds: float, at_least: int = 0
    ) -> int:
        replicas = demand.num_streams / (_UTILISATION_GOAL * self._max_running)
        if rate:
            backlog_seconds = rate.seconds(demand.prompt_tokens, demand.output_tokens)
            offered_load = rate.seconds(demand.prompt_tokens_per_second, demand.output_tokens_per_second)
            replicas = max(replicas, backlog_seconds / _BACKLOG_DRAIN_SECONDS, offered_load / _UTILISATION_GOAL)
        need = max(min(math.ceil(replicas), demand.num_streams), at_least)
        return self._peak.add(now, need, self._hold_seconds)


def _simulate(scenario: Scenario, scaler_class: type[Scaler], period: float) -> list[dict[str, float]]:
    """Returns the figures of each pass."""
    result = FleetSimulator(scenario, OFF, scaler_class=scaler_class).run()
    times = [time for time, _, _ in result.replicas] + [result.seconds]
    counts = [count for _, count, _ in result.replicas]
    passes = []
    for start, end in ((0, period), (period, 2 * period)):
        requests = [each for each in result.requests if start <= each.arrival.seconds < end]
        waits = [each.first_token_at - each.arrival.seconds for each in requests if each.first_token_at]
        passes.append(
            {
                "refused": len(requests) - len(waits),
                "p99 wait": float(np.percentile(waits, 99)),
                "GPU-hours": _TP * float(np.diff(np.clip(times, start, end)) @ counts) / 3600,
            }
        )
    return passes


def main(
    model: str,
    trace: Path,
    scale: float = 5,
    min_replicas: int = 2,
    max_replicas: int = 16,
    max_queue: int = 1024,
    scale_down_seconds: int = 300,
    first_token_goal_ms: int = 8000,
    cold_start_minutes: list[float] = [2, 20],  # noqa: B006
) -> None:
    """Simulate MODEL, which may be a config.json, on replicas of 4 B200s without speculation."""
    settings = ServeSettings(
        model=model,
        tp=_TP,
        drafter="none",
        max_batch_tokens=4096,
        min_replicas=min_replicas,
        max_replicas=max_replicas,
        max_queue=max_queue,
        scale_down_seconds=scale_down_seconds,
        first_token_goal_ms=first_token_goal_ms,
    )
    once = scale_arrivals(read_trace(trace), scale)
    period = math.ceil(once[-1].seconds)
    arrivals = once + [arrival._replace(seconds=arrival.seconds + period) for arrival in once]
    layout = LayoutEstimate(read_planned_model(settings, GPUS["b200"].draft_layers), GPUS["b200"])
    replica_config, arrivals = size_replica(layout, mean_load(arrivals, layout.model.max_context), arrivals)
    scenario = Scenario(replica_config, settings, arrivals, UniformAcceptance.parse("0", "copied"), 0)

    report = LoadTestReport("autoscaling", f"SIMULATED: {len(once)} requests in {period / 60:.0f} minutes, twice")
    with ProcessPoolExecutor() as pool:
        runs = {
            (minutes, scaler): pool.submit(
                _simulate, replace(scenario, cold_start_seconds=60 * minutes), scaler, period
            )
            for minutes in cold_start_minutes
            for scaler in (QueueScaler, Scaler)
        }
    for minutes in cold_start_minutes:
        passes = zip(
            ("first", "second"), runs[minutes, QueueScaler].result(), runs[minutes, Scaler].result(), strict=True
        )
        for name, baseline, ours in passes:
            for figure, share in (("refused", 0.5), ("p99 wait", 0.5), ("GPU-hours", 1)):
                label = f"{minutes:g} minutes to start, {name} pass, {figure}: the baseline's and ours"
                report.check(label, [baseline[figure], ours[figure]], ours[figure] <= share * baseline[figure])
    report.finish()


if __name__ == "__main__":
    typer.run(main)
