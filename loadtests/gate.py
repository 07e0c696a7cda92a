"""Compares the adaptive gate with speculation off, and with fixed draft depths.

Prompts are prefilled before timing starts, since a cost that all settings share would hide their differences.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import typer

from loadtests.models import GRANITE
from loadtests.paired import PairedEngines
from loadtests.report import LoadTestReport
from loadtests.server import Server
from loadtests.time_sharing import TimeSharedContender, TimeSharedServers
from raydec.bench.report import Cell, summarize, write_chart
from raydec.bench.rounds import Measurement
from raydec.bench.workloads import BUILT_IN_PROMPTS, MIXED, Chat, Workloads, read_workloads, select_workloads

_MIN_RATIO = 0.97  # of the gate's throughput to that of off and of the best fixed depth, allowing for noise
_MIN_MIXED_RATIO = 1.05  # on mixed traffic, no fixed depth suits every request, so the gate must beat them all
_MIXED_STREAMS = 4


class _PromptGroup(NamedTuple):
    """Prompts that every contender runs in one measurement, `streams` at a time."""

    workload: str
    chats: list[Chat]
    streams: int


def _check_targets(report: LoadTestReport, cells: list[Cell]) -> None:
    throughputs: dict[tuple[str, int], dict[str, float]] = {}
    for cell in cells:
        throughputs.setdefault((cell.workload, cell.streams), {})[cell.contender] = cell.total_tokens_per_second
    for (workload, streams), speeds in throughputs.items():
        label = f"{workload} x{streams}"
        best_fixed = max(speed for name, speed in speeds.items() if "depth" in name)
        report.note(f"{label}, tokens a second", speeds)
        report.at_least(f"{label}, gate to off", speeds["gate"] / speeds["off"], _MIN_RATIO)
        min_ratio = _MIN_MIXED_RATIO if workload == MIXED else _MIN_RATIO
        report.at_least(f"{label}, gate to best fixed", speeds["gate"] / best_fixed, min_ratio)


def _measure_over_http(
    model: str, drafter: str, depths: list[int], groups: list[_PromptGroup], max_tokens: int
) -> Iterator[Measurement]:
    with TimeSharedServers() as servers:
        gated = servers.start(Server(model, drafter=drafter))
        fixed = servers.start(Server(model, drafter=drafter, depth=max(depths)))
        contenders = [
            TimeSharedContender("off", servers, gated, prefilled=True, speculation={"max_depth": 0}),
            TimeSharedContender("gate", servers, gated, prefilled=True),
        ]
        for depth in depths:
            cap = {"max_depth": depth}
            contenders.append(TimeSharedContender(f"depth {depth}", servers, fixed, prefilled=True, speculation=cap))
        for index, (workload, chats, streams) in enumerate(groups):
            for contender in reversed(contenders) if index % 2 else contenders:
                yield Measurement(contender.name, workload, streams, contender.run(chats, streams, max_tokens))


def _prompt_groups(workloads: Workloads, concurrencies: list[int], requests: int) -> Iterator[_PromptGroup]:
    """In a single workload, a group's requests start together. In mixed traffic, a new one starts as each ends."""
    for streams, (name, chats) in itertools.product(concurrencies, workloads.items()):
        for first in range(0, requests, streams):
            from_the_end = [chats[-1 - index % len(chats)] for index in range(first, first + streams)]
            yield _PromptGroup(name, from_the_end, streams)
    yield _PromptGroup(MIXED, select_workloads(workloads, [MIXED])[MIXED][: _MIXED_STREAMS * requests], _MIXED_STREAMS)


def main(
    model: str = GRANITE,
    drafter: str = "ngram",
    prompts: Path = BUILT_IN_PROMPTS,
    depth: list[int] = [1, 3, 8],  # noqa: B006
    streams: list[int] = [1, 4, 16],  # noqa: B006
    requests: int = 4,
    max_tokens: int = 80,
    paired: bool = False,
) -> None:
    """Compare the gate with off and with each --depth, on at least --requests prompts per workload and --streams.

    --paired runs the engines in this process instead of through HTTP, which removes most of the machine's noise.
    """
    method = "measured step by step in one process" if paired else "measured through HTTP"
    name = f"gate-{model.rpartition('/')[2]}{'-paired' if paired else ''}"
    report = LoadTestReport(name, f"{method}, greedy, up to {max_tokens} tokens")
    groups = list(_prompt_groups(read_workloads(prompts), streams, requests))
    if paired:
        engines = PairedEngines(model, drafter, {"off": 0, "gate": "auto", **{f"depth {each}": each for each in depth}})
        cells = summarize(measurement for group in groups for measurement in engines.run(*group, max_tokens))
    else:
        cells = summarize(_measure_over_http(model, drafter, depth, groups, max_tokens))
    _check_targets(report, cells)
    write_chart(cells, f"{model}, drafter {drafter}: {method}", report.path(".png"))
    report.finish()


if __name__ == "__main__":
    typer.run(main)
