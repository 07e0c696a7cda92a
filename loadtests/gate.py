"""The gate against speculation off and against fixed depths.

Prompts are prefilled before the clock starts: a cost that all settings share would only hide their differences.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import typer

from loadtests.models import GRANITE
from loadtests.paired import Paired
from loadtests.report import Report
from loadtests.server import Server
from loadtests.turns import OnStage, Stage
from raydec.bench.report import Cell, summarize, write_chart
from raydec.bench.rounds import Turn
from raydec.bench.workloads import BUILT_IN, MIXED, Chat, Workloads, read_workloads, select

Batch = tuple[str, list[Chat], int]  # a workload, its prompts, and streams at a time


def _judge(report: Report, cells: list[Cell]) -> None:
    groups: dict[tuple[str, int], dict[str, float]] = {}
    for cell in cells:
        groups.setdefault((cell.workload, cell.streams), {})[cell.contender] = cell.total_tokens_per_second
    for (workload, streams), speeds in groups.items():
        where, best = f"{workload} x{streams}", max(speed for name, speed in speeds.items() if "depth" in name)
        report.note(f"{where}, tokens a second", speeds)
        report.at_least(f"{where}, gate to off", speeds["gate"] / speeds["off"], 0.97)
        report.at_least(f"{where}, gate to best fixed", speeds["gate"] / best, 1.05 if workload == MIXED else 0.97)


def _over_http(model: str, drafter: str, depths: list[int], batches: list[Batch], max_tokens: int) -> Iterator[Turn]:
    with Stage() as stage:
        gated = stage.add(Server(model, drafter=drafter))
        fixed = stage.add(Server(model, drafter=drafter, depth=max(depths)))
        contenders = [
            OnStage("off", stage, gated, True, speculation={"max_depth": 0}),
            OnStage("gate", stage, gated, True),
            *(OnStage(f"depth {depth}", stage, fixed, True, speculation={"max_depth": depth}) for depth in depths),
        ]
        for number, (workload, chats, streams) in enumerate(batches):
            for contender in reversed(contenders) if number % 2 else contenders:
                yield Turn(contender.name, workload, streams, contender.run(chats, streams, max_tokens))


def _batches(workloads: Workloads, concurrencies: list[int], requests: int) -> Iterator[Batch]:
    """A cell's streams start together. In mixed traffic, a stream that ends is followed by another."""
    for streams, (name, chats) in itertools.product(concurrencies, workloads.items()):
        for first in range(0, requests, streams):
            yield name, [chats[-1 - index % len(chats)] for index in range(first, first + streams)], streams
    yield MIXED, select(workloads, [MIXED])[MIXED][: 4 * requests], 4


def main(
    model: str = GRANITE,
    drafter: str = "ngram",
    prompts: Path = BUILT_IN,
    depth: list[int] = [1, 3, 8],  # noqa: B006
    streams: list[int] = [1, 4, 16],  # noqa: B006
    requests: int = 4,
    max_tokens: int = 80,
    paired: bool = False,
) -> None:
    """Each cell gets at least REQUESTS prompts. --paired leaves out HTTP, and most of the machine's noise."""
    method = "measured step by step in one process" if paired else "measured through HTTP"
    name = f"gate-{model.rpartition('/')[2]}{'-paired' * paired}"
    report = Report(name, f"{method}, greedy, up to {max_tokens} tokens")
    batches = list(_batches(read_workloads(prompts), streams, requests))
    if paired:
        engines = Paired(model, drafter, {"off": 0, "gate": "auto", **{f"depth {each}": each for each in depth}})
        cells = summarize(turn for batch in batches for turn in engines.run(*batch, max_tokens))
    else:
        cells = summarize(_over_http(model, drafter, depth, batches, max_tokens))
    _judge(report, cells)
    write_chart(cells, f"{model}, drafter {drafter}: {method}", report.path(".png"))
    report.finish()


if __name__ == "__main__":
    typer.run(main)
