"""Seeded streams while ranks, drafters and replicas are killed at random: none may be lost, and none changed."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import typer

from loadtests.clients import listen_to_all, seeded_request
from loadtests.models import SMALL_MODEL
from loadtests.report import Report
from loadtests.server import Server
from raydec.bench.report import percentiles


def _kill_one(server: Server, dice: random.Random) -> str:
    if not (replicas := server.replicas("ready")):
        return "nothing was up"
    replica = dice.choice(replicas)
    victims = [("replica", replica), *((kind, process) for kind in ("ranks", "drafters") for process in replica[kind])]
    kind, victim = dice.choice(victims)
    server.signal(victim["pid"])
    return kind.removesuffix("s")


def main(streams: int = 1000, max_tokens: int = 40, mean_seconds_between_kills: float = 6.0, seed: int = 0) -> None:
    report, dice = Report("chaos", f"measured on {SMALL_MODEL}: 2 replicas, 48 clients at a time"), random.Random(seed)
    bodies, kills = [seeded_request(index, max_tokens) for index in range(streams)], Counter[str]()
    with Server(SMALL_MODEL, min_replicas=2, threads=1) as server, ThreadPoolExecutor(1) as thread:
        reference = listen_to_all(server, [body | {"speculation": {"max_depth": 0}} for body in bodies], 64)
        running = thread.submit(listen_to_all, server, bodies, 48)
        while not wait([running], dice.expovariate(1 / mean_seconds_between_kills)).done:
            kills[_kill_one(server, dice)] += 1
        failovers = server.metric("failovers_total")
    heard = running.result()
    report.note("kills", kills)
    report.at_least("streams resumed", failovers, 1)
    report.note("a stream's longest pause, seconds", percentiles([one.longest_pause for one in heard]))
    endings = Counter(one.ending for one in heard)
    report.check("none lost", endings, endings == {"complete": streams})
    changed = sum(ours.content != theirs.content for ours, theirs in zip(heard, reference, strict=True))
    report.at_most("streams whose text or logprobs changed", changed, 0)
    report.at_most("processes left behind", len(server.survivors), 0)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
