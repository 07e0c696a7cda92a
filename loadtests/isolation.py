"""Measures how much a long prompt, a request with many choices or a caller who floods holds up the others."""

import asyncio
import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import aiohttp
import typer

from loadtests.clients import open_session, random_request
from loadtests.llama_cpp import DEFAULT_FOLDER, LlamaCpp
from loadtests.models import GRANITE
from loadtests.report import LoadTestReport
from loadtests.server import Server
from loadtests.time_sharing import TimeSharedServers
from loadtests.watched_stream import WatchedStream
from raydec.bench.remote import read_sse_chunks

_LONG_TOKENS = 3000
_SHORT_TOKENS = 20
_SHORT_SENT_AT = 0.4  # as a share of the long prompt's time alone
_GAP = "a running stream's longest gap, against its calm one"
_WAIT = "a 20-token request's wait beside the stream, as a share of the long prompt's time"
_WAIT_WITHOUT_STREAM = "the same with no stream running"
_SLOWDOWN = "the long prompt's own time, against alone"
_TARGETS = {_GAP: 8, _WAIT: 0.1, _WAIT_WITHOUT_STREAM: 0.1, _SLOWDOWN: 1.6}
_CHOICES_PROMPT_TOKENS = 120
_FLOOD_STREAMS = 400
_FLOOD_OUTPUT_TOKENS = 48
_FLOOD_SECONDS = 60
_FLOOD_WARM_UP_SECONDS = 10
_indexes = itertools.count()


async def _first_token_seconds(session: aiohttp.ClientSession, url: str, prompt_tokens: int, **options: Any) -> float:
    """Sends a new prompt, and returns the time until every choice has its one token."""
    started_at = time.monotonic()
    body = random_request(next(_indexes), prompt_tokens, 1) | options
    async with session.post(f"{url}/v1/completions", json=body) as response:
        response.raise_for_status()
        await response.read()
    return time.monotonic() - started_at


async def _beside_a_long_prompt(url: str, short_delay: float) -> dict[str, float]:
    """The prompt counts as alone with only the short request beside it, whose own time is taken off."""
    async with open_session() as session:
        short_alone = await _first_token_seconds(session, url, _SHORT_TOKENS)

        async def long_and_short() -> tuple[float, float]:
            long = asyncio.create_task(_first_token_seconds(session, url, _LONG_TOKENS))
            await asyncio.sleep(short_delay)
            short_seconds = await _first_token_seconds(session, url, _SHORT_TOKENS)
            return await long, short_seconds

        alone, short_without_stream = await long_and_short()
        alone -= short_alone
        async with WatchedStream(session, url) as stream:
            long, short = await long_and_short()
            gap_ratio = await stream.longest_gap_ratio()
    return {
        _GAP: gap_ratio,
        _WAIT: short / long,
        _WAIT_WITHOUT_STREAM: short_without_stream / alone,
        _SLOWDOWN: long / alone,
        "seconds of the long prompt alone": alone,
        "seconds of the calm gap": stream.calm_gap,
    }


async def _estimate_long_seconds(url: str) -> float:
    async with open_session() as session:
        return 10 * await _first_token_seconds(session, url, _LONG_TOKENS // 10)


async def _measure_choices(report: LoadTestReport, url: str) -> None:
    async with open_session() as session:
        ratios = [
            await _first_token_seconds(session, url, _CHOICES_PROMPT_TOKENS, n=4)
            / await _first_token_seconds(session, url, _CHOICES_PROMPT_TOKENS)
            for _ in range(5)
        ]
        report.at_most("n: 4 against n: 1, until every choice has a token", statistics.median(ratios), 1.3)
        body = random_request(next(_indexes), _SHORT_TOKENS, 2000) | {"n": 128, "stream": True}
        async with session.post(f"{url}/v1/completions", json=body):
            await asyncio.sleep(5)
            for priority in (-5, 0):
                seconds = await _first_token_seconds(session, url, _SHORT_TOKENS, priority=priority)
                report.note(f"seconds to answer at priority {priority} beside n: 128", seconds)


async def _measure_flood(report: LoadTestReport, url: str, max_running: int) -> None:
    """The flood starts first and marks its requests urgent. The other caller could fill the replica too."""
    tokens: defaultdict[str, int] = defaultdict(int)

    async def keep_asking(session: aiohttp.ClientSession, key: str, priority: int) -> None:
        headers = {"Authorization": f"Bearer {key}"}
        while True:
            body = random_request(next(_indexes), _SHORT_TOKENS, _FLOOD_OUTPUT_TOKENS) | {"priority": priority}
            body |= {"stream": True, "stream_options": {"continuous_usage_stats": True}}
            async with session.post(f"{url}/v1/completions", json=body, headers=headers) as response:
                if response.status == 429:
                    await asyncio.sleep(int(response.headers["Retry-After"]))
                    continue
                response.raise_for_status()
                num_counted = 0
                async for chunk in read_sse_chunks(response):
                    tokens[key] += chunk["usage"]["total_tokens"] - num_counted
                    num_counted = chunk["usage"]["total_tokens"]

    async with open_session() as session, asyncio.TaskGroup() as group:
        tasks = [group.create_task(keep_asking(session, "flooder", -9)) for _ in range(_FLOOD_STREAMS)]
        await asyncio.sleep(_FLOOD_WARM_UP_SECONDS)
        tasks += [group.create_task(keep_asking(session, "other", 0)) for _ in range(max_running)]
        tokens.clear()
        await asyncio.sleep(_FLOOD_SECONDS)
        for task in tasks:
            task.cancel()
    report.note("tokens served in the flood", tokens)
    report.at_least("the other caller's tokens, over a fair share", 2 * tokens["other"] / sum(tokens.values()), 0.8)


def main(model: str = GRANITE, rounds: int = 3, peer: bool = True, others: bool = True) -> None:
    """Measure MODEL with default settings, beside llama.cpp. --no-others leaves out the choices and the flood."""
    report = LoadTestReport("isolation", f"measured through HTTP on {model}; medians of {rounds} rounds")
    with TimeSharedServers() as servers:
        contenders = {"raydec": servers.start(Server(model))}
        if peer:
            llama_cpp = LlamaCpp(DEFAULT_FOLDER)
            contenders["llama.cpp"] = servers.start(llama_cpp.server(llama_cpp.gguf(model), "-c", "16384"))
        findings = defaultdict(list)
        for _, (name, server) in itertools.product(range(rounds), contenders.items()):
            servers.activate(server)
            short_delay = _SHORT_SENT_AT * asyncio.run(_estimate_long_seconds(server.url))
            for label, value in asyncio.run(_beside_a_long_prompt(server.url, short_delay)).items():
                findings[name, label].append(value)
        for (name, label), values in findings.items():
            if name == "raydec" and label in _TARGETS:
                report.at_most(f"{name}: {label}", statistics.median(values), _TARGETS[label])
            report.note(f"{name}: {label}, in each round", values)
        if others:
            servers.activate(contenders["raydec"])
            asyncio.run(_measure_choices(report, contenders["raydec"].url))
    if others:
        with tempfile.TemporaryDirectory() as folder:
            keys_file = Path(folder, "keys.yaml")
            keys_file.write_text("keys: {flooder: flooder, other: other}")
            with Server(model, api_keys_file=keys_file) as server:
                asyncio.run(_measure_flood(report, server.url, max_running=64))
    report.finish()


if __name__ == "__main__":
    typer.run(main)
