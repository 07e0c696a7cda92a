"""Streaming HTTP clients for load tests, which can also read slowly or disconnect early, and requests for them."""

import asyncio
import random
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from loadtests.server import Server
from raydec.bench.remote import read_sse_chunks
from raydec.bench.workloads import BUILT_IN_PROMPTS, MIXED, read_workloads, select_workloads

_PROMPTS = [chat[0]["content"] for chat in select_workloads(read_workloads(BUILT_IN_PROMPTS), [MIXED])[MIXED]]
_MAX_PROMPT_CHARACTERS = 160
_ORDINARY_TOKEN_IDS = range(1000, 20000)  # within any real vocabulary, and clear of its special tokens
_READ_TIMEOUT_SECONDS = 900


@dataclass
class ClientResult:
    """What one client received for one streamed completion."""

    # "complete"; "refused" (a 429 or 503 with Retry-After); "left" (the client disconnected); or else the error.
    outcome: str = "ended silently"
    first_token_seconds: float | None = None  # from sending the request to its first chunk, or to an error status
    decode_seconds: float = 0.0  # from the first chunk to the last
    max_pause_seconds: float = 0.0  # the longest time between two chunks, in seconds
    tokens: int = 0  # the completion tokens that the server reported
    texts: dict[int, str] = field(default_factory=dict)  # by choice
    logprobs: dict[int, list[float]] = field(default_factory=dict)  # by choice

    @property
    def content(self) -> object:
        """Everything but the timings. Two runs of a seeded request must agree on it."""
        return self.texts, self.logprobs, self.tokens

    def add_chunk(self, chunk: dict[str, Any], elapsed_seconds: float) -> None:
        """Takes in one server-sent event, which arrived this long after the request was sent."""
        if "error" in chunk:
            self.outcome = chunk["error"]["message"]
        elif chunk.get("usage"):
            self.outcome = "complete"
            self.tokens = chunk["usage"]["completion_tokens"]
        for choice in chunk.get("choices", []):
            index = choice["index"]
            self.texts[index] = self.texts.get(index, "") + choice["text"]
            if choice["logprobs"]:
                self.logprobs.setdefault(index, []).extend(choice["logprobs"]["token_logprobs"])

        if self.first_token_seconds is None:
            self.first_token_seconds = elapsed_seconds
        decode_seconds = elapsed_seconds - self.first_token_seconds
        self.max_pause_seconds = max(self.max_pause_seconds, decode_seconds - self.decode_seconds)
        self.decode_seconds = decode_seconds


def open_session() -> aiohttp.ClientSession:
    """Returns a session that opens a new connection for each request, with no limit on their number."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(sock_read=_READ_TIMEOUT_SECONDS))


async def stream_completion(
    session: aiohttp.ClientSession,
    server: Server,
    body: dict[str, Any],
    pause: float = 0.0,
    timeout: float | None = None,
) -> ClientResult:
    """Streams one completion. It sleeps `pause` seconds after each chunk, and disconnects after `timeout` seconds."""
    result = ClientResult()
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    sent_at = time.monotonic()
    try:
        async with asyncio.timeout(timeout), session.post(f"{server.url}/v1/completions", json=body) as response:
            if response.status != 200:
                refused = response.status in (429, 503) and "Retry-After" in response.headers
                result.outcome = "refused" if refused else f"{response.status}: {await response.text()}"
                result.first_token_seconds = time.monotonic() - sent_at
                return result
            async for chunk in read_sse_chunks(response):
                result.add_chunk(chunk, time.monotonic() - sent_at)
                if pause:
                    await asyncio.sleep(pause)
    except aiohttp.ClientError as error:
        result.outcome = repr(error)
    except TimeoutError:
        result.outcome = "left"
    return result


def stream_completions(server: Server, bodies: list[dict[str, Any]], streams: int) -> list[ClientResult]:
    """Streams a completion for each body, at most `streams` at a time, and returns the results in the same order."""

    async def stream_all() -> list[ClientResult]:
        limit = asyncio.Semaphore(streams)

        async def stream_one(body: dict[str, Any]) -> ClientResult:
            async with limit:
                return await stream_completion(session, server, body)

        async with open_session() as session:
            return await asyncio.gather(*map(stream_one, bodies))

    return asyncio.run(stream_all())


def random_request(index: int, prompt_tokens: int, output_tokens: int) -> dict[str, Any]:
    """Returns a request body with a random prompt, seeded by `index`, and exactly these numbers of tokens."""
    prompt = random.Random(index).choices(_ORDINARY_TOKEN_IDS, k=prompt_tokens)
    return {"prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True, "seed": index}


def seeded_request(index: int, max_tokens: int) -> dict[str, Any]:
    """Returns a reproducible request body with a real prompt. Successive indexes cycle through the variants below."""
    body = {
        "prompt": _PROMPTS[index % len(_PROMPTS)][:_MAX_PROMPT_CHARACTERS],
        "seed": index,
        "max_tokens": max_tokens,
        "min_tokens": max_tokens // 2,
        "logprobs": 0,
    }
    variants: list[dict[str, Any]] = [
        {"temperature": 0},
        {"temperature": 0.8, "top_p": 0.95},
        {"frequency_penalty": 0.5, "repetition_penalty": 1.1},
        {"n": 2},
        {"stop": [" of the", "ing to "]},
    ]
    return body | variants[index % len(variants)]
