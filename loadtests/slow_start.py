"""Compares the autoscaler with one that follows the queue alone, on real actors, under bursts shorter than a start.

The ranks are SIMULATED: they only wait, to load and to step. That lets both servers run at once on one machine.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import typer

from loadtests.models import SMALL_MODEL
from loadtests.replay import replay
from loadtests.replica_watcher import ReplicaWatcher
from loadtests.report import LoadTestReport
from loadtests.server import Server
from loadtests.variants import launcher
from raydec.bench.report import percentiles
from raydec.planner.simulator.arrivals import BurstPattern, generate_arrivals

_BURSTS = BurstPattern(rate=0.3, peak=10, every=50, length=8, prompt=32, output=40, spread=0.3)


def _measure(variant: str, seconds: float) -> dict[str, float]:
    limits = {"max_replicas": 4, "max_running": 4, "max_queue": 32, "kv_cache_tokens": 8192}
    server = Server(SMALL_MODEL, launcher=launcher(variant), drafter="none", scale_down_seconds=15, **limits)  # type: ignore[arg-type]
    with server, ReplicaWatcher(server) as watcher:
        results = asyncio.run(replay(server, generate_arrivals(_BURSTS, seconds), seconds))
    waits = percentiles([result.first_token_seconds or 0 for result in results if result.outcome == "complete"])
    return {
        "requests": len(results),
        "refused": sum(result.outcome == "refused" for result in results),
        **{f"wait {name}": value for name, value in waits.items()},
        "replica-seconds": watcher.replica_seconds(),
    }


def main(bursts: int = 4) -> None:
    report = LoadTestReport("slow-start", f"SIMULATED ranks on real actors: {bursts} bursts, 1 to 4 replicas")
    with ThreadPoolExecutor() as threads:
        baseline, ours = threads.map(_measure, ("slow-queue-policy", "slow"), [bursts * _BURSTS.every] * 2)
    report.note("the baseline", baseline)
    report.check("ours", ours, ours["refused"] < baseline["refused"])
    report.finish()


if __name__ == "__main__":
    typer.run(main)
