"""Kills processes and connections at random under seeded streams. No stream may be lost, or change its output.

The client is `openai`'s with raydec's transport. It retries a request that got no response, and resumes one that did.
"""

import asyncio
import random
import time
from collections import Counter
from typing import Any
from urllib.parse import urlsplit

import openai
import typer

from loadtests.clients import ClientResult, seeded_request, stream_completions
from loadtests.lossy_relay import LossyRelay
from loadtests.models import SMALL_MODEL
from loadtests.report import LoadTestReport
from loadtests.server import Server
from raydec.bench.report import percentiles
from raydec.client import AsyncResumingTransport

_CLIENTS = 48
_DISTINCT_REQUESTS = 200  # the streams cycle through these, whose outputs a run without speculation or kills gives
_MAX_RETRIES = 10
_VICTIMS = ("rank", "drafter", "replica", "router", "proxy", "controller", "connections")
_CUT_FRACTION = 0.5


async def _stream(client: openai.AsyncOpenAI, model: str, body: dict[str, Any]) -> ClientResult:
    result = ClientResult()
    sent_at = time.monotonic()
    try:
        chunks = await client.completions.create(
            model=model, prompt=body["prompt"], stream=True, stream_options={"include_usage": True}, extra_body=body
        )
        async for chunk in chunks:
            result.add_chunk(chunk.model_dump(warnings=False), time.monotonic() - sent_at)
    except Exception as error:
        result.outcome = repr(error)
    return result


async def _kill_forever(
    server: Server, relay: LossyRelay, rng: random.Random, mean_seconds: float, kills: Counter[str]
) -> None:
    while True:
        for kind in rng.sample(_VICTIMS, len(_VICTIMS)):
            await asyncio.sleep(rng.expovariate(1 / mean_seconds))
            if kind == "connections":
                relay.cut(rng, _CUT_FRACTION)
            elif processes := [process for role, process in server.roles().items() if role.startswith(kind)]:
                server.signal(rng.choice(processes).pid)
            else:
                continue
            kills[kind] += 1


async def _run(
    server: Server, bodies: list[dict[str, Any]], rng: random.Random, mean_seconds: float
) -> tuple[list[ClientResult], Counter[str]]:
    relay = LossyRelay(urlsplit(server.url).port or 0)
    http_client = openai.DefaultAsyncHttpxClient(transport=AsyncResumingTransport())
    url = await relay.start()
    limit = asyncio.Semaphore(_CLIENTS)
    kills = Counter[str]()

    async def stream_one(body: dict[str, Any]) -> ClientResult:
        async with limit:
            return await _stream(client, server.model, body)

    async with openai.AsyncOpenAI(
        base_url=f"{url}/v1", api_key="none", max_retries=_MAX_RETRIES, http_client=http_client
    ) as client:
        killing = asyncio.create_task(_kill_forever(server, relay, rng, mean_seconds, kills))
        results = await asyncio.gather(*map(stream_one, bodies))
        killing.cancel()
    return results, kills


def main(
    streams: int = 5000,
    max_tokens: int = 24,
    mean_seconds_between_kills: float = 6.0,
    seed: int = 0,
    model: str = SMALL_MODEL,
) -> None:
    report = LoadTestReport("chaos", f"measured on {model}: 2 routers, 2 replicas, {_CLIENTS} clients at a time")
    distinct = [seeded_request(index, max_tokens) for index in range(_DISTINCT_REQUESTS)]
    bodies = [distinct[index % len(distinct)] for index in range(streams)]
    with Server(model, routers=2, min_replicas=2, threads=1) as server:
        reference = stream_completions(
            server, [body | {"speculation": {"max_depth": 0}} for body in distinct], _CLIENTS
        )
        started_at = time.monotonic()
        results, kills = asyncio.run(_run(server, bodies, random.Random(seed), mean_seconds_between_kills))
        report.note("seconds", time.monotonic() - started_at)
        report.path(".log").write_text(server.log())
    report.check("kills", kills, kills.keys() == set(_VICTIMS))
    report.note("a stream's longest pause, seconds", percentiles([result.max_pause_seconds for result in results]))
    endings = Counter(result.outcome for result in results)
    report.check("none lost", endings, endings == {"complete": streams})
    changed = sum(result.content != reference[index % len(distinct)].content for index, result in enumerate(results))
    report.at_most("streams whose text or logprobs changed", changed, 0)
    report.at_most("processes left behind", len(server.survivors), 0)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
