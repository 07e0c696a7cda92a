"""Builds a simulation's report: the JSON that `raydec simulate --json` prints. Its keys are public."""

import itertools
from collections import Counter

import numpy as np

from raydec.planner.report import JsonObject
from raydec.planner.simulator.fleet import Scenario, SimulationResult
from raydec.planner.simulator.replica import Policy

REPORT_VERSION = 1


def policy_name(policy: Policy) -> str:
    return f"depth {policy}" if isinstance(policy, int) else policy


def _first_token_seconds(result: SimulationResult) -> list[float]:
    return [
        request.first_token_at - request.arrival.seconds
        for request in result.requests
        if request.first_token_at is not None
    ]


def _decode_phases(result: SimulationResult) -> list[tuple[int, float]]:
    """Returns (tokens, seconds) after the first token, for each request that had more than one step."""
    phases = []
    for request in result.requests:
        if request.first_token_at is None or request.last_token_at is None:
            continue
        if request.last_token_at > request.first_token_at:
            phases.append((request.arrival.output_tokens - 1, request.last_token_at - request.first_token_at))
    return phases


def stream_speeds(result: SimulationResult) -> list[float]:
    """Returns each request's decode speed, in tokens per second."""
    return [tokens / seconds for tokens, seconds in _decode_phases(result)]


def _mean_decode_speed(result: SimulationResult) -> float | None:
    phases = _decode_phases(result)
    if not phases:
        return None
    return sum(tokens for tokens, _ in phases) / sum(seconds for _, seconds in phases)


def _replica_seconds(result: SimulationResult) -> float:
    """Integrates the number of allocated replicas over the run, including those that are starting or draining."""
    intervals = itertools.pairwise([*result.replicas, (result.seconds, 0, 0)])
    return sum((end - start) * num_allocated for (start, num_allocated, _), (end, _, _) in intervals)


def _percentiles(values: list[float], *percents: int) -> dict[str, float | None]:
    return {f"p{percent}": float(np.percentile(values, percent)) if values else None for percent in percents}


def _policy_summary(result: SimulationResult, gpus_per_replica: int, price: float | None) -> JsonObject:
    gpu_hours = gpus_per_replica * _replica_seconds(result) / 3600
    refusals = Counter(request.refusal for request in result.requests)
    return {
        "policy": result.policy,
        "answered": refusals[None],
        "refused": {code: refusals[code] for code in ("queue_full", "no_replica")},
        "first_token_seconds": _percentiles(_first_token_seconds(result), 50, 90, 99),
        "stream_tokens_per_second": _percentiles(stream_speeds(result), 50, 10, 1),
        "decode_tokens_per_second": _mean_decode_speed(result),
        "acceptance_length": result.speculation.acceptance_length,
        "most_replicas": max(num_allocated for _, num_allocated, _ in result.replicas),
        "seconds": result.seconds,
        "gpu_hours": gpu_hours,
        "cost": None if price is None else price * gpu_hours,
    }


def simulation_report(
    scenario: Scenario, results: list[SimulationResult], num_too_long: int, price: float | None, goal: JsonObject | None
) -> JsonObject:
    """Reports on a scenario, with one result per policy.

    `num_too_long` counts the requests that were left out for their length. `goal` is the outcome of `--goal`.
    """
    layout = scenario.replica_config.layout
    settings = scenario.settings
    return {
        "version": REPORT_VERSION,
        "basis": "simulated",
        "model": settings.model,
        "drafter": settings.drafter,
        "gpu": layout.assumptions.name,
        "tp": layout.settings.tp,
        "pp": layout.settings.pp,
        "max_running": scenario.replica_config.max_running,
        "min_replicas": settings.min_replicas,
        "max_replicas": settings.replica_limit,
        "cold_start_seconds": scenario.cold_start_seconds,
        "acceptance": scenario.acceptance.label,
        "requests": len(scenario.arrivals),
        "too_long": num_too_long,
        "minutes": scenario.arrivals[-1].seconds / 60,
        "goal": goal,
        "policies": [_policy_summary(result, layout.settings.num_ranks, price) for result in results],
        "assumptions": layout.assumptions.numbers(),
    }
