"""A simulation as plain values, and as tables."""

import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from raydec.planner.assumptions import FIGURES
from raydec.planner.planned_model import describe_drafter
from raydec.planner.report import Values
from raydec.planner.simulator.fleet import Scenario, SimulationResult
from raydec.planner.simulator.replica import Policy
from raydec.planner.simulator.study import LATE_SHARE
from raydec.planner.tables import assumption_table, section, shown

REPORT_VERSION = 1


def policy_name(policy: Policy) -> str:
    return f"depth {policy}" if isinstance(policy, int) else policy


def first_token_seconds(run: SimulationResult) -> list[float]:
    return [a.first_token - a.arrival.seconds for a in run.answers if a.first_token is not None]


def _decodes(run: SimulationResult) -> list[tuple[int, float]]:
    """Each answer's tokens and seconds after its first token."""
    return [
        (a.arrival.output - 1, a.last_token - a.first_token)
        for a in run.answers
        if a.first_token is not None and a.last_token is not None and a.last_token > a.first_token
    ]


def stream_speeds(run: SimulationResult) -> list[float]:
    return [tokens / seconds for tokens, seconds in _decodes(run)]


def _percentiles(values: list[float], *ranks: int) -> dict[str, float | None]:
    return {f"p{rank}": float(np.percentile(values, rank)) if values else None for rank in ranks}


def summarize(run: SimulationResult, gpus_a_replica: int, price: float | None) -> Values:
    changes = itertools.pairwise([*run.replicas, (run.seconds, 0, 0)])
    hours = gpus_a_replica * sum((later[0] - when) * held for (when, held, _), later in changes) / 3600
    refusals, decodes = Counter(a.refusal for a in run.answers), _decodes(run)
    return {
        "policy": run.policy,
        "answered": refusals[None],
        "refused": {code: refusals[code] for code in ("queue_full", "no_replica")},
        "first_token_seconds": _percentiles(first_token_seconds(run), 50, 90, 99),
        "stream_tokens_per_second": _percentiles(stream_speeds(run), 50, 10, 1),
        "decode_tokens_per_second": sum(n for n, _ in decodes) / sum(s for _, s in decodes) if decodes else None,
        "acceptance_length": run.speculation.acceptance_length,
        "most_replicas": max(held for _, held, _ in run.replicas),
        "seconds": run.seconds,
        "gpu_hours": hours,
        "cost": None if price is None else price * hours,
    }


def simulation_report(
    scenario: Scenario, runs: list[SimulationResult], too_long: int, price: float | None, goal: Values | None
) -> Values:
    layout, settings = scenario.design.layout, scenario.settings
    return {
        "version": REPORT_VERSION,
        "basis": "simulated",
        "model": settings.model,
        "drafter": settings.drafter,
        "gpu": layout.assumed.name,
        "tp": layout.settings.tp,
        "pp": layout.settings.pp,
        "max_running": scenario.design.max_running,
        "min_replicas": settings.min_replicas,
        "max_replicas": settings.replica_limit,
        "cold_start_seconds": scenario.cold_start,
        "acceptance": scenario.acceptance.label,
        "requests": len(scenario.arrivals),
        "too_long": too_long,
        "minutes": scenario.arrivals[-1].seconds / 60,
        "goal": goal,
        "policies": [summarize(run, layout.settings.ranks, price) for run in runs],
        "assumptions": {name: getattr(layout.assumed, name) for name in FIGURES},
    }


def title(report: Values) -> str:
    return f"SIMULATED, not measured: {report['model']} on {report['gpu']}, tp {report['tp']}, pp {report['pp']}"


def _summary(report: Values) -> Iterator[str]:
    fleet = f"{report['min_replicas']} to {report['max_replicas']} replicas"
    yield f"{report['requests']:,} requests in {shown(report['minutes'])} minutes, on {fleet}."
    if report["too_long"]:
        yield f"{report['too_long']:,} more were left out, since their prompts are longer than the context."
    yield f"A replica runs {report['max_running']} streams, and takes {report['cold_start_seconds']:g} s to start."
    yield f"With {describe_drafter(report['drafter'])}, and acceptance {report['acceptance']}."
    if goal := report["goal"]:
        wanted = (
            f"{1 - LATE_SHARE:.0%} of first tokens within {goal['seconds']:g} s under {policy_name(goal['policy'])}"
        )
        flags = f"--min-replicas {report['min_replicas']} --max-replicas {report['max_replicas']}"
        yield f"Goal, {wanted}: " + (
            f"met by {flags}" if goal["met"] else f"MISSED even by --max-replicas {report['max_replicas']}."
        )


def simulation_tables(report: Values) -> Iterator[RenderableType]:
    yield Text(title(report), "bold")
    yield from map(Text, _summary(report))
    priced = report["policies"][0]["cost"] is not None
    headings = ("Policy", "First token, s\np50/90/99", "Tok/s a stream\np50/10/1", "Accept\nlength", "Refused")
    rows = (
        [
            policy_name(row["policy"]),
            *("/".join(map(shown, row[key].values())) for key in ("first_token_seconds", "stream_tokens_per_second")),
            row["acceptance_length"],
            sum(row["refused"].values()),
            *(row[key] for key in ("most_replicas", "gpu_hours", *["cost"] * priced)),
        ]
        for row in report["policies"]
    )
    yield section("By gating policy, simulated", [*headings, "Most\nreplicas", "GPU-\nhours", *["Cost"] * priced], rows)
    yield assumption_table(report["assumptions"])
