"""Carries a router's streams: queues them, places them, journals their tokens, and resumes them elsewhere."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any

from raydec.api.backend import ApiError, ProcessedRequest
from raydec.cluster.router.output_stream import RoutedOutputStream, Stream
from raydec.cluster.transport.messages import MISDIRECTED, Tokens
from raydec.core.request import EngineRequest
from raydec.core.routing.depth_cap import depth_cap
from raydec.core.routing.dispatch import Dispatcher, QueueEntry
from raydec.core.routing.drafter_choice import choose_drafter
from raydec.core.routing.scaling import Demand, DemandMeter
from raydec.core.settings import ServeSettings
from raydec.core.speculation.prediction_matcher import PredictionMatcher
from raydec.telemetry.request_telemetry import RequestTelemetry
from raydec.text.stream import TextStream
from raydec.text.tokenizer import Tokenizer

# Starts an attempt on a named replica. The result is awaitable, as Replica.generate is, and has cancel().
Send = Callable[[EngineRequest, str, dict[str, str]], Any]
_CHUNKS_A_SECOND = 600  # of a router: each costs it and its proxy most of a millisecond, so past this they are merged
_LAST_TOKENS_SECONDS = 10  # they travel apart from the call's result, and may come after it


class RequestTracker:
    def __init__(self, settings: ServeSettings, tokenizer: Tokenizer, send: Send, behind: Callable[[], bool]) -> None:
        """`behind` says whether tokens have arrived that haven't been heard yet."""
        self._behind = behind
        self._settings, self._tokenizer, self._send = settings, tokenizer, send
        self.dispatcher = Dispatcher(settings.max_running, settings.max_batch_tokens)
        self._meter = DemandMeter()
        self._streams: dict[QueueEntry, Stream] = {}
        self._attempts: dict[str, Stream] = {}
        self._watchers: set[asyncio.Task[None]] = set()
        self._serials = itertools.count()
        self._dispatch_due = False
        self.speedups: dict[str, float] = {}  # by drafter
        self._chance = Random()

    @property
    def full(self) -> bool:
        return self.dispatcher.queued >= self._settings.max_queue

    def start(self, call: ProcessedRequest, record: RequestTelemetry) -> RoutedOutputStream:
        answer = RoutedOutputStream(call, record, self._stop, lambda: len(self._attempts) / _CHUNKS_A_SECOND)
        for prompt, sampling in call.prompts * call.n:  # refused work is demand too
            self._meter.arrive(time.monotonic(), len(prompt), sampling)
        if self.full:
            error = ApiError(
                429, "queue_full", f"{self._settings.max_queue} requests are waiting already; try again soon"
            )
            record.finish([], 0, 0, 0, answer.usage().speculation, error.code)
            raise error
        for index, ((prompt, sampling), choice) in enumerate(itertools.product(call.prompts, range(call.n))):
            request = EngineRequest(
                call.id, prompt, sampling, choice=choice, priority=call.priority, grammar=call.grammar,
                prediction=call.prediction, score_prompt=call.score_prompt,
            )  # fmt: skip
            text = TextStream(self._tokenizer, sampling, [] if call.chat else prompt, call.parser_options)
            entry = QueueEntry((call.priority, next(self._serials)), prompt)
            stream = Stream(
                answer, index, request, text, entry, PredictionMatcher(call.prediction) if call.prediction else None
            )
            answer.streams.append(stream)
            self._streams[stream.entry] = stream
            self._enqueue(stream)
        if call.deadline_seconds:
            error = ApiError(504, "deadline_exceeded", "the request's deadline has passed", "deadline_ms")
            answer.deadline = asyncio.get_running_loop().call_later(call.deadline_seconds, answer.fail, error)
        self._dispatch()
        return answer

    def on_tokens(self, updates: Tokens) -> None:
        for update in updates:
            if (stream := self._attempts.get(update.request_id)) is None:
                continue  # from an attempt that was stopped or replaced
            self._end_failover(stream, stream.entry.replica)
            if update.error:
                stream.answer.fail(ApiError(400, "grammar_failed", f"the format can't be enforced: {update.error}"))
                continue
            stream.heard_at = time.time()
            stream.answer.deliver(stream, update)
            self.dispatcher.progress(stream.entry, len(update.tokens), bool(stream.text.finish_reason))
            if stream.text.finish_reason:
                self._meter.finish(len(stream.text.tokens))
                self._stop(stream, still_running=update.finish_reason is None)
        self._dispatch()

    def set_replicas(self, loads: dict[str, tuple[int, int]], alive: set[str]) -> None:
        """`loads` are the replicas that take work. Streams on one that isn't `alive` move."""
        self.dispatcher.set_replicas(loads)
        for stream in [stream for stream in self._attempts.values() if stream.entry.replica not in alive]:
            self._resume(stream, "the replica is gone or silent")
        self._dispatch()

    def demand(self) -> Demand:
        streams = [
            (
                entry.pending_prefill if entry.replica else len(entry.prompt),
                entry.num_output_tokens,
                stream.request.sampling,
            )
            for entry, stream in self._streams.items()
        ]
        return self._meter.read(time.monotonic(), streams)

    def _enqueue(self, stream: Stream) -> None:
        self.dispatcher.enqueue(stream.entry)
        if stream.timer is None:
            seconds = self._settings.max_wait_seconds
            error = ApiError(503, "no_replica", f"no replica took the request in {seconds} s")
            stream.timer = asyncio.get_running_loop().call_later(seconds, stream.answer.fail, error)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        for entry in list(self.dispatcher.assign()):
            stream = self._streams[entry]
            assert entry.replica and stream.timer
            stream.timer.cancel()
            stream.timer, stream.heard_at = None, time.time()
            stream.attempt = f"{stream.request.id}/{next(self._serials)}"
            depth = depth_cap(self._settings, stream.answer.call.max_depth, self.dispatcher.streams_per_replica())
            if not stream.placed:
                stream.placed = True
                stream.answer.record.placed(stream.index, entry.replica, depth)
            drafter = choose_drafter(self._settings, stream.answer.call.drafter, self.speedups, self._chance)
            output = list(stream.text.tokens)
            request = replace(stream.request, id=stream.attempt, max_depth=depth, output=output, drafter=drafter)
            stream.call = self._send(request, entry.replica, stream.answer.record.carrier)
            self._attempts[stream.attempt] = stream
            watcher = asyncio.create_task(self._watch(stream.attempt, stream.call))
            self._watchers.add(watcher)
            watcher.add_done_callback(self._watchers.discard)

    def _dispatch_soon(self) -> None:
        """Once, after the caller has withdrawn all that it means to."""
        if not self._dispatch_due:
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    async def _watch(self, attempt: str, call: Any) -> None:
        try:
            cause = await call
        except (Exception, asyncio.CancelledError) as error:  # Serve reports a cancelled call either way
            cause = f"the replica's call ended with {type(error).__name__}"
        if cause is None and attempt in self._attempts:
            cause, waited = "its last tokens were lost", 0
            while attempt in self._attempts and waited < _LAST_TOKENS_SECONDS:
                await asyncio.sleep(1)
                waited += not self._behind()
        self._fail_attempt(attempt, cause)

    def _fail_attempt(self, attempt: str, cause: str) -> None:
        if stream := self._attempts.get(attempt):
            self.dispatcher.drop_replica(stream.entry.replica or "")  # until the fleet's next look
            self._resume(stream, cause)
            self._dispatch_soon()

    def _resume(self, stream: Stream, cause: str) -> None:
        """Sampling noise depends only on the seed and the position, so another replica gives the same tokens."""
        if stream.attempt is None:
            return  # its call has failed meanwhile
        replica = stream.entry.replica or ""
        self._withdraw(stream, still_running=True)
        if cause != MISDIRECTED:
            stream.lost = stream.lost or (stream.heard_at, replica, cause)
            history = stream.entry.history
            if not self.dispatcher.poison_detector.record_failure(history, replica, time.monotonic()):
                message = f"{len(history.lost_on)} replicas failed while serving this request; the last because {cause}"
                stream.answer.fail(ApiError(500, "replica_lost", message))
                return
        self._enqueue(stream)

    def _end_failover(self, stream: Stream, resumed_on: str | None) -> None:
        if stream.lost:
            (since, replica, cause), stream.lost = stream.lost, None
            stream.answer.record.failover(since, stream.index, replica, cause, len(stream.text.tokens), resumed_on)

    def _withdraw(self, stream: Stream, still_running: bool) -> None:
        if stream.attempt:
            del self._attempts[stream.attempt]
            if still_running:
                stream.call.cancel()
        stream.attempt = stream.call = None
        self.dispatcher.withdraw(stream.entry)

    def _stop(self, stream: Stream, still_running: bool = True) -> None:
        if self._streams.pop(stream.entry, None):
            if stream.timer:
                stream.timer.cancel()
            self._end_failover(stream, None)
            self._withdraw(stream, still_running)
            self._dispatch_soon()
