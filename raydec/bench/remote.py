"""Measures a server through its OpenAI-compatible chat API, with streaming requests."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import aiohttp

from raydec.bench.rounds import RequestTiming
from raydec.bench.workloads import Chat
from raydec.core.errors import SetupError

_CONNECT_TIMEOUT_SECONDS = 10
_READ_TIMEOUT_SECONDS = 900  # the longest silence within a response
_MAX_ERROR_CHARACTERS = 300  # of an error response's body, quoted in our own message
_OVERLOAD_STATUSES = (429, 503)

_TimeRequest = Callable[[aiohttp.ClientSession, int], Awaitable[RequestTiming | None]]  # takes the request's index


class _OverloadError(SetupError):
    """The server refused a request because it has too many."""


async def read_sse_chunks(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    """Yields the JSON chunk in each server-sent event of a streaming response."""
    async for line in response.content:
        if line.startswith(b"data:"):
            data = line.removeprefix(b"data:")
            if data.strip() != b"[DONE]":
                yield json.loads(data)


def _accepted_tokens(usage_chunk: dict[str, Any]) -> int | None:
    """Reads the number of accepted draft tokens, which raydec and llama.cpp each report in a field of their own."""
    if "speculation" in usage_chunk:
        return int(usage_chunk["speculation"]["accepted"])
    if "timings" in usage_chunk:
        return usage_chunk["timings"].get("draft_n_accepted", 0)
    return None


def _carries_output(choice: dict[str, Any]) -> bool:
    """Whether a streamed choice shows that a token was generated. One with only the role doesn't."""
    return bool(choice.get("finish_reason")) or any(value for key, value in choice["delta"].items() if key != "role")


@dataclass
class RemoteServer:
    """A contender that is any OpenAI-compatible server. Its `url` may leave out the scheme and the /v1."""

    name: str
    url: str
    model: str | None = None  # by default, the first that the server lists
    api_key: str | None = field(default=None, repr=False)
    extra_body: dict[str, Any] = field(default_factory=dict)  # added to each request

    def __post_init__(self) -> None:
        url = self.url if "://" in self.url else f"http://{self.url}"
        self.url = url.rstrip("/").removesuffix("/v1") + "/v1"

    def run(self, chats: list[Chat], streams: int, max_tokens: int) -> list[RequestTiming]:
        concurrency_limit = asyncio.Semaphore(streams)

        async def time_request(session: aiohttp.ClientSession, index: int) -> RequestTiming:
            async with concurrency_limit:
                return await self._time_request(session, chats[index], max_tokens)

        return self._run(time_request, len(chats))

    def run_at(self, chats: list[Chat], arrival_seconds: list[float], max_tokens: int) -> list[RequestTiming]:
        async def time_request(session: aiohttp.ClientSession, index: int) -> RequestTiming | None:
            await asyncio.sleep(arrival_seconds[index])
            with suppress(_OverloadError):
                return await self._time_request(session, chats[index], max_tokens)
            return None

        return self._run(time_request, len(chats))

    def _run(self, time_request: _TimeRequest, num_requests: int) -> list[RequestTiming]:
        try:
            return asyncio.run(self._run_all(time_request, num_requests))
        except SetupError:  # a ValueError too, which must not be rewrapped below
            raise
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SetupError(f"{self.url} did not answer: {error or type(error).__name__}") from error
        except (ValueError, LookupError, TypeError) as error:
            raise SetupError(f"{self.url} does not speak OpenAI's API: {error!r}") from error

    async def _run_all(self, time_request: _TimeRequest, num_requests: int) -> list[RequestTiming]:
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_SECONDS, sock_read=_READ_TIMEOUT_SECONDS)
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(headers=headers, timeout=timeout, connector=connector) as session:
            if self.model is None:
                self.model = await self._first_model(session)
            timings = await asyncio.gather(*(time_request(session, index) for index in range(num_requests)))
            return [timing for timing in timings if timing]

    async def _first_model(self, session: aiohttp.ClientSession) -> str:
        async with session.get(f"{self.url}/models") as response:
            await self._raise_for_status(response)
            return json.loads(await response.read())["data"][0]["id"]

    async def _raise_for_status(self, response: aiohttp.ClientResponse) -> None:
        if response.status != 200:
            one_line = " ".join((await response.text()).split())
            error_type = _OverloadError if response.status in _OVERLOAD_STATUSES else SetupError
            raise error_type(f"{self.url} answered {response.status}: {one_line[:_MAX_ERROR_CHARACTERS]}")

    async def _time_request(self, session: aiohttp.ClientSession, chat: Chat, max_tokens: int) -> RequestTiming:
        body = {"model": self.model, "messages": chat, "max_tokens": max_tokens, "temperature": 0} | self.extra_body
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        output_times = []
        usage_chunk = None
        sent_at = perf_counter()
        async with session.post(f"{self.url}/chat/completions", json=body) as response:
            await self._raise_for_status(response)
            async for chunk in read_sse_chunks(response):
                if chunk.get("error"):
                    raise SetupError(f"{self.url} ended a stream with an error: {chunk['error']}")
                for choice in chunk.get("choices") or []:
                    if _carries_output(choice):
                        output_times.append(perf_counter())
                if chunk.get("usage"):
                    usage_chunk = chunk
        if not usage_chunk or not output_times:  # a chunk may hold several tokens, so counting chunks would mislead
            raise SetupError(f"{self.url} sent no usage with its stream, so its tokens can't be counted")
        return RequestTiming(
            sent_at=sent_at,
            first_token_at=output_times[0],
            last_token_at=output_times[-1],
            prompt_tokens=usage_chunk["usage"]["prompt_tokens"],
            output_tokens=usage_chunk["usage"]["completion_tokens"],
            accepted_tokens=_accepted_tokens(usage_chunk),
            gap_seconds=tuple(later - earlier for earlier, later in itertools.pairwise(output_times)),
        )
