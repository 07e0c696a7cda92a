"""A burst on a quiet server: each request is answered or cleanly refused, and the replicas go back to one."""

import time
from collections import Counter

import typer

from loadtests.census import Census
from loadtests.clients import listen_to_all, seeded_request
from loadtests.models import SMALL_MODEL
from loadtests.report import Report
from loadtests.server import Server, wait_for
from raydec.bench.report import percentiles


def main(requests: int = 500, max_tokens: int = 96) -> None:
    report = Report("burst", f"measured on {SMALL_MODEL}, with the default settings and --max-replicas 2")
    with Server(SMALL_MODEL, max_replicas=2) as server, Census(server) as census:
        heard = listen_to_all(server, [seeded_request(index, max_tokens) for index in range(requests)], requests)
        silent_since = time.monotonic()
        wait_for(lambda: len(census.looks[-1][1]) == 1, "one replica", 300)
        report.at_most("seconds of silence until one replica was left", time.monotonic() - silent_since, 180)
        starts = [{k: v for k, v in e.items() if k.endswith("_seconds")} for e in server.events("replica_ready")]
    endings, changes = Counter(one.ending for one in heard), census.changes()
    report.check("each was answered or refused", endings, endings.keys() <= {"complete", "refused"})
    for ending, what in (("complete", "seconds to the first token"), ("refused", "seconds to a refusal")):
        report.note(what, percentiles([one.first_token_seconds or 0 for one in heard if one.ending == ending]))
    report.check("one rise and one fall", changes, [count for _, count in changes] == [2, 1])
    report.at_most("seconds until a replica was asked for", changes[0][0] if changes else float("inf"), 5)
    served = sorted(census.first_served().values())
    report.check("seconds until each replica ran requests", served, len(served) == 2)
    report.note("cold starts: at launch, and under the burst", starts)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
