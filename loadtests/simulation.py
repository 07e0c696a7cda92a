"""Compares `raydec simulate` with a real burst of the same requests on this machine.

The simulator is told nothing of the burst's outcome. Its step times come from the planner's probe, its cold start
from the server's launch, and its acceptance from drafts that were recorded before the burst, on other prompts.
A second simulation is "fitted" to the measured decode speed, to separate errors in step time from those in queueing.
"""

import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from loadtests.clients import ClientResult, random_request, stream_completions
from loadtests.models import GRANITE
from loadtests.replay import replay
from loadtests.replica_watcher import ReplicaWatcher
from loadtests.report import LoadTestReport
from loadtests.server import Server, wait_for
from raydec.bench.report import percentiles
from raydec.planner.simulator.arrivals import Arrival, BurstPattern, generate_arrivals

_BURSTS = BurstPattern(rate=0.1, peak=8, every=40, length=6, prompt=48, output=32, spread=0.3)
_NUM_RECORDED_REQUESTS = 8  # sent before the burst, to record their drafts
_SPEED_LABEL = "tokens a second a stream, p50"
NamedNumbers = dict[str, float]


def _measured_findings(results: list[ClientResult], watcher: ReplicaWatcher) -> NamedNumbers:
    answered = [result for result in results if result.outcome == "complete"]
    first_token_seconds = percentiles([result.first_token_seconds or 0 for result in answered])
    speeds = percentiles([(result.tokens - 1) / result.decode_seconds for result in answered if result.decode_seconds])
    return {
        "refused": sum(result.outcome == "refused" for result in results),
        "first token p50": first_token_seconds["p50"],
        "first token p90": first_token_seconds["p90"],
        _SPEED_LABEL: speeds["p50"],
        "replica-seconds": watcher.replica_seconds(),
    }


def _simulate(
    model: str, arrivals: list[Arrival], folder: Path, flags: dict[str, Any]
) -> tuple[NamedNumbers, NamedNumbers]:
    """Runs `raydec simulate` on the arrivals. Returns its findings, and the assumptions that it used."""
    rows = ["Seconds,ContextTokens,GeneratedTokens", *(",".join(map(str, arrival)) for arrival in arrivals)]
    trace = folder / "trace.csv"
    trace.write_text("\n".join(rows))
    flags = flags | {"gpu": "cpu", "policy": "auto", "trace": trace, "rounds": folder / "before"}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    output = json.loads(subprocess.check_output([sys.executable, "-m", "raydec", "simulate", model, "--json", *words]))
    summary = output["policies"][0]
    findings = {
        "refused": sum(summary["refused"].values()),
        "first token p50": summary["first_token_seconds"]["p50"],
        "first token p90": summary["first_token_seconds"]["p90"],
        _SPEED_LABEL: summary["stream_tokens_per_second"]["p50"],
        "replica-seconds": 3600 * summary["gpu_hours"],
    }
    return findings, output["assumptions"]


def main(
    model: str = GRANITE, max_replicas: int = 1, peak: float = _BURSTS.peak, length: float = _BURSTS.length
) -> None:
    """Send a burst of --peak requests per second for --length seconds, to replicas of one thread each."""
    arrivals = generate_arrivals(replace(_BURSTS, peak=peak, length=length), _BURSTS.every)
    arrivals = [arrival._replace(seconds=arrival.seconds - arrivals[0].seconds) for arrival in arrivals]
    method = f"{model}, {len(arrivals)} requests, {peak:g} a second at the peak, up to {max_replicas} replicas"
    report = LoadTestReport(f"simulation-{max_replicas}-{peak:g}", method)
    flags: dict[str, Any] = {"max_replicas": max_replicas, "threads": 1, "max_running": 8, "max_queue": 24}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with Server(model, record_rounds=folder / "rounds", **flags) as server:
            launch = wait_for(lambda: server.events("replica_ready"), "the replica's start")[0]
            cold_start = sum(seconds for name, seconds in launch.items() if name.endswith("_seconds"))
            for index in range(_NUM_RECORDED_REQUESTS):  # one at a time, so that no replica is added
                body = random_request(len(arrivals) + index, int(_BURSTS.prompt), int(_BURSTS.output))
                stream_completions(server, [body], 1)
            shutil.copytree(folder / "rounds", folder / "before")
            with ReplicaWatcher(server) as watcher:
                results = asyncio.run(replay(server, arrivals, min_seconds=0))
            report.note("changes in the number of replicas", watcher.count_changes())
            report.note("seconds until each replica ran requests", watcher.first_request_times())
        report.note("the cold start at launch, seconds", cold_start)
        measured = _measured_findings(results, watcher)
        flags["cold_start"] = cold_start
        simulated, assumptions = _simulate(model, arrivals, folder, flags)
        overrides = (
            f"{name}={assumptions[name] * measured[_SPEED_LABEL] / simulated[_SPEED_LABEL]}"
            for name in ("bandwidth_gb", "tflops")
        )
        fitted, _ = _simulate(model, arrivals, folder, flags | {"assume": ",".join(overrides)})
    endings = {result.outcome for result in results}
    report.check("each was answered or refused", sorted(endings), endings <= {"complete", "refused"})
    for name, value in measured.items():
        report.note(name, {"measured": value, "simulated": simulated[name], "fitted": fitted[name]})
    report.finish()


if __name__ == "__main__":
    typer.run(main)
