"""Sizes a replica for some traffic, simulates it under each policy, and searches for the replicas that it needs."""

import signal
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from statistics import fmean

from raydec.core.errors import SetupError
from raydec.engine.startup.machine import usable_cores
from raydec.planner.estimate import DEFAULT_LOAD, LayoutEstimate, SteadyLoad
from raydec.planner.simulator.arrivals import Arrival
from raydec.planner.simulator.fleet import FleetSimulator, Scenario, SimulationResult
from raydec.planner.simulator.replica import Policy, ReplicaConfig

MAX_LATE_FRACTION = 0.01  # a latency goal applies to the 99th percentile
MIN_REQUESTS_FOR_PROCESSES = 2000  # a shorter simulation doesn't repay starting a process per policy

ProgressCallback = Callable[[float], None]  # takes the fraction that is done


def mean_load(arrivals: list[Arrival], max_context: int) -> SteadyLoad:
    """Returns a load of one stream with the mean request's length, for choosing a layout."""
    mean_tokens = round(fmean(arrival.prompt_tokens + arrival.output_tokens for arrival in arrivals))
    return DEFAULT_LOAD._replace(context=min(mean_tokens, max_context))


def size_replica(
    layout: LayoutEstimate, load: SteadyLoad, arrivals: list[Arrival]
) -> tuple[ReplicaConfig, list[Arrival]]:
    """Returns a replica's configuration for this load, and the arrivals whose prompts fit its context.

    Their outputs are truncated at the end of the context, as a server would truncate them.
    """
    if not layout.fits(load):
        missing_gb = layout.memory.missing_bytes(1, load.context) / 1e9
        cause = f"a device is {missing_gb:.3g} GB short" if missing_gb else "kv_cache_tokens is too low"
        raise SetupError(f"the mean request, of {load.context} tokens, doesn't fit: {cause}; see `raydec plan`")
    max_running = layout.max_running(load.context)
    max_context = layout.max_context(load.context)
    fitting = [
        Arrival(arrival.seconds, arrival.prompt_tokens, min(arrival.output_tokens, max_context - arrival.prompt_tokens))
        for arrival in arrivals
        if arrival.prompt_tokens < max_context
    ]
    if not fitting:
        raise SetupError(f"no prompt leaves room for any output in a context of {max_context} tokens")
    # Every simulated page costs real memory, so the cache is capped at twice what this traffic could ever fill.
    longest_request = max(arrival.prompt_tokens + arrival.output_tokens for arrival in fitting)
    max_useful_tokens = 2 * max_running * (longest_request + layout.settings.max_batch_tokens)
    cache_tokens = min(layout.cache_tokens(load.context), max_useful_tokens)
    return ReplicaConfig(layout, max_running, cache_tokens), fitting


def with_replica_range(scenario: Scenario, min_replicas: int, max_replicas: int) -> Scenario:
    return replace(scenario, settings=replace(scenario.settings, min_replicas=min_replicas, max_replicas=max_replicas))


def _simulate(scenario: Scenario, policy: Policy, progress: ProgressCallback) -> SimulationResult:
    return FleetSimulator(scenario, policy).run(progress=progress)


def simulate_policies(scenario: Scenario, policies: Mapping[Policy, ProgressCallback]) -> list[SimulationResult]:
    """Simulates the scenario under each policy, and reports progress to its callback. Long runs go in parallel."""
    num_workers = min(len(policies), usable_cores())
    if num_workers == 1 or len(scenario.arrivals) < MIN_REQUESTS_FOR_PROCESSES:
        return [_simulate(scenario, policy, progress) for policy, progress in policies.items()]
    ignore_ctrl_c = (signal.SIGINT, signal.SIG_IGN)  # the parent handles it, and ends the workers
    with get_context("spawn").Pool(num_workers, initializer=signal.signal, initargs=ignore_ctrl_c) as pool:
        return pool.starmap(partial(_simulate, scenario), policies.items(), chunksize=1)


def find_replica_range(
    scenario: Scenario, policy: Policy, goal_seconds: float, say: Callable[[str], None]
) -> tuple[int, int] | None:
    """Finds the lowest (min_replicas, max_replicas) that meets a goal for the time to first token.

    The maximum is the smallest fixed fleet that meets the goal. The minimum is the lowest from which autoscaling up
    to that maximum still meets it. The searches assume that more replicas never hurt. Returns None if even the
    scenario's replica limit misses the goal.
    """
    max_late = MAX_LATE_FRACTION * len(scenario.arrivals)

    def meets_goal(min_replicas: int, max_replicas: int) -> bool:
        simulator = FleetSimulator(with_replica_range(scenario, min_replicas, max_replicas), policy, goal_seconds)
        met = simulator.run(max_late).num_late <= max_late
        say(f"{min_replicas} to {max_replicas} replicas: {'met' if met else 'missed'}")
        return met

    # Double the fleet until it is large enough. Starting small is cheap, since a run that misses stops early.
    limit = scenario.settings.replica_limit
    too_few = 0
    enough = min(1, limit)
    while not meets_goal(enough, enough):
        if enough == limit:
            return None
        too_few = enough
        enough = min(2 * enough, limit)
    max_replicas = bisect_left(range(enough), True, lo=too_few + 1, key=lambda count: meets_goal(count, count))
    min_replicas = bisect_left(range(max_replicas), True, key=lambda count: meets_goal(count, max_replicas))
    return min_replicas, max_replicas
