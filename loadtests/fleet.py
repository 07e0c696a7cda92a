"""Measures the proxy and the routers at the scale of a GPU fleet.

The ranks are SIMULATED: they only wait for a B200's step time. Everything else is real. The clients, the proxy, the
routers and the replicas share this machine, so the throughput of a router with a core to itself is extrapolated
from the CPU time that it used.
"""

import time
from collections import Counter

import typer

from loadtests.clients import stream_completions
from loadtests.models import SMALL_MODEL
from loadtests.report import LoadTestReport
from loadtests.server import Server
from loadtests.variants import launcher
from raydec.bench.report import percentiles

_STREAMS_PER_REPLICA = 256


def _measure_load(report: LoadTestReport, server: Server, routers: int, streams: int, max_tokens: int) -> None:
    bodies = [{"prompt": [1000 + index] * 64, "max_tokens": max_tokens} for index in range(streams)]
    cpu_before = server.cpu_seconds()
    began = time.monotonic()
    results = stream_completions(server, bodies, streams)
    seconds = time.monotonic() - began
    tokens = sum(result.tokens for result in results)
    cpu_seconds = {name: after - cpu_before[name] for name, after in server.cpu_seconds().items()}
    router_cpu_seconds = max(cpu for name, cpu in cpu_seconds.items() if name.startswith("router"))
    findings = {
        "tokens a second": tokens / seconds,
        "first token, seconds": percentiles([result.first_token_seconds or 0 for result in results]),
        "cores: busiest router": router_cpu_seconds / seconds,
        "cores: proxy": cpu_seconds["proxy"] / seconds,
        "tokens a second if each router had a core": tokens / router_cpu_seconds,
        "tokens a second if the proxy had a core": tokens / cpu_seconds["proxy"],
    }
    endings = Counter(result.outcome for result in results)
    complete = (
        endings == {"complete": streams} and tokens == streams * max_tokens and not server.metric("failovers_total")
    )
    report.check(f"{routers} router(s), {streams} streams", findings, complete)


def main(replicas: int = 4, max_tokens: int = 300) -> None:
    report = LoadTestReport(
        "fleet", f"SIMULATED ranks: {replicas} replicas of up to {_STREAMS_PER_REPLICA} streams, no drafter"
    )
    max_streams = replicas * _STREAMS_PER_REPLICA
    for routers, stream_counts in ((1, (max_streams // 8, max_streams)), (2, (max_streams,))):
        server = Server(
            SMALL_MODEL,
            launcher=launcher("simulated"),
            routers=routers,
            min_replicas=replicas,
            drafter="none",
            max_running=_STREAMS_PER_REPLICA,
            max_batch_tokens=4096,
            max_queue=max_streams,
            kv_cache_tokens=_STREAMS_PER_REPLICA * (max_tokens + 96),
        )
        with server:
            for streams in stream_counts:
                _measure_load(report, server, routers, streams, max_tokens)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
