"""A soak test with slow readers and clients that hang up. Memory must stay flat, and no KV cache page may leak."""

import asyncio
import itertools
import random
import statistics
import time
from collections import Counter, defaultdict

import typer

from loadtests.clients import open_session, seeded_request, stream_completion
from loadtests.models import SMALL_MODEL
from loadtests.report import LoadTestReport
from loadtests.server import Server

_CLIENTS = 24
_MEMORY_SAMPLES = 60
_DRAIN_SECONDS = 3  # lets the server finish cancelling the last requests before its metrics are read


async def _soak(server: Server, seconds: float) -> tuple[Counter[str], dict[str, list[float]]]:
    """Returns how the requests ended, and samples of each server process's resident memory, in MB."""
    rng = random.Random(0)
    indices = itertools.count()
    deadline = time.monotonic() + seconds
    endings = Counter[str]()
    memory = defaultdict[str, list[float]](list)

    async def client() -> None:
        while time.monotonic() < deadline:
            body = seeded_request(next(indices), rng.randint(8, 96))
            pause = rng.choice([0, 0, 0, 0.5])  # a slow reader waits this many seconds after each chunk
            timeout = rng.choice([None, None, rng.uniform(0, 0.1), rng.uniform(0, 3)])  # when to hang up
            result = await stream_completion(session, server, body, pause, timeout)
            endings[result.outcome] += 1

    async def sample_memory() -> None:
        for _ in range(_MEMORY_SAMPLES):
            await asyncio.sleep(seconds / _MEMORY_SAMPLES)
            for name, process in server.roles().items():
                memory[name].append(process.memory_info().rss / 1e6)

    async with open_session() as session:
        await asyncio.gather(sample_memory(), *(client() for _ in range(_CLIENTS)))
    return endings, memory


def main(minutes: float = 20) -> None:
    report = LoadTestReport("soak", f"measured on {SMALL_MODEL}: {_CLIENTS} clients for {minutes:g} minutes")
    with Server(SMALL_MODEL, kv_cache_tokens=2048) as server:  # small, so that it fills and requests are preempted
        endings, memory = asyncio.run(_soak(server, 60 * minutes))
        time.sleep(_DRAIN_SECONDS)
        report.check("endings", endings, endings.keys() == {"complete", "left"})
        report.note("preemptions", server.metric("num_preemptions_total"))
        for name in ("kv_cache_usage_perc", "drafter_requests", "num_requests_running", "failovers_total"):
            report.at_most(f"{name} afterwards", server.metric(name), 0)
    quarter = _MEMORY_SAMPLES // 4
    medians = {
        name: [statistics.median(samples[quarter : 2 * quarter]), statistics.median(samples[-quarter:])]
        for name, samples in memory.items()
    }
    report.note("resident MB in the second quarter and in the last", medians)
    report.at_most("the largest growth of a process, MB", max(late - early for early, late in medians.values()), 10)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
