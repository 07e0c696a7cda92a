"""Kills the only router, and then the proxy, and measures how long it takes until a new request is answered."""

import time
from functools import partial

import typer

from loadtests.clients import random_request, stream_completions
from loadtests.models import SMALL_MODEL
from loadtests.report import LoadTestReport
from loadtests.server import Server, wait_for


def _answers(server: Server) -> bool:
    return stream_completions(server, [random_request(0, 4, 1)], 1)[0].outcome == "complete"


def main(rounds: int = 3) -> None:
    report = LoadTestReport("outage", f"measured on {SMALL_MODEL}, with the default settings")
    with Server(SMALL_MODEL) as server:
        for role in ("router 0", "proxy"):
            outages = []
            for _ in range(rounds):
                server.signal(server.roles()[role].pid)
                killed_at = time.monotonic()
                wait_for(partial(_answers, server), "an answer")
                outages.append(time.monotonic() - killed_at)
            report.note(f"seconds without service after losing {role}", outages)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
