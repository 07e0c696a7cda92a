"""The gate against speculation off and against fixed depths, through HTTP.

Prompts are prefilled before the clock starts: a cost that all settings share would only hide their differences.
"""

from pathlib import Path

import typer

from loadtests.models import GRANITE
from loadtests.report import Report
from loadtests.server import Server
from loadtests.turns import OnStage, Stage
from raydec.bench.report import Cell, summarize, write_chart
from raydec.bench.rounds import Turn, run_rounds
from raydec.bench.workloads import BUILT_IN, MIXED, read_workloads, select


def _judge(report: Report, cells: list[Cell]) -> None:
    groups: dict[tuple[str, int], dict[str, float]] = {}
    for cell in cells:
        groups.setdefault((cell.workload, cell.streams), {})[cell.contender] = cell.total_tokens_per_second
    for (workload, streams), speeds in groups.items():
        where, best = f"{workload} x{streams}", max(speed for name, speed in speeds.items() if "depth" in name)
        report.note(f"{where}, tokens a second", speeds)
        report.at_least(f"{where}, gate to off", speeds["gate"] / speeds["off"], 0.97)
        report.at_least(f"{where}, gate to best fixed", speeds["gate"] / best, 1.05 if workload == MIXED else 0.97)


def main(
    model: str = GRANITE,
    drafter: str = "ngram",
    prompts: Path = BUILT_IN,
    depth: list[int] = [1, 3, 8, 16],  # noqa: B006
    streams: list[int] = [1, 4, 16],  # noqa: B006
    requests: int = 4,
    max_tokens: int = 96,
) -> None:
    """Each cell gets at least REQUESTS prompts, and each setting takes every batch of them in turn."""
    workloads, turns = read_workloads(prompts), list[Turn]()
    report = Report(f"gate-{model.rpartition('/')[2]}", f"measured through HTTP, greedy, up to {max_tokens} tokens")
    with Stage() as stage:
        gated = stage.add(Server(model, drafter=drafter))
        fixed = stage.add(Server(model, drafter=drafter, depth=max(depth)))
        contenders = [
            OnStage("off", stage, gated, True, speculation={"max_depth": 0}),
            OnStage("gate", stage, gated, True),
            *(OnStage(f"depth {each}", stage, fixed, True, speculation={"max_depth": each}) for each in depth),
        ]
        for count in streams:
            turns += run_rounds(contenders, workloads, [count], -(-requests // count), max_tokens)
        if 4 in streams:
            turns += run_rounds(contenders, select(workloads, [MIXED]), [4], requests, max_tokens)
    cells = summarize(turns)
    _judge(report, cells)
    write_chart(cells, f"{model}, drafter {drafter}: measured through HTTP", report.path(".png"))
    report.finish()


if __name__ == "__main__":
    typer.run(main)
