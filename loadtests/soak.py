"""Steady traffic with slow readers and clients that hang up: memory stays flat, and no page leaks."""

import asyncio
import itertools
import random
import statistics
import time
from collections import Counter, defaultdict

import typer

from loadtests.clients import listen, open_session, seeded_request
from loadtests.models import SMALL_MODEL
from loadtests.report import Report
from loadtests.server import Server

_CLIENTS, _LOOKS = 24, 60


async def _soak(server: Server, seconds: float) -> tuple[Counter[str], dict[str, list[float]]]:
    dice, numbers, deadline = random.Random(0), itertools.count(), time.monotonic() + seconds
    endings, memory = Counter[str](), defaultdict[str, list[float]](list)

    async def client() -> None:
        while time.monotonic() < deadline:
            body = seeded_request(next(numbers), dice.randint(8, 96))
            pause = dice.choice([0, 0, 0, 0.5])
            timeout = dice.choice([None, None, dice.uniform(0, 0.1), dice.uniform(0, 3)])
            endings[(await listen(session, server, body, pause, timeout)).ending] += 1

    async def weigh() -> None:
        for _ in range(_LOOKS):
            await asyncio.sleep(seconds / _LOOKS)
            for name, process in server.roles().items():
                memory[name].append(process.memory_info().rss / 1e6)

    async with open_session() as session:
        await asyncio.gather(weigh(), *(client() for _ in range(_CLIENTS)))
    return endings, memory


def main(minutes: float = 20) -> None:
    report = Report("soak", f"measured on {SMALL_MODEL}: {_CLIENTS} clients for {minutes:g} minutes")
    with Server(SMALL_MODEL, kv_cache_tokens=2048) as server:  # small, so that it fills and requests are preempted
        endings, memory = asyncio.run(_soak(server, 60 * minutes))
        time.sleep(3)
        report.check("endings", endings, endings.keys() == {"complete", "left"})
        report.note("preemptions", server.metric("num_preemptions_total"))
        for name in ("kv_cache_usage_perc", "drafter_requests", "num_requests_running", "failovers_total"):
            report.at_most(f"{name} afterwards", server.metric(name), 0)
    quarter = _LOOKS // 4
    ends = {
        name: [statistics.median(mb[quarter : 2 * quarter]), statistics.median(mb[-quarter:])]
        for name, mb in memory.items()
    }
    report.note("resident MB in the second quarter and in the last", ends)
    report.at_most("the largest growth of a process, MB", max(late - early for early, late in ends.values()), 10)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
