"""A real burst on this machine, beside `raydec simulate` of the same arrivals.

The simulator is told nothing of the burst's outcome. Its step times come from the planner's probe, its cold start
from the server's launch, and its acceptance from rounds that were recorded before the burst, on other prompts.
A second simulation is `fitted` to the measured speed of a stream, to tell errors in step times from those in queueing.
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

from loadtests.census import Census
from loadtests.clients import Heard, listen_to_all, random_request
from loadtests.models import GRANITE
from loadtests.replay import replay
from loadtests.report import Report
from loadtests.server import Server, wait_for
from raydec.bench.report import percentiles
from raydec.planner.simulator.arrivals import Arrival, Bursts, generate

_BURSTS = Bursts(rate=0.1, peak=8, every=40, length=6, prompt=48, output=32, spread=0.3)
_SAMPLES = 8  # answers whose rounds are recorded
_SPEED = "tokens a second a stream, p50"
Figures = dict[str, float]


def _measure(heard: list[Heard], census: Census) -> Figures:
    answered = [one for one in heard if one.ending == "complete"]
    waits = percentiles([one.first_token_seconds or 0 for one in answered])
    speeds = percentiles([(one.tokens - 1) / one.decode_seconds for one in answered if one.decode_seconds])
    return {
        "refused": sum(one.ending == "refused" for one in heard),
        "first token p50": waits["p50"],
        "first token p90": waits["p90"],
        _SPEED: speeds["p50"],
        "replica-seconds": census.replica_seconds(),
    }


def _simulate(model: str, arrivals: list[Arrival], folder: Path, flags: dict[str, Any]) -> tuple[Figures, Figures]:
    """Its findings, and its assumptions."""
    rows = ["Seconds,ContextTokens,GeneratedTokens", *(",".join(map(str, arrival)) for arrival in arrivals)]
    (trace := folder / "trace.csv").write_text("\n".join(rows))
    flags = flags | {"gpu": "cpu", "policy": "auto", "trace": trace, "rounds": folder / "before"}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    printed = json.loads(subprocess.check_output([sys.executable, "-m", "raydec", "simulate", model, "--json", *words]))
    found = printed["policies"][0]
    return {
        "refused": sum(found["refused"].values()),
        "first token p50": found["first_token_seconds"]["p50"],
        "first token p90": found["first_token_seconds"]["p90"],
        _SPEED: found["stream_tokens_per_second"]["p50"],
        "replica-seconds": 3600 * found["gpu_hours"],
    }, printed["assumptions"]


def main(
    model: str = GRANITE, max_replicas: int = 1, peak: float = _BURSTS.peak, length: float = _BURSTS.length
) -> None:
    """Each replica has one thread. The burst is `peak` requests a second for `length` seconds."""
    arrivals = generate(replace(_BURSTS, peak=peak, length=length), _BURSTS.every)
    arrivals = [arrival._replace(seconds=arrival.seconds - arrivals[0].seconds) for arrival in arrivals]
    method = f"{model}, {len(arrivals)} requests, {peak:g} a second at the peak, up to {max_replicas} replicas"
    report = Report(f"simulation-{max_replicas}-{peak:g}", method)
    flags: dict[str, Any] = {"max_replicas": max_replicas, "threads": 1, "max_running": 8, "max_queue": 24}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with Server(model, record_rounds=folder / "rounds", **flags) as server:
            launch = wait_for(lambda: server.events("replica_ready"), "the replica's start")[0]
            cold_start = sum(seconds for name, seconds in launch.items() if name.endswith("_seconds"))
            for index in range(_SAMPLES):  # in turn, so that no replica is added
                listen_to_all(
                    server, [random_request(len(arrivals) + index, int(_BURSTS.prompt), int(_BURSTS.output))], 1
                )
            shutil.copytree(folder / "rounds", folder / "before")
            with Census(server) as census:
                heard = asyncio.run(replay(server, arrivals, 0))
            report.note("changes in the number of replicas", census.changes())
            report.note("seconds until each replica ran requests", sorted(census.first_served().values()))
        report.note("the cold start at launch, seconds", cold_start)
        measured, flags = _measure(heard, census), flags | {"cold_start": cold_start}
        simulated, assumed = _simulate(model, arrivals, folder, flags)
        scaled = (
            f"{name}={assumed[name] * measured[_SPEED] / simulated[_SPEED]}" for name in ("bandwidth_gb", "tflops")
        )
        fitted, _ = _simulate(model, arrivals, folder, flags | {"assume": ",".join(scaled)})
    endings = {one.ending for one in heard}
    report.check("each was answered or refused", sorted(endings), endings <= {"complete", "refused"})
    for name, value in measured.items():
        report.note(name, {"measured": value, "simulated": simulated[name], "fitted": fitted[name]})
    report.finish()


if __name__ == "__main__":
    typer.run(main)
