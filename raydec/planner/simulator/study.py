"""Sets a scenario up, plays it under each policy, and finds the replicas that it needs."""

import signal
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from statistics import fmean

from raydec.core.errors import SetupError
from raydec.engine.startup.machine import usable_cores
from raydec.planner.estimate import DEFAULT_LOAD, LayoutEstimate, Load
from raydec.planner.simulator.arrivals import Arrival
from raydec.planner.simulator.fleet import FleetSimulator, Scenario, SimulationResult
from raydec.planner.simulator.replica import Policy, ReplicaConfig

LATE_SHARE = 0.01  # a goal is for the 99th percentile
WORTH_PROCESSES = 2000  # requests


def typical_load(arrivals: list[Arrival], longest: int) -> Load:
    return DEFAULT_LOAD._replace(context=min(round(fmean(a.prompt + a.output for a in arrivals)), longest))


def design_for(layout: LayoutEstimate, load: Load, arrivals: list[Arrival]) -> tuple[ReplicaConfig, list[Arrival]]:
    """Also gives the arrivals that its context can take, with answers cut to fit as a server cuts them."""
    if not layout.holds(load):
        short = layout.memory.shortfall(1, load.context) / 1e9
        cause = f"a device is {short:.3g} GB short" if short else "kv_cache_tokens is too low"
        raise SetupError(f"the mean request, of {load.context} tokens, doesn't fit: {cause}; see `raydec plan`")
    streams, longest = layout.running(load.context), layout.longest_context(load.context)
    fitting = [a._replace(output=min(a.output, longest - a.prompt)) for a in arrivals if a.prompt < longest]
    if not fitting:
        raise SetupError(f"no prompt leaves room for an answer in a context of {longest} tokens")
    # A cache of more than could ever be held would only cost the simulator memory.
    usable = 2 * streams * (max(a.prompt + a.output for a in fitting) + layout.settings.max_batch_tokens)
    return ReplicaConfig(layout, streams, min(layout.cache_tokens(load.context), usable)), fitting


def with_replicas(scenario: Scenario, fewest: int, most: int) -> Scenario:
    return replace(scenario, settings=replace(scenario.settings, min_replicas=fewest, max_replicas=most))


def _play(scenario: Scenario, policy: Policy, progress: Callable[[float], None]) -> SimulationResult:
    return FleetSimulator(scenario, policy).play(progress=progress)


def play_each(scenario: Scenario, policies: Mapping[Policy, Callable[[float], None]]) -> list[SimulationResult]:
    """Each policy comes with what shows its progress. Long runs get a process each."""
    play, workers = partial(_play, scenario), min(len(policies), usable_cores())
    if workers == 1 or len(scenario.arrivals) < WORTH_PROCESSES:
        return list(map(play, policies, policies.values()))
    with get_context("spawn").Pool(workers, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        return pool.starmap(play, policies.items(), 1)


def find_range(scenario: Scenario, policy: Policy, goal: float, say: Callable[[str], None]) -> tuple[int, int] | None:
    """The smallest fixed fleet that meets the goal, and the lowest floor from which scaling up to it still does.

    The searches take it that more replicas never hurt.
    """
    allowed = LATE_SHARE * len(scenario.arrivals)

    def meets(fewest: int, most: int) -> bool:
        met = FleetSimulator(with_replicas(scenario, fewest, most), policy, goal).play(allowed).late <= allowed
        say(f"{fewest} to {most} replicas: {'met' if met else 'missed'}")
        return met

    missed, limit = 0, scenario.settings.replica_limit
    while not meets(size := min(max(2 * missed, 1), limit), size):  # from below, since a miss ends early
        if (missed := size) == limit:
            return None
    most = bisect_left(range(size), True, missed + 1, key=lambda count: meets(count, count))
    return bisect_left(range(most), True, key=lambda floor: meets(floor, most)), most
