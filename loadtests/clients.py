"""Streaming clients for the load scenarios: prompt ones, slow ones, and ones that leave."""

import asyncio
import random
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from loadtests.server import Server
from raydec.bench.remote import events
from raydec.bench.workloads import BUILT_IN, MIXED, read_workloads, select

PROMPTS = [chat[0]["content"] for chat in select(read_workloads(BUILT_IN), [MIXED])[MIXED]]


@dataclass
class Heard:
    """What one client saw. `ending` is complete, refused, left, or else what went wrong."""

    ending: str = "ended silently"
    first_token_seconds: float | None = None
    decode_seconds: float = 0.0  # from its first chunk to its last
    longest_pause: float = 0.0
    tokens: int = 0
    texts: dict[int, str] = field(default_factory=dict)  # by choice
    logprobs: dict[int, list[float]] = field(default_factory=dict)

    @property
    def content(self) -> object:
        return self.texts, self.logprobs, self.tokens


def open_session() -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(sock_read=900))


async def listen(
    session: aiohttp.ClientSession,
    server: Server,
    body: dict[str, Any],
    pause: float = 0.0,
    timeout: float | None = None,
) -> Heard:
    """Streams a completion, waiting `pause` after each chunk, and hanging up after `patience` seconds."""
    heard, sent = Heard(), time.monotonic()
    last, body = sent, body | {"stream": True, "stream_options": {"include_usage": True}}
    try:
        async with asyncio.timeout(timeout), session.post(f"{server.url}/v1/completions", json=body) as response:
            if response.status != 200:
                refused = response.status in (429, 503) and "Retry-After" in response.headers
                return Heard(
                    "refused" if refused else f"{response.status}: {await response.text()}", time.monotonic() - sent
                )
            async for chunk in events(response):
                if "error" in chunk:
                    heard.ending = chunk["error"]["message"]
                elif chunk.get("usage"):
                    heard.ending, heard.tokens = "complete", chunk["usage"]["completion_tokens"]
                for choice in chunk.get("choices", []):
                    heard.texts[choice["index"]] = heard.texts.get(choice["index"], "") + choice["text"]
                    if choice["logprobs"]:
                        heard.logprobs.setdefault(choice["index"], []).extend(choice["logprobs"]["token_logprobs"])
                now = time.monotonic()
                if heard.first_token_seconds is None:
                    heard.first_token_seconds, last = now - sent, now
                heard.longest_pause, last = max(heard.longest_pause, now - last), now
                heard.decode_seconds = now - sent - heard.first_token_seconds
                if pause:
                    await asyncio.sleep(pause)
    except aiohttp.ClientError as error:
        heard.ending = repr(error)
    except TimeoutError:
        heard.ending = "left"
    return heard


def listen_to_all(server: Server, bodies: list[dict[str, Any]], streams: int) -> list[Heard]:
    async def run() -> list[Heard]:
        slots = asyncio.Semaphore(streams)

        async def one(body: dict[str, Any]) -> Heard:
            async with slots:
                return await listen(session, server, body)

        async with open_session() as session:
            return await asyncio.gather(*map(one, bodies))

    return asyncio.run(run())


def random_request(index: int, prompt: int, output: int) -> dict[str, Any]:
    """Of exactly these lengths."""
    tokens = random.Random(index).choices(range(1000, 20000), k=prompt)
    return {"prompt": tokens, "max_tokens": output, "ignore_eos": True, "seed": index}


def seeded_request(index: int, max_tokens: int) -> dict[str, Any]:
    """Greedy or sampled, some with penalties, a stop string or two choices."""
    body = {"prompt": PROMPTS[index % len(PROMPTS)][:160], "seed": index, "max_tokens": max_tokens, "logprobs": 0}
    variants: list[dict[str, Any]] = [
        {"temperature": 0},
        {"temperature": 0.8, "top_p": 0.95},
        {"frequency_penalty": 0.5, "repetition_penalty": 1.1},
        {"n": 2},
        {"stop": [" of the", "ing to "]},
    ]
    return body | {"min_tokens": max_tokens // 2} | variants[index % len(variants)]
