"""Summarises a benchmark's measurements, and writes them as a table, JSON or a chart."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from rich.table import Table
from rich.text import Text

from raydec.bench.rounds import Measurement

REPORT_VERSION = 1
_TEXT_HEADINGS = ("Workload", "Server")
_NUMBER_HEADINGS = (
    "Streams",
    "TTFT ms\np50/90/99",
    "TPOT ms\np50/90/99",
    "Tok/s\nstream",
    "Tok/s\ntotal",
    "Accept\nlength",
)
_TABLE_CAPTION = "TTFT is the time to the first token, and TPOT is the time per output token after it."
_BAR_GROUP_WIDTH = 0.8  # of one workload's bars together, where workloads are 1 apart


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One contender on one workload at one concurrency, over all rounds. The fields are the JSON report's keys."""

    contender: str
    workload: str
    streams: int
    requests: int
    prompt_tokens: int
    tokens: int  # output tokens
    first_token_seconds: dict[str, float]  # percentiles over the requests
    seconds_per_token: dict[str, float]  # percentiles of each request's mean, after its first token
    stream_tokens_per_second: float  # one stream's decode speed, from its first token to its last
    total_tokens_per_second: float  # of all streams together, prefill included
    acceptance_length: float | None  # None if the server doesn't report accepted drafts


def percentiles(values: Sequence[float]) -> dict[str, float]:
    """Returns p50, p90 and p99, or an empty dictionary if there are no values."""
    if not values:
        return {}
    return {f"p{percent}": float(np.percentile(values, percent)) for percent in (50, 90, 99)}


def _wall_seconds(measurement: Measurement) -> float:
    timings = measurement.timings
    return max(timing.last_token_at for timing in timings) - min(timing.sent_at for timing in timings)


def _cell(measurements: list[Measurement]) -> Cell:
    timings = [timing for measurement in measurements for timing in measurement.timings]
    output_tokens = sum(timing.output_tokens for timing in timings)
    decode_phases = [
        (timing.output_tokens - 1, timing.last_token_at - timing.first_token_at)
        for timing in timings
        if timing.output_tokens > 1
    ]
    decode_tokens = sum(tokens for tokens, _ in decode_phases)
    decode_seconds = sum(seconds for _, seconds in decode_phases)
    accepted = [timing.accepted_tokens for timing in timings if timing.accepted_tokens is not None]
    decode_steps = max(decode_tokens - sum(accepted), 1)  # each step gives exactly one token that wasn't drafted
    return Cell(
        contender=measurements[0].contender,
        workload=measurements[0].workload,
        streams=measurements[0].streams,
        requests=len(timings),
        prompt_tokens=sum(timing.prompt_tokens for timing in timings),
        tokens=output_tokens,
        first_token_seconds=percentiles([timing.first_token_at - timing.sent_at for timing in timings]),
        seconds_per_token=percentiles([seconds / tokens for tokens, seconds in decode_phases]),
        stream_tokens_per_second=decode_tokens / decode_seconds if decode_seconds else 0.0,
        total_tokens_per_second=output_tokens / sum(map(_wall_seconds, measurements)),
        acceptance_length=decode_tokens / decode_steps if accepted and decode_tokens else None,
    )


def summarize(measurements: Iterable[Measurement]) -> list[Cell]:
    """Merges the rounds into one cell for each workload, concurrency and contender, in order of first appearance."""
    groups: defaultdict[tuple[str, int, str], list[Measurement]] = defaultdict(list)
    for measurement in measurements:
        groups[measurement.workload, measurement.streams, measurement.contender].append(measurement)
    return [_cell(group) for group in groups.values()]


def _milliseconds(seconds_by_percentile: dict[str, float]) -> str:
    return "/".join(f"{1000 * seconds:.0f}" for seconds in seconds_by_percentile.values())


def build_table(cells: list[Cell], method: str) -> Table:
    """Returns a row per cell. `method` says how they were measured, and is the title."""
    table = Table(title=Text(method), caption=_TABLE_CAPTION, box=None, pad_edge=False)
    for heading in _TEXT_HEADINGS:
        table.add_column(heading, overflow="fold")
    for heading in _NUMBER_HEADINGS:
        table.add_column(heading, justify="right", overflow="fold")
    for cell in cells:
        row = (
            cell.workload,
            cell.contender,
            str(cell.streams),
            _milliseconds(cell.first_token_seconds),
            _milliseconds(cell.seconds_per_token),
            f"{cell.stream_tokens_per_second:.1f}",
            f"{cell.total_tokens_per_second:.1f}",
            f"{cell.acceptance_length:.2f}" if cell.acceptance_length else "-",
        )
        table.add_row(*map(Text, row))
    return table


def write_json(cells: list[Cell], method: str, path: Path) -> None:
    report = {"version": REPORT_VERSION, "method": method, "cells": [asdict(cell) for cell in cells]}
    path.write_text(json.dumps(report, indent=1) + "\n")


def write_chart(cells: list[Cell], method: str, path: Path) -> None:
    """Draws a bar chart per concurrency: of the decode speed for one stream, and of total throughput for more."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    contenders = list(dict.fromkeys(cell.contender for cell in cells))
    concurrencies = sorted({cell.streams for cell in cells})
    bar_width = _BAR_GROUP_WIDTH / len(contenders)
    figure = Figure((1.5 + 4.2 * len(concurrencies), 3.8), layout="constrained")
    panels = figure.subplots(1, len(concurrencies), squeeze=False)[0]
    for axes, streams in zip(panels, concurrencies, strict=True):
        panel_cells = [cell for cell in cells if cell.streams == streams]
        workloads = list(dict.fromkeys(cell.workload for cell in panel_cells))
        for index, contender in enumerate(contenders):
            bars = [cell for cell in panel_cells if cell.contender == contender]
            xs = [workloads.index(cell.workload) - _BAR_GROUP_WIDTH / 2 + (index + 0.5) * bar_width for cell in bars]
            speeds = [cell.stream_tokens_per_second if streams == 1 else cell.total_tokens_per_second for cell in bars]
            axes.bar(xs, speeds, bar_width, color=f"C{index}")
        axes.set_xticks(range(len(workloads)), workloads, parse_math=False)
        axes.set(title="1 stream" if streams == 1 else f"{streams} streams, in total", ylabel="tokens per second")
    swatches = [Patch(color=f"C{index}") for index in range(len(contenders))]
    for text in figure.legend(swatches, contenders, loc="outside right center").get_texts():
        text.set_parse_math(False)  # a "$" in a name is not TeX
    figure.suptitle(method, parse_math=False, fontsize=10)
    figure.savefig(path, dpi=110)
