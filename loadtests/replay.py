"""Replays a production trace under our autoscaling policy, and under Ray Serve's default one.

The trace is a CSV file of Azure's LLM inference traces (github.com/Azure/AzurePublicDataset).
"""

import asyncio
from collections import Counter
from pathlib import Path

import typer

from loadtests.census import Census
from loadtests.clients import Heard, listen, open_session, random_request
from loadtests.models import SMALL_MODEL
from loadtests.report import Report
from loadtests.server import Server
from loadtests.variants import launcher
from raydec.bench.report import percentiles
from raydec.planner.simulator.arrivals import Arrival
from raydec.planner.simulator.trace import read_trace


async def replay(server: Server, arrivals: list[Arrival], seconds: float) -> list[Heard]:
    async def one(index: int, at: float, prompt: int, output: int) -> Heard:
        await asyncio.sleep(at)
        return await listen(session, server, random_request(index, prompt, output))

    async with open_session() as session:
        heard = asyncio.gather(*(one(index, *arrival) for index, arrival in enumerate(arrivals)))
        await asyncio.sleep(seconds)
        return await heard


def main(trace: Path, start: float = 170, seconds: float = 150, prompt_divisor: int = 24) -> None:
    """Arrival times are kept. Prompts are shortened, since the trace was served by GPUs."""
    arrivals = [
        Arrival(at - start, max(prompt // prompt_divisor, 1), min(max(output, 1), 256))
        for at, prompt, output in read_trace(trace)
        if start <= at < start + seconds
    ]
    method = f"measured on {SMALL_MODEL}, 1 or 2 replicas of one thread: {len(arrivals)} requests in {seconds:g} s"
    report = Report("replay", method)
    flags = {"max_replicas": 2, "threads": 1, "max_queue": len(arrivals) + 1}
    servers = {
        "our policy": Server(SMALL_MODEL, **flags),  # type: ignore[arg-type]
        "Serve's default": Server(SMALL_MODEL, launcher=launcher("serve-policy"), **flags),  # type: ignore[arg-type]
    }
    for name, server in servers.items():
        with server, Census(server) as census:
            heard = asyncio.run(replay(server, arrivals, seconds))
        endings = Counter(one.ending for one in heard)
        report.check(f"{name}: all were answered", endings, endings.keys() == {"complete"})
        report.note(f"{name}: seconds to the first token", percentiles([one.first_token_seconds or 0 for one in heard]))
        report.note(f"{name}: replica-seconds", census.replica_seconds())
        report.note(f"{name}: changes in the number of replicas", census.changes())
    report.finish()


if __name__ == "__main__":
    typer.run(main)
