"""One API call inside a router: a stream for each choice, and what has arrived for the client."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raydec.api.backend import ApiError, ProcessedRequest, Usage
from raydec.core.request import EngineRequest, RequestUpdate, Speculation
from raydec.core.routing.dispatch import QueueEntry
from raydec.core.speculation.prediction_matcher import PredictionMatcher
from raydec.telemetry.request_telemetry import RequestTelemetry
from raydec.text.stream import Delta, TextStream


@dataclass(eq=False)
class Stream:
    """One choice. Its text state, and the tokens in it, are the journal that a failover resumes from."""

    answer: "RoutedOutputStream"
    index: int
    request: EngineRequest
    text: TextStream
    entry: QueueEntry
    follower: PredictionMatcher | None  # of the prediction
    attempt: str | None = None  # the request id under which a replica now serves it
    call: Any = None  # that attempt's open handle call
    heard_at: float = 0.0
    lost: tuple[float, str, str] | None = None  # since when, on which replica, and why
    placed: bool = False
    timer: asyncio.TimerHandle | None = None


class RoutedOutputStream:
    def __init__(
        self, call: ProcessedRequest, record: RequestTelemetry, stop: Callable[[Stream], None], gap: Callable[[], float]
    ) -> None:
        """`gap` gives the least time between two chunks, for the router's present load."""
        self.call, self.record = call, record
        self.streams: list[Stream] = []
        self.deadline: asyncio.TimerHandle | None = None
        self._stop, self._gap = stop, gap
        self._due = 0.0  # when the next chunk may go
        self._deltas: dict[int, Delta] = {}  # merged while the client is slow
        self._changed = asyncio.Event()
        self._error: ApiError | None = None
        self._closed = False

    def deliver(self, stream: Stream, update: RequestUpdate) -> None:
        first = not stream.text.tokens
        if first:
            self.record.first_token(len(stream.request.prompt), update.cached_tokens, stream.request.choice == 0)
        delta = stream.text.push(update)
        if stream.follower:
            stream.follower.extend(delta.tokens)
        self.record.metrics.generation_tokens.inc(len(delta.tokens))
        if update.speculation.drafted:
            self.record.metrics.record_drafts(update.speculation.drafted, len(delta.tokens) - 1)
        if (unsent := self._deltas.setdefault(stream.index, delta)) is not delta:
            unsent.extend(delta)
        if first or delta.finish_reason or time.monotonic() >= self._due:
            self._changed.set()

    def fail(self, error: ApiError) -> None:
        if not self._closed and not self._complete:
            self._error = error
            self.close()

    @property
    def _complete(self) -> bool:
        return all(stream.text.finish_reason for stream in self.streams)

    async def next(self) -> dict[int, Delta]:
        if not self._complete and not self._closed:
            await self._changed.wait()
        if self._error and not self._deltas:
            raise self._error
        self._changed.clear()
        deltas, self._deltas, self._due = self._deltas, {}, time.monotonic() + self._gap()
        return deltas

    def usage(self) -> Usage:
        firsts = [stream for stream in self.streams if stream.request.choice == 0]  # a prompt counts once
        accepted = sum(stream.follower.accepted for stream in self.streams if stream.follower)
        return Usage(
            sum(len(stream.request.prompt) for stream in firsts),
            sum(stream.text.cached_tokens for stream in firsts),
            sum(len(stream.text.tokens) for stream in self.streams),
            sum((stream.text.speculation for stream in self.streams), Speculation()),
            sum(stream.text.reasoning_tokens for stream in self.streams),
            accepted,
            len(self.call.prediction) * len(self.streams) - accepted,
        )

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._changed.set()
        if self.deadline:
            self.deadline.cancel()
        for stream in self.streams:
            self._stop(stream)
        usage, reasons = (
            self.usage(),
            [stream.text.finish_reason for stream in self.streams if stream.text.finish_reason],
        )
        error = self._error.code if self._error else None if self._complete else "cancelled"
        self.record.finish(
            reasons, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens, usage.speculation, error
        )
