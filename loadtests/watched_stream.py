"""A small stream that runs beside whatever a load test does, and records when each of its chunks arrives."""

import asyncio
import itertools
import statistics
import time
from typing import Any, Self

import aiohttp

from raydec.bench.remote import read_sse_chunks

_CALM_SECONDS = 3.0
# Sampled at a high temperature, so that speculation adds little to its speed.
_BODY = {"prompt": "Once upon a time", "max_tokens": 3000, "ignore_eos": True, "temperature": 1.5, "seed": 1}


class WatchedStream:
    """Entering it starts the stream, and waits until its calm gap has been measured."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url
        self._chunk_times: list[float] = []

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._read())
        while not self._chunk_times or time.monotonic() < self._chunk_times[0] + _CALM_SECONDS:
            await self._wait()
        self.calm_gap = statistics.median(self._gaps())
        del self._chunk_times[:-1]
        return self

    async def __aexit__(self, *_: Any) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def longest_gap_ratio(self) -> float:
        """Waits for the next chunk, and returns the longest gap since the calm, over the calm's median."""
        num_chunks = len(self._chunk_times)
        while len(self._chunk_times) == num_chunks:
            await self._wait()
        return max(self._gaps()) / self.calm_gap

    def _gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self._chunk_times)]

    async def _wait(self) -> None:
        await asyncio.sleep(0.05)
        if self._task.done():
            raise RuntimeError("the watched stream has ended") from self._task.exception()

    async def _read(self) -> None:
        async with self._session.post(f"{self._url}/v1/completions", json=_BODY | {"stream": True}) as response:
            response.raise_for_status()
            async for _ in read_sse_chunks(response):
                self._chunk_times.append(time.monotonic())
