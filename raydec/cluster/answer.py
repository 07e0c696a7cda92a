"""One API call inside a router: a stream for each choice, and what has arrived for the client."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raydec.api.backend import ApiError, Call, Usage
from raydec.core.dispatch import Ticket
from raydec.core.request import Request, Speculation, Update
from raydec.telemetry.call_record import CallRecord
from raydec.text.stream import Delta, TextStream


@dataclass(eq=False)
class Stream:
    """One choice. Its text state, and the tokens in it, are the journal that a failover resumes from."""

    answer: "RoutedAnswer"
    index: int
    request: Request
    text: TextStream
    ticket: Ticket
    attempt: str | None = None  # the request id under which a replica now serves it
    call: Any = None  # that attempt's open handle call
    heard_at: float = 0.0
    lost: tuple[float, str, str] | None = None  # since when, on which replica, and why
    placed: bool = False
    timer: asyncio.TimerHandle | None = None


class RoutedAnswer:
    def __init__(self, call: Call, record: CallRecord, stop: Callable[[Stream], None]) -> None:
        self.call, self.record = call, record
        self.streams: list[Stream] = []
        self.deadline: asyncio.TimerHandle | None = None
        self._stop = stop
        self._deltas: dict[int, Delta] = {}  # merged while the client is slow
        self._changed = asyncio.Event()
        self._error: ApiError | None = None
        self._closed = False

    def deliver(self, stream: Stream, update: Update) -> None:
        if not stream.text.tokens:
            self.record.first_token(len(stream.request.prompt), update.cached_tokens, stream.request.choice == 0)
        delta = stream.text.push(update)
        self.record.metrics.generation_tokens.inc(len(delta.tokens))
        self.record.metrics.record_step(Speculation(1, update.speculation.drafted, len(delta.tokens) - 1))
        self._deltas.setdefault(stream.index, Delta()).extend(delta)
        self._changed.set()

    def fail(self, error: ApiError) -> None:
        if not self._closed and not self._complete:
            self._error = error
            self.close()

    @property
    def _complete(self) -> bool:
        return all(stream.text.finish_reason for stream in self.streams)

    async def next(self) -> dict[int, Delta]:
        while not self._deltas and not self._complete:
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()
        deltas, self._deltas = self._deltas, {}
        return deltas

    def usage(self) -> Usage:
        firsts = [stream for stream in self.streams if stream.request.choice == 0]  # a prompt counts once
        return Usage(
            sum(len(stream.request.prompt) for stream in firsts),
            sum(stream.text.cached_tokens for stream in firsts),
            sum(len(stream.text.tokens) for stream in self.streams),
            sum((stream.text.speculation for stream in self.streams), Speculation()),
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
