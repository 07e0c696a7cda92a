"""Formats a simulation's report as the text and tables that `raydec simulate` prints."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from raydec.planner.formatting import assumptions_table, format_value, titled_table
from raydec.planner.planned_model import describe_drafter
from raydec.planner.report import JsonObject
from raydec.planner.simulator.experiment import MAX_LATE_FRACTION
from raydec.planner.simulator.report import policy_name


def simulation_title(report: JsonObject) -> str:
    return f"SIMULATED, not measured: {report['model']} on {report['gpu']}, tp {report['tp']}, pp {report['pp']}"


def _goal_line(report: JsonObject) -> str:
    goal = report["goal"]
    wanted = f"{1 - MAX_LATE_FRACTION:.0%} of first tokens within {goal['seconds']:g} s"
    if goal["met"]:
        outcome = f"met by --min-replicas {report['min_replicas']} --max-replicas {report['max_replicas']}"
    else:
        outcome = f"MISSED even by --max-replicas {report['max_replicas']}."
    return f"Goal, {wanted} with policy {policy_name(goal['policy'])}: {outcome}"


def _summary_lines(report: JsonObject) -> Iterator[str]:
    fleet = f"{report['min_replicas']} to {report['max_replicas']} replicas"
    yield f"{report['requests']:,} requests in {format_value(report['minutes'])} minutes, on {fleet}."
    if report["too_long"]:
        yield f"{report['too_long']:,} more were left out, since their prompts are longer than the context."
    yield f"A replica runs up to {report['max_running']} streams, and starts in {report['cold_start_seconds']:g} s."
    yield f"With {describe_drafter(report['drafter'])}, and acceptance {report['acceptance']}."
    if report["goal"]:
        yield _goal_line(report)


def _policy_row(summary: JsonObject) -> dict[str, object]:
    """Returns one policy's cells, by column heading."""
    row = {
        "Policy": policy_name(summary["policy"]),
        "First token, s\np50/90/99": "/".join(map(format_value, summary["first_token_seconds"].values())),
        "Tok/s per stream\np50/10/1": "/".join(map(format_value, summary["stream_tokens_per_second"].values())),
        "Accept\nlength": summary["acceptance_length"],
        "Refused": sum(summary["refused"].values()),
        "Peak\nreplicas": summary["most_replicas"],
        "GPU-\nhours": summary["gpu_hours"],
    }
    if summary["cost"] is not None:
        row["Cost"] = summary["cost"]
    return row


def _policies_table(report: JsonObject) -> Group:
    rows = [_policy_row(summary) for summary in report["policies"]]
    return titled_table("By speculation policy, simulated", rows[0].keys(), [row.values() for row in rows])


def simulation_tables(report: JsonObject) -> Iterator[RenderableType]:
    """Yields what `raydec simulate` prints, in order, given the result of `simulation_report`."""
    yield Text(simulation_title(report), "bold")
    yield from map(Text, _summary_lines(report))
    yield _policies_table(report)
    yield assumptions_table(report["assumptions"])
