"""A contender behind an OpenAI-compatible API."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import aiohttp

from raydec.bench.rounds import Sample
from raydec.bench.workloads import Chat
from raydec.core.errors import SetupError

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=900)


async def events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    async for line in response.content:
        if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
            yield json.loads(line[5:])


def _accepted(chunk: dict[str, Any]) -> int | None:
    if "speculation" in chunk:
        return int(chunk["speculation"]["accepted"])
    return chunk["timings"].get("draft_n_accepted", 0) if "timings" in chunk else None  # llama.cpp's


@dataclass
class RemoteServer:
    name: str
    url: str
    model: str | None = None  # by default, the first that it lists
    api_key: str | None = field(default=None, repr=False)
    body: dict[str, Any] = field(default_factory=dict)  # added to each request

    def __post_init__(self) -> None:
        self.url = (self.url if "://" in self.url else f"http://{self.url}").rstrip("/").removesuffix("/v1") + "/v1"

    def run(self, chats: list[Chat], streams: int, max_tokens: int) -> list[Sample]:
        try:
            return asyncio.run(self._run(chats, streams, max_tokens))
        except SetupError:
            raise
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SetupError(f"{self.url} did not answer: {error or type(error).__name__}") from error
        except (ValueError, LookupError, TypeError) as error:
            raise SetupError(f"{self.url} does not speak OpenAI's API: {error!r}") from error

    async def _run(self, chats: list[Chat], streams: int, max_tokens: int) -> list[Sample]:
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(headers=headers, timeout=_TIMEOUT, connector=connector) as session:
            if self.model is None:
                async with session.get(f"{self.url}/models") as response:
                    await self._check(response)
                    self.model = json.loads(await response.read())["data"][0]["id"]
            slots = asyncio.Semaphore(streams)

            async def ask(chat: Chat) -> Sample:
                async with slots:
                    return await self._ask(session, chat, max_tokens)

            return await asyncio.gather(*map(ask, chats))

    async def _check(self, response: aiohttp.ClientResponse) -> None:
        if response.status != 200:
            raise SetupError(
                f"{self.url} answered {response.status}: {' '.join((await response.text()).split())[:300]}"
            )

    async def _ask(self, session: aiohttp.ClientSession, chat: Chat, max_tokens: int) -> Sample:
        body = {"model": self.model, "messages": chat, "max_tokens": max_tokens, "temperature": 0} | self.body
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        sent, arrivals, totals = perf_counter(), [], None
        async with session.post(f"{self.url}/chat/completions", json=body) as response:
            await self._check(response)
            async for chunk in events(response):
                if chunk.get("error"):
                    raise SetupError(f"{self.url} ended a stream with an error: {chunk['error']}")
                for choice in chunk.get("choices") or []:
                    if choice.get("finish_reason") or any(v for k, v in choice["delta"].items() if k != "role"):
                        arrivals.append(perf_counter())
                totals = chunk if chunk.get("usage") else totals
        if not totals or not arrivals:  # a chunk may hold several tokens, so counting chunks would mislead
            raise SetupError(f"{self.url} sent no usage with its stream, so its tokens can't be counted")
        usage = totals["usage"]
        return Sample(
            sent, arrivals[0], arrivals[-1], usage["prompt_tokens"], usage["completion_tokens"], _accepted(totals)
        )
