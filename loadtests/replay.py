"""Replays a production trace under raydec's autoscaling policy, and under Ray Serve's default one.

The trace is a CSV file from Azure's LLM inference traces (github.com/Azure/AzurePublicDataset).
"""

import asyncio
from collections import Counter
from pathlib import Path
from typing import Any

import typer

from loadtests.clients import ClientResult, open_session, random_request, stream_completion
from loadtests.models import SMALL_MODEL
from loadtests.replica_watcher import ReplicaWatcher
from loadtests.report import LoadTestReport
from loadtests.server import Server
from loadtests.variants import launcher
from raydec.bench.report import percentiles
from raydec.planner.simulator.arrivals import Arrival
from raydec.planner.simulator.trace import read_trace

_MAX_OUTPUT_TOKENS = 256


async def replay(server: Server, arrivals: list[Arrival], min_seconds: float) -> list[ClientResult]:
    """Sends each request at its arrival time. Returns once all have ended and `min_seconds` have passed."""

    async def send(index: int, arrival: Arrival) -> ClientResult:
        await asyncio.sleep(arrival.seconds)
        return await stream_completion(
            session, server, random_request(index, arrival.prompt_tokens, arrival.output_tokens)
        )

    async with open_session() as session:
        results = asyncio.gather(*(send(index, arrival) for index, arrival in enumerate(arrivals)))
        await asyncio.sleep(min_seconds)
        return await results


def main(trace: Path, start: float = 170, seconds: float = 150, prompt_divisor: int = 24) -> None:
    """Replay --seconds of TRACE, from --start seconds in.

    Arrival times are kept, but prompt lengths are divided by --prompt-divisor, since GPUs served the original.
    """
    arrivals = [
        Arrival(arrived_at - start, max(prompt // prompt_divisor, 1), min(max(output, 1), _MAX_OUTPUT_TOKENS))
        for arrived_at, prompt, output in read_trace(trace)
        if start <= arrived_at < start + seconds
    ]
    method = f"measured on {SMALL_MODEL}, 1 or 2 replicas of one thread: {len(arrivals)} requests in {seconds:g} s"
    report = LoadTestReport("replay", method)
    flags: dict[str, Any] = {"max_replicas": 2, "threads": 1, "max_queue": len(arrivals) + 1}
    servers = {
        "our policy": Server(SMALL_MODEL, **flags),
        "Serve's default": Server(SMALL_MODEL, launcher=launcher("serve-policy"), **flags),
    }
    for name, server in servers.items():
        with server, ReplicaWatcher(server) as watcher:
            results = asyncio.run(replay(server, arrivals, seconds))
        endings = Counter(result.outcome for result in results)
        report.check(f"{name}: all were answered", endings, endings.keys() == {"complete"})
        report.note(
            f"{name}: seconds to the first token", percentiles([result.first_token_seconds or 0 for result in results])
        )
        report.note(f"{name}: replica-seconds", watcher.replica_seconds())
        report.note(f"{name}: changes in the number of replicas", watcher.count_changes())
    report.finish()


if __name__ == "__main__":
    typer.run(main)
