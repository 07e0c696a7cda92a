"""One request's output in a router. This is the only place that merges a request's deltas into chunks."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from raydec.api.backend import ApiError, Usage
from raydec.core.request import RequestUpdate, SpeculationStats
from raydec.core.routing.stream_table import RoutedStream
from raydec.core.speculation.prediction_matcher import PredictionMatcher
from raydec.inputs.request import ProcessedRequest
from raydec.telemetry.request_telemetry import RequestTelemetry
from raydec.text.stream import Delta, TextStream


class HandleCall(Awaitable[str | None], Protocol):
    """An open call to `Replica.generate`. Its result is None, or the reason that the attempt failed."""

    def cancel(self) -> object: ...


class Failover(NamedTuple):
    """A failover that is under way: the stream has lost a replica, and has had no token from another yet."""

    since: float  # in seconds since the epoch
    lost_replica: str
    cause: str


@dataclass(eq=False, kw_only=True)
class ChoiceStream(RoutedStream):
    """One choice of a request. Its detokeniser and parser live here in the router, so they survive a failover."""

    request_output: "RoutedRequestOutput"
    index: int  # among all of the request's choices
    text: TextStream
    prediction_matcher: PredictionMatcher | None
    handle_call: HandleCall | None = None  # of the current attempt
    timeout: asyncio.TimerHandle | None = None  # of what it is waiting for: a replica, or its last tokens
    last_activity_at: float = 0.0  # its last dispatch or token, in seconds since the epoch
    failover: Failover | None = None
    was_dispatched: bool = False

    def clear_timeout(self) -> None:
        if self.timeout:
            self.timeout.cancel()
            self.timeout = None


class RoutedRequestOutput:
    """The API's `RequestOutput` for one request: the tracker puts tokens in, and the HTTP response takes text out.

    Deltas are merged until the response takes them, so a slow client gets larger chunks and never stalls an engine.
    """

    def __init__(
        self,
        request: ProcessedRequest,
        telemetry: RequestTelemetry,
        on_close: Callable[["RoutedRequestOutput"], None],
        chunk_interval_seconds: Callable[[], float],
    ) -> None:
        self.request = request
        self.telemetry = telemetry
        self.choices: list[ChoiceStream] = []
        self.deadline: asyncio.TimerHandle | None = None
        self._on_close = on_close
        self._chunk_interval_seconds = chunk_interval_seconds
        self._next_chunk_at = 0.0
        self._unsent: dict[int, Delta] = {}  # by choice index
        self._chunk_ready = asyncio.Event()
        self._error: ApiError | None = None
        self._closed = False

    def put(self, stream: ChoiceStream, update: RequestUpdate) -> None:
        """Turns one step's tokens into text, and adds it to the next chunk."""
        is_first = not stream.text.tokens
        if is_first:
            counts_prompt = stream.request.choice == 0
            self.telemetry.on_first_token(len(stream.request.prompt), update.cached_tokens, counts_prompt)
        delta = stream.text.push(update)
        if stream.prediction_matcher:
            stream.prediction_matcher.extend(delta.tokens)
        self.telemetry.metrics.generation_tokens.inc(len(delta.tokens))
        if update.speculation.drafted:
            self.telemetry.metrics.record_drafts(update.speculation.drafted, len(delta.tokens) - 1)
        if stream.index in self._unsent:
            self._unsent[stream.index].extend(delta)
        else:
            self._unsent[stream.index] = delta
        if is_first or delta.finish_reason or time.monotonic() >= self._next_chunk_at:
            self._chunk_ready.set()

    def fail(self, error: ApiError) -> None:
        """Ends the request with an error, which `next` raises after any text that came before it."""
        if not self._closed and not self._finished:
            self._error = error
            self.close()

    async def next(self) -> dict[int, Delta]:
        """Waits for the next chunk, and returns its delta for each choice. An empty result marks the end."""
        if not self._finished and not self._closed:
            await self._chunk_ready.wait()
        if self._error and not self._unsent:
            raise self._error
        self._chunk_ready.clear()
        self._next_chunk_at = time.monotonic() + self._chunk_interval_seconds()
        deltas = self._unsent
        self._unsent = {}
        return deltas

    async def complete(self) -> dict[int, Delta]:
        """Waits until every choice has finished, and returns all of the output as one chunk."""
        self._next_chunk_at = math.inf
        while not self._finished and not self._closed:
            await self._chunk_ready.wait()
            self._chunk_ready.clear()
        if self._error:
            raise self._error
        return self._unsent

    def usage(self) -> Usage:
        one_per_prompt = [stream for stream in self.choices if stream.request.choice == 0]
        matchers = [stream.prediction_matcher for stream in self.choices if stream.prediction_matcher]
        accepted_prediction_tokens = sum(matcher.accepted for matcher in matchers)
        return Usage(
            prompt_tokens=sum(len(stream.request.prompt) for stream in one_per_prompt),
            cached_tokens=sum(stream.text.cached_tokens for stream in one_per_prompt),
            completion_tokens=sum(len(stream.text.tokens) for stream in self.choices),
            speculation=sum((stream.text.speculation for stream in self.choices), SpeculationStats()),
            reasoning_tokens=sum(stream.text.reasoning_tokens for stream in self.choices),
            accepted_prediction_tokens=accepted_prediction_tokens,
            rejected_prediction_tokens=len(self.request.prediction) * len(self.choices) - accepted_prediction_tokens,
        )

    def close(self) -> None:
        """Cancels the choices that are still queued or running, and reports the request. A second call does nothing."""
        if self._closed:
            return
        self._closed = True
        self._chunk_ready.set()
        if self.deadline:
            self.deadline.cancel()
        self._on_close(self)
        usage = self.usage()
        finish_reasons = [stream.text.finish_reason for stream in self.choices if stream.text.finish_reason]
        self.telemetry.on_finish(
            finish_reasons,
            usage.prompt_tokens,
            usage.cached_tokens,
            usage.completion_tokens,
            usage.speculation,
            self._error_code(),
        )

    @property
    def _finished(self) -> bool:
        return all(stream.text.finish_reason for stream in self.choices)

    def _error_code(self) -> str | None:
        if self._error:
            return self._error.code
        return None if self._finished else "cancelled"
