"""Kills ranks, drafters and replicas at random under seeded streams. No stream may be lost, or change its output."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import typer

from loadtests.clients import seeded_request, stream_completions
from loadtests.models import SMALL_MODEL
from loadtests.report import LoadTestReport
from loadtests.server import Server
from raydec.bench.report import percentiles

_CLIENTS = 48
_REFERENCE_CLIENTS = 64  # in the run without speculation or kills, which gives the expected outputs


def _kill_random_process(server: Server, rng: random.Random) -> str:
    """Kills one process of a ready replica, and returns which kind of process it was."""
    replicas = server.replicas("ready")
    if not replicas:
        return "nothing was up"
    replica = rng.choice(replicas)
    victims = [("replica", replica), *((kind, process) for kind in ("ranks", "drafters") for process in replica[kind])]
    kind, victim = rng.choice(victims)
    server.signal(victim["pid"])
    return kind.removesuffix("s")


def main(streams: int = 1000, max_tokens: int = 40, mean_seconds_between_kills: float = 6.0, seed: int = 0) -> None:
    report = LoadTestReport("chaos", f"measured on {SMALL_MODEL}: 2 replicas, {_CLIENTS} clients at a time")
    rng = random.Random(seed)
    bodies = [seeded_request(index, max_tokens) for index in range(streams)]
    kills = Counter[str]()
    with Server(SMALL_MODEL, min_replicas=2, threads=1) as server, ThreadPoolExecutor(1) as thread:
        reference = stream_completions(
            server, [body | {"speculation": {"max_depth": 0}} for body in bodies], _REFERENCE_CLIENTS
        )
        running = thread.submit(stream_completions, server, bodies, _CLIENTS)
        while not wait([running], rng.expovariate(1 / mean_seconds_between_kills)).done:
            kills[_kill_random_process(server, rng)] += 1
        failovers = server.metric("failovers_total")
    results = running.result()
    report.note("kills", kills)
    report.at_least("streams resumed", failovers, 1)
    report.note("a stream's longest pause, seconds", percentiles([result.max_pause_seconds for result in results]))
    endings = Counter(result.outcome for result in results)
    report.check("none lost", endings, endings == {"complete": streams})
    changed = sum(result.content != expected.content for result, expected in zip(results, reference, strict=True))
    report.at_most("streams whose text or logprobs changed", changed, 0)
    report.at_most("processes left behind", len(server.survivors), 0)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
