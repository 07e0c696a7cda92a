"""Sends a burst of requests to an idle server.

Every request must be answered or cleanly refused, and the server must scale up to two replicas and back to one.
"""

import time
from collections import Counter

import typer

from loadtests.clients import seeded_request, stream_completions
from loadtests.models import SMALL_MODEL
from loadtests.replica_watcher import ReplicaWatcher
from loadtests.report import LoadTestReport
from loadtests.server import Server, wait_for
from raydec.bench.report import percentiles


def main(requests: int = 500, max_tokens: int = 96) -> None:
    report = LoadTestReport("burst", f"measured on {SMALL_MODEL}, with the default settings and --max-replicas 2")
    with Server(SMALL_MODEL, max_replicas=2) as server, ReplicaWatcher(server) as watcher:
        results = stream_completions(server, [seeded_request(index, max_tokens) for index in range(requests)], requests)
        idle_since = time.monotonic()
        wait_for(lambda: watcher.latest_count() == 1, "one replica", 300)
        report.at_most("seconds of silence until one replica was left", time.monotonic() - idle_since, 180)
        cold_starts = [
            {key: value for key, value in event.items() if key.endswith("_seconds")}
            for event in server.events("replica_ready")
        ]
    endings = Counter(result.outcome for result in results)
    report.check("each was answered or refused", endings, endings.keys() <= {"complete", "refused"})
    for ending, label in (("complete", "seconds to the first token"), ("refused", "seconds to a refusal")):
        seconds = [result.first_token_seconds or 0 for result in results if result.outcome == ending]
        report.note(label, percentiles(seconds))
    changes = watcher.count_changes()
    report.check("one rise and one fall", changes, [count for _, count in changes] == [2, 1])
    report.at_most("seconds until a replica was asked for", changes[0][0] if changes else float("inf"), 5)
    first_request_times = watcher.first_request_times()
    report.check("seconds until each replica ran requests", first_request_times, len(first_request_times) == 2)
    report.note("cold starts: at launch, and under the burst", cold_starts)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
