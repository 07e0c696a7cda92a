"""Measures the overhead of tracing, with a live collector and with a dead one. A small model is the worst case."""

from collections import Counter

import typer

from loadtests.collector import Collector
from loadtests.models import SMALL_MODEL
from loadtests.report import LoadTestReport
from loadtests.server import Server, free_port
from loadtests.time_sharing import TimeSharedContender, TimeSharedServers
from raydec.bench.report import summarize
from raydec.bench.rounds import run_rounds
from raydec.bench.workloads import BUILT_IN_PROMPTS, MIXED, read_workloads, select_workloads


def main(rounds: int = 16) -> None:
    report = LoadTestReport(
        "tracing", f"measured on {SMALL_MODEL}: {rounds} alternating rounds of 4 streams of 64 tokens"
    )
    workloads = select_workloads(read_workloads(BUILT_IN_PROMPTS), [MIXED])
    with Collector() as collector, TimeSharedServers() as time_shared:
        dead_endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
        environments = {"off": {}, "live collector": collector.environment(), "dead collector": dead_endpoint}
        servers = {name: Server(SMALL_MODEL, environment=each, depth=2) for name, each in environments.items()}
        contenders = [
            TimeSharedContender(name, time_shared, time_shared.start(server)) for name, server in servers.items()
        ]
        cpu_before = {name: Counter(server.cpu_seconds()) for name, server in servers.items()}
        cells = summarize(run_rounds(contenders, workloads, [4], rounds, 64))
        cpu_seconds = {name: Counter(server.cpu_seconds()) - cpu_before[name] for name, server in servers.items()}
    report.at_least("spans received", len(collector.spans), rounds)
    report.note("CPU seconds", cpu_seconds)
    untraced, *traced = cells
    for cell in traced:
        ratio = cell.total_tokens_per_second / untraced.total_tokens_per_second
        report.at_least(f"{cell.contender}, tokens a second to off", ratio, 0.98)
        added_seconds = sum(
            cpu_seconds[cell.contender][role] - cpu_seconds["off"][role] for role in ("router 0", "replica 0")
        )
        added_fraction = added_seconds / cpu_seconds["off"].total()
        report.at_most(f"{cell.contender}, CPU added to router and replica, of all CPU", added_fraction, 0.02)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
