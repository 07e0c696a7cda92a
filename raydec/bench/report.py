"""Sums turns up, as a table, JSON and a chart."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from rich.table import Table
from rich.text import Text

from raydec.bench.rounds import Turn

REPORT_VERSION = 1


@dataclass(frozen=True)
class Cell:
    """One contender on one workload at one concurrency, over all rounds."""

    contender: str
    workload: str
    streams: int
    requests: int
    prompt_tokens: int
    tokens: int
    first_token_seconds: dict[str, float]
    seconds_per_token: dict[str, float]  # within an answer
    stream_tokens_per_second: float  # from an answer's first token to its last
    total_tokens_per_second: float  # of all streams, prefill included
    acceptance_length: float | None


def percentiles(values: Sequence[float]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 99) if values}


def _cell(turns: list[Turn]) -> Cell:
    samples = [sample for turn in turns for sample in turn.samples]
    tokens = sum(sample.tokens for sample in samples)
    decodes = [(s.tokens - 1, s.last_token - s.first_token) for s in samples if s.tokens > 1]
    decoded, decoding = sum(count for count, _ in decodes), sum(seconds for _, seconds in decodes)
    wall = sum(max(s.last_token for s in turn.samples) - min(s.sent for s in turn.samples) for turn in turns)
    accepted = [sample.accepted for sample in samples if sample.accepted is not None]
    return Cell(
        turns[0].contender,
        turns[0].workload,
        turns[0].streams,
        len(samples),
        sum(sample.prompt_tokens for sample in samples),
        tokens,
        percentiles([sample.first_token - sample.sent for sample in samples]),
        percentiles([seconds / count for count, seconds in decodes]),
        decoded / decoding if decoding else 0.0,
        tokens / wall,
        decoded / max(decoded - sum(accepted), 1) if accepted and decoded else None,
    )


def summarize(turns: Iterable[Turn]) -> list[Cell]:
    groups: defaultdict[tuple[str, int, str], list[Turn]] = defaultdict(list)
    for turn in turns:
        groups[turn.workload, turn.streams, turn.contender].append(turn)
    return [_cell(group) for group in groups.values()]


def table(cells: list[Cell], method: str) -> Table:
    result = Table(title=Text(method), box=None, pad_edge=False)
    for heading in ("Workload", "Server"):
        result.add_column(heading, overflow="fold")
    headings = (
        "Streams",
        "First ms\np50/90/99",
        "Token ms\np50/90/99",
        "Tok/s\nstream",
        "Tok/s\ntotal",
        "Accept\nlength",
    )
    for heading in headings:
        result.add_column(heading, justify="right", overflow="fold")
    for cell in cells:
        first, each = (
            "/".join(f"{1000 * seconds:.0f}" for seconds in spread.values())
            for spread in (cell.first_token_seconds, cell.seconds_per_token)
        )
        speeds = f"{cell.stream_tokens_per_second:.1f}", f"{cell.total_tokens_per_second:.1f}"
        length = f"{cell.acceptance_length:.2f}" if cell.acceptance_length else "-"
        result.add_row(*map(Text, (cell.workload, cell.contender, str(cell.streams), first, each, *speeds, length)))
    return result


def write_json(cells: list[Cell], method: str, path: Path) -> None:
    report = {"version": REPORT_VERSION, "method": method, "cells": [asdict(cell) for cell in cells]}
    path.write_text(json.dumps(report, indent=1) + "\n")


def write_chart(cells: list[Cell], method: str, path: Path) -> None:
    """A panel for each concurrency: a stream's speed where there is one, and the total where there are more."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    contenders = list(dict.fromkeys(cell.contender for cell in cells))
    concurrencies = sorted({cell.streams for cell in cells})
    figure = Figure((1.5 + 4.2 * len(concurrencies), 3.8), layout="constrained")
    for axes, streams in zip(figure.subplots(1, len(concurrencies), squeeze=False)[0], concurrencies, strict=True):
        shown = [cell for cell in cells if cell.streams == streams]
        workloads, width = list(dict.fromkeys(cell.workload for cell in shown)), 0.8 / len(contenders)
        for place, name in enumerate(contenders):
            own = [cell for cell in shown if cell.contender == name]
            places = [workloads.index(cell.workload) - 0.4 + (place + 0.5) * width for cell in own]
            speeds = [c.stream_tokens_per_second if streams == 1 else c.total_tokens_per_second for c in own]
            axes.bar(places, speeds, width, color=f"C{place}")
        axes.set_xticks(range(len(workloads)), workloads, parse_math=False)
        axes.set(title="1 stream" if streams == 1 else f"{streams} streams, in total", ylabel="tokens a second")
    swatches = [Patch(color=f"C{place}") for place in range(len(contenders))]
    for text in figure.legend(swatches, contenders, loc="outside right center").get_texts():
        text.set_parse_math(False)
    figure.suptitle(method, parse_math=False, fontsize=10)
    figure.savefig(path, dpi=110)
