"""Summarises a benchmark's measurements, and writes them as a table, JSON or a chart."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from rich.table import Table
from rich.text import Text

from raydec.bench.rounds import Measurement, RequestTiming

REPORT_VERSION = 1
_TEXT_HEADINGS = ("Workload", "Server")
_NUMBER_HEADINGS = (
    "Streams\nor rate",
    "TTFT ms\np50/90/99",
    "TPOT ms\np50/90/99",
    "Tok/s\nstream",
    "Tok/s\ntotal",
    "Accept\nlength",
)
_TABLE_CAPTION = "TTFT is the time to the first token, and TPOT is the time per output token after it."
_LATENCY_HEADINGS = ("Streams\nor rate", "Gap ms\np50/90/99/max", "Refused", "Req/s\nserved", "Req/s\nin goal")
_LATENCY_CAPTION = "A gap is the time between two chunks of one stream."
_BAR_GROUP_WIDTH = 0.8  # of one workload's bars together, where workloads are 1 apart


@dataclass(frozen=True, kw_only=True)
class LatencyGoal:
    """What one request must keep to, to count as served in time."""

    first_token_seconds: float = math.inf
    seconds_per_token: float = math.inf  # its mean, after the first token
    gap_seconds: float = math.inf  # its longest

    def is_met_by(self, timing: RequestTiming) -> bool:
        decode_seconds = timing.last_token_at - timing.first_token_at
        return (
            timing.first_token_at - timing.sent_at <= self.first_token_seconds
            and decode_seconds / max(timing.output_tokens - 1, 1) <= self.seconds_per_token
            and max(timing.gap_seconds, default=0.0) <= self.gap_seconds
        )


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One contender on one workload at one load, over all rounds. The fields are the JSON report's keys."""

    contender: str
    workload: str
    streams: int  # 0 with a `rate`
    requests: int  # that were answered
    prompt_tokens: int
    tokens: int  # output tokens
    first_token_seconds: dict[str, float]  # percentiles over the requests
    seconds_per_token: dict[str, float]  # percentiles of each request's mean, after its first token
    stream_tokens_per_second: float  # one stream's decode speed, from its first token to its last
    total_tokens_per_second: float  # of all streams together, prefill included
    acceptance_length: float | None  # None if the server doesn't report accepted drafts
    rate: float | None  # of open-loop arrivals, per second
    refused: int
    gap_seconds: dict[str, float]  # percentiles over all gaps, and their `max`
    requests_per_second: float
    goodput: float | None  # the requests per second that met the latency goal, if there is one

    @property
    def load(self) -> str:
        return f"{self.rate:g}/s" if self.rate else str(self.streams)


def percentiles(values: Sequence[float]) -> dict[str, float]:
    """Returns p50, p90 and p99, or an empty dictionary if there are no values."""
    if not values:
        return {}
    return {f"p{percent}": float(np.percentile(values, percent)) for percent in (50, 90, 99)}


def _wall_seconds(measurement: Measurement) -> float:
    timings = measurement.timings
    if not timings:
        return measurement.min_seconds
    seconds = max(timing.last_token_at for timing in timings) - min(timing.sent_at for timing in timings)
    return max(seconds, measurement.min_seconds)


def _cell(measurements: list[Measurement], goal: LatencyGoal | None) -> Cell:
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
    wall_seconds = sum(map(_wall_seconds, measurements))
    gaps = [gap for timing in timings for gap in timing.gap_seconds]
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
        total_tokens_per_second=output_tokens / wall_seconds,
        acceptance_length=decode_tokens / decode_steps if accepted and decode_tokens else None,
        rate=measurements[0].rate,
        refused=sum(measurement.num_refused for measurement in measurements),
        gap_seconds=percentiles(gaps) | {"max": max(gaps)} if gaps else {},
        requests_per_second=len(timings) / wall_seconds,
        goodput=sum(map(goal.is_met_by, timings)) / wall_seconds if goal else None,
    )


def summarize(measurements: Iterable[Measurement], goal: LatencyGoal | None = None) -> list[Cell]:
    """Merges the rounds into one cell for each workload, load and contender, in order of first appearance."""
    groups: defaultdict[tuple[str, int, float | None, str], list[Measurement]] = defaultdict(list)
    for measurement in measurements:
        groups[measurement.workload, measurement.streams, measurement.rate, measurement.contender].append(measurement)
    return [_cell(group, goal) for group in groups.values()]


def _milliseconds(seconds_by_percentile: dict[str, float]) -> str:
    return "/".join(f"{1000 * seconds:.0f}" for seconds in seconds_by_percentile.values())


def _empty_table(title: str, caption: str, number_headings: Sequence[str]) -> Table:
    table = Table(title=Text(title), caption=caption, box=None, pad_edge=False)
    for heading in _TEXT_HEADINGS:
        table.add_column(heading, overflow="fold")
    for heading in number_headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def build_latency_table(cells: list[Cell]) -> Table:
    table = _empty_table("", _LATENCY_CAPTION, _LATENCY_HEADINGS)
    for cell in cells:
        goodput = "-" if cell.goodput is None else f"{cell.goodput:.2f}"
        numbers = (_milliseconds(cell.gap_seconds), str(cell.refused), f"{cell.requests_per_second:.2f}", goodput)
        table.add_row(*map(Text, (cell.workload, cell.contender, cell.load, *numbers)))
    return table


def build_table(cells: list[Cell], method: str) -> Table:
    """Returns a row per cell. `method` says how they were measured, and is the title."""
    table = _empty_table(method, _TABLE_CAPTION, _NUMBER_HEADINGS)
    for cell in cells:
        row = (
            cell.workload,
            cell.contender,
            cell.load,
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
    """Draws a bar chart per load: of the decode speed for one stream, and otherwise of total throughput."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    contenders = list(dict.fromkeys(cell.contender for cell in cells))
    loads = sorted({(cell.streams, cell.rate or 0.0) for cell in cells})
    bar_width = _BAR_GROUP_WIDTH / len(contenders)
    figure = Figure((1.5 + 4.2 * len(loads), 3.8), layout="constrained")
    panels = figure.subplots(1, len(loads), squeeze=False)[0]
    for axes, (streams, rate) in zip(panels, loads, strict=True):
        panel_cells = [cell for cell in cells if (cell.streams, cell.rate or 0.0) == (streams, rate)]
        workloads = list(dict.fromkeys(cell.workload for cell in panel_cells))
        for index, contender in enumerate(contenders):
            bars = [cell for cell in panel_cells if cell.contender == contender]
            xs = [workloads.index(cell.workload) - _BAR_GROUP_WIDTH / 2 + (index + 0.5) * bar_width for cell in bars]
            speeds = [cell.stream_tokens_per_second if streams == 1 else cell.total_tokens_per_second for cell in bars]
            axes.bar(xs, speeds, bar_width, color=f"C{index}")
        axes.set_xticks(range(len(workloads)), workloads, parse_math=False)
        load = f"{rate:g} requests per second" if rate else f"{streams} streams"
        axes.set(title="1 stream" if streams == 1 else f"{load}, in total", ylabel="tokens per second")
    swatches = [Patch(color=f"C{index}") for index in range(len(contenders))]
    for text in figure.legend(swatches, contenders, loc="outside right center").get_texts():
        text.set_parse_math(False)  # a "$" in a name is not TeX
    figure.suptitle(method, parse_math=False, fontsize=10)
    figure.savefig(path, dpi=110)
