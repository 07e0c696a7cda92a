"""Times a warm `raydec serve` of granite, by phase: `python -m loadtests.start [OTHER_CHECKOUT]`.

A start lasts from launch until a first request has been answered. Given another checkout, it starts the two in turn.
"""

import json
import time
import urllib.request
from collections import defaultdict
from contextlib import chdir, suppress
from pathlib import Path
from statistics import median
from typing import Annotated

import psutil
import typer

from loadtests.models import GRANITE
from loadtests.report import LoadTestReport
from loadtests.server import Server, wait_for

_THIS_CHECKOUT = Path(__file__).absolute().parents[1]
_ANSWER_TOKENS = 16
_MAX_FIRST_ANSWER_RATIO = 1.5  # of the second answer's time; above it, the server has left work for its first request
# For each process, a part of its command line or of the title that Ray gives it. The first that matches counts.
_PROCESS_MARKS = {
    "raylet": "raylet/raylet",
    "gcs": "gcs_server",
    "controller": "ServeController",
    "proxy": "ProxyActor",
    "router": ":Router",
    "replica": ":Replica",
    "rank": "ray::Rank",
    "drafter": "ray::Drafter",
    "fork server": "fork_server",
    "command": "raydec serve",
}

Timings = dict[str, dict[str, float]]  # seconds, by table and row


def _server_of(checkout: Path) -> Server:
    return Server(GRANITE, environment={"PYTHONPATH": f"{checkout}:{checkout / 'kernels'}"})


def _answer_seconds(server: Server, question: str) -> float:
    """The empty system message replaces granite's long default, which the prefix cache would spare a later request."""
    messages = [{"role": "system", "content": ""}, {"role": "user", "content": question}]
    body = {"model": server.model, "messages": messages, "temperature": 0}
    request = urllib.request.Request(
        f"{server.url}/v1/chat/completions",
        json.dumps(body | {"max_tokens": _ANSWER_TOKENS}).encode(),
        {"Content-Type": "application/json"},
    )
    started_at = time.monotonic()
    with urllib.request.urlopen(request) as response:
        assert json.load(response)["usage"]["completion_tokens"] == _ANSWER_TOKENS
    return time.monotonic() - started_at


def _process_timings(server: Server) -> Timings:
    """Returns when each process was created, counted from launch, and the CPU time that it has used."""
    processes = server.processes()
    created_at: dict[str, float] = {}
    cpu_seconds = defaultdict[str, float](float)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            command_line = " ".join(process.cmdline())
            name = next((name for name, mark in _PROCESS_MARKS.items() if mark in command_line), "other")
            times = process.cpu_times()
            cpu_seconds[name] += times.user + times.system + times.children_user + times.children_system
            created_at.setdefault(name, process.create_time() - processes[0].create_time())
    created_at.pop("other", None)
    return {
        "process created at": dict(sorted(created_at.items(), key=lambda item: item[1])),
        "CPU until healthy": {**cpu_seconds, "all": sum(cpu_seconds.values())},
    }


def _time_one_start(checkout: Path) -> Timings:
    with chdir(checkout), _server_of(checkout) as server:  # Ray's workers import from the working directory first
        timings = _process_timings(server)
        first = _answer_seconds(server, "Explain how a lighthouse works.")
        second = _answer_seconds(server, "Describe how a windmill works.")
        ready = wait_for(lambda: server.events("replica_ready"), "the replica's log line")[0]
    phases = {key.removesuffix("_seconds"): value for key, value in ready.items() if key.endswith("_seconds")}
    return timings | {
        "wall": {"before the replica": server.start_seconds - sum(phases.values())} | phases,
        "answers": {"first": first, "second": second},
        "start": {"healthy": server.start_seconds, "answered": server.start_seconds + first},
    }


def _medians(runs: list[Timings]) -> Timings:
    return {
        table: {row: median(run[table].get(row, 0.0) for run in runs) for row in rows}
        for table, rows in runs[0].items()
    }


def main(
    other: Annotated[Path | None, typer.Argument(exists=True, file_okay=False, help="A checkout to compare.")] = None,
    runs: Annotated[int, typer.Option(min=1, help="The number of timed starts of each checkout.")] = 3,
    warm_up: Annotated[bool, typer.Option(help="Start each checkout once first, to fill the caches.")] = True,
) -> None:
    """Time a warm start of granite."""
    checkouts = {"this": _THIS_CHECKOUT} | ({"other": other.absolute()} if other else {})
    report = LoadTestReport("start", f"{GRANITE}; medians of {runs} starts of each checkout in turn, in seconds")
    if warm_up:
        for checkout in checkouts.values():
            _time_one_start(checkout)
    rounds = [{name: _time_one_start(checkout) for name, checkout in checkouts.items()} for _ in range(runs)]

    medians = {name: _medians([each[name] for each in rounds]) for name in checkouts}
    for name, timings in medians.items():
        for table, rows in timings.items():
            report.note(f"{name}: {table}", rows)
        report.note(f"{name}: each start", [each[name]["start"]["answered"] for each in rounds])
    answers = medians["this"]["answers"]
    report.at_most(
        "first answer's time over the second's", answers["first"] / answers["second"], _MAX_FIRST_ANSWER_RATIO
    )
    if other:
        ratio = medians["this"]["start"]["answered"] / medians["other"]["start"]["answered"]
        report.note("this checkout's start over the other's", ratio)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
