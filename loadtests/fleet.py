"""The control plane at fleet scale. SIMULATED: the ranks only wait a B200's step time; all else is real.

The clients, the proxy, the routers and the replicas share this machine, so what one router could carry with a
core to itself is worked out from the CPU time that it used.
"""

import time
from collections import Counter

import typer

from loadtests.clients import listen_to_all
from loadtests.models import SMALL_MODEL
from loadtests.report import Report
from loadtests.server import Server
from loadtests.variants import launcher
from raydec.bench.report import percentiles

_STREAMS_A_REPLICA = 256


def _load(report: Report, server: Server, routers: int, streams: int, max_tokens: int) -> None:
    bodies = [{"prompt": [1000 + index] * 64, "max_tokens": max_tokens} for index in range(streams)]
    before, began = server.cpu_seconds(), time.monotonic()
    heard = listen_to_all(server, bodies, streams)
    seconds, tokens = time.monotonic() - began, sum(one.tokens for one in heard)
    used = {name: after - before[name] for name, after in server.cpu_seconds().items()}
    busiest = max(cpu for name, cpu in used.items() if name.startswith("router"))
    findings = {
        "tokens a second": tokens / seconds,
        "first token, seconds": percentiles([one.first_token_seconds or 0 for one in heard]),
        "cores: busiest router": busiest / seconds,
        "cores: proxy": used["proxy"] / seconds,
        "tokens a second if each router had a core": tokens / busiest,
        "tokens a second if the proxy had a core": tokens / used["proxy"],
    }
    complete = Counter(one.ending for one in heard) == {"complete": streams} and tokens == streams * max_tokens
    complete = complete and not server.metric("failovers_total")
    report.check(f"{routers} router(s), {streams} streams", findings, complete)


def main(replicas: int = 4, max_tokens: int = 300) -> None:
    report = Report("fleet", f"SIMULATED ranks: {replicas} replicas of up to {_STREAMS_A_REPLICA} streams, no drafter")
    most = replicas * _STREAMS_A_REPLICA
    for routers, loads in ((1, (most // 8, most)), (2, (most,))):
        server = Server(
            SMALL_MODEL,
            launcher=launcher("simulated"),
            routers=routers,
            min_replicas=replicas,
            drafter="none",
            max_running=_STREAMS_A_REPLICA,
            max_batch_tokens=4096,
            max_queue=most,
            kv_cache_tokens=_STREAMS_A_REPLICA * (max_tokens + 96),
        )
        with server:
            for streams in loads:
                _load(report, server, routers, streams, max_tokens)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
