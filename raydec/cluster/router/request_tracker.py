"""Connects a router's stream table to the outside: handle calls to replicas, their tokens, timeouts and clients.

Only the tracker completes a stream, and only in `on_tokens`: at the engine's last token, or at a stop string.
The handle call carries no output. It lets Serve drain the replica, and it tells the tracker when an attempt fails.
"""

import asyncio
import time
from collections.abc import Callable

from raydec.api.backend import ApiError
from raydec.cluster.router.request_output import ChoiceStream, Failover, HandleCall, RoutedRequestOutput
from raydec.cluster.transport.messages import DRAINED, MISDIRECTED, RequestUpdates
from raydec.core.request import EngineRequest, SpeculationStats
from raydec.core.routing.caller import Caller
from raydec.core.routing.demand import Demand
from raydec.core.routing.pacing import router_interval_seconds
from raydec.core.routing.rate_limits import RateLimiter
from raydec.core.routing.stream_table import StreamTable
from raydec.core.settings import ServeSettings
from raydec.core.speculation.prediction_matcher import PredictionMatcher
from raydec.inputs.request import ProcessedRequest
from raydec.telemetry.request_telemetry import RequestTelemetry
from raydec.text.stream import TextStream
from raydec.text.tokenizer import Tokenizer

# Takes the request, the replica's name and the trace context.
CallReplica = Callable[[EngineRequest, str, dict[str, str]], HandleCall]

_LAST_TOKENS_TIMEOUT_SECONDS = 10.0  # after a replica has closed an attempt's handle call


def _stopping_error() -> ApiError:
    return ApiError(503, "shutting_down", "the server is shutting down")


class RequestTracker:
    """Owns every request in one router, from its admission to its last token. It runs on the router's event loop."""

    def __init__(
        self,
        settings: ServeSettings,
        tokenizer: Tokenizer,
        call_replica: CallReplica,
        has_unread_tokens: Callable[[], bool],
    ) -> None:
        """`has_unread_tokens` says whether tokens have reached the router that `on_tokens` has not been given yet."""
        self.streams = StreamTable[ChoiceStream](settings)
        self.rate_limiter = RateLimiter()
        self.open_requests: set[RoutedRequestOutput] = set()
        self.is_stopping = False
        self._settings = settings
        self._tokenizer = tokenizer
        self._call_replica = call_replica
        self._has_unread_tokens = has_unread_tokens
        self._watch_tasks: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly
        self._dispatch_scheduled = False

    def admit(self, caller: Caller) -> None:
        """Counts a request against its caller's rate limits. Raises ApiError if it can't be served now."""
        if self.is_stopping:
            raise _stopping_error()
        now = time.monotonic()
        if reached := self.rate_limiter.check(caller, now):
            message = f"the API key {caller.name} has reached its {reached.limit} of {reached.per_minute}"
            raise ApiError(429, "rate_limit_exceeded", message, retry_after_seconds=reached.wait_seconds)
        self.rate_limiter.charge(caller.name, now, requests=1)

    def stop(self, at_once: bool) -> None:
        """Refuses new requests from now on. `at_once` also ends the others, with an error."""
        self.is_stopping = True
        for output in list(self.open_requests) if at_once else ():
            output.fail(_stopping_error())

    def turn_away_queued(self) -> None:
        """Tells the requests that have no running choice to try again, which takes them to another router."""
        for output in list(self.open_requests):
            if not any(stream.attempt_id for stream in output.choices):
                output.fail(_stopping_error())

    def start(self, request: ProcessedRequest, telemetry: RequestTelemetry) -> RoutedRequestOutput:
        """Queues a stream for each choice, and returns the request's output. Raises ApiError to refuse it."""
        if error := self._refusal(request):
            telemetry.on_finish([], 0, 0, 0, SpeculationStats(), error.code)
            raise error
        num_prompt_tokens = sum(len(prompt) for prompt, _ in request.prompts)
        self.rate_limiter.charge(request.caller.name, time.monotonic(), tokens=num_prompt_tokens)
        output = RoutedRequestOutput(request, telemetry, self._on_close, self._chunk_interval_seconds)
        self.open_requests.add(output)
        output.choices = self._create_choices(request, output)
        for stream in output.choices:
            self.streams.add(stream)
            self._start_queue_timeout(stream)
        if request.deadline_seconds:
            error = ApiError(504, "deadline_exceeded", "the request's deadline has passed", "deadline_ms")
            output.deadline = asyncio.get_running_loop().call_later(request.deadline_seconds, output.fail, error)
        self._dispatch()
        return output

    def _refusal(self, request: ProcessedRequest) -> ApiError | None:
        if self.is_stopping:
            return _stopping_error()
        if not self.streams.admit(time.monotonic(), request.prompts * request.n, request.caller):
            message = f"{self._settings.max_queue} requests are waiting already; try again soon"
            return ApiError(429, "queue_full", message)
        return None

    def on_tokens(self, updates: RequestUpdates) -> None:
        """Handles one message from a replica's rank 0."""
        now = time.monotonic()
        for update in updates:
            stream = self.streams.running.get(update.request_id)
            if stream is None:
                continue  # its attempt was cancelled, or has failed over
            self._report_failover(stream, resumed_on=stream.entry.replica)
            if update.error:
                stream.request_output.fail(
                    ApiError(400, "grammar_failed", f"the format can't be enforced: {update.error}")
                )
                continue
            stream.last_activity_at = time.time()
            stream.request_output.put(stream, update)
            finished = stream.text.finish_reason is not None
            new_tokens = stream.text.tokens[len(stream.output_tokens) :]  # without any that follow a stop string
            self.streams.record_output(stream, new_tokens, finished)
            self.rate_limiter.charge(stream.caller.name, now, tokens=len(new_tokens))
            if update.finish_reason:
                stream.handle_call = None  # the engine has ended the attempt, so there is nothing to cancel
            if finished:
                self._remove(stream)
        self._dispatch()

    def set_replicas(self, loads: dict[str, tuple[int, int]], alive: set[str]) -> None:
        """Sets the replicas that take work, as `Dispatcher.set_replicas` does, and fails over from dead replicas.

        A draining replica is `alive` without being in `loads`, so it keeps the streams that it has.
        """
        self.streams.dispatcher.set_replicas(loads)
        for stream in list(self.streams.running.values()):
            # One choice that runs out of retries ends the other choices of its request too.
            if stream.attempt_id and stream.entry.replica not in alive:
                self._fail_over(stream, "the replica is gone or silent")
        self._dispatch()

    def demand(self) -> Demand:
        return self.streams.demand(time.monotonic())

    def _create_choices(self, request: ProcessedRequest, output: RoutedRequestOutput) -> list[ChoiceStream]:
        choices: list[ChoiceStream] = []
        for engine_request in request.engine_requests():
            context = request.detokenizer_context(engine_request.prompt)
            stream = ChoiceStream(
                request=engine_request,
                caller=request.caller,
                requested_depth=request.max_depth,
                requested_drafter=request.drafter,
                request_output=output,
                index=len(choices),
                text=TextStream(self._tokenizer, engine_request.sampling, context, request.parser_options),
                prediction_matcher=PredictionMatcher(request.prediction) if request.prediction else None,
            )
            choices.append(stream)
        return choices

    def _chunk_interval_seconds(self) -> float:
        return router_interval_seconds(len(self.streams.running))

    def _start_queue_timeout(self, stream: ChoiceStream) -> None:
        seconds = self._settings.max_wait_seconds
        error = ApiError(503, "no_replica", f"no replica took the request in {seconds} s")
        stream.timeout = asyncio.get_running_loop().call_later(seconds, stream.request_output.fail, error)

    def _dispatch(self) -> None:
        """Sends every queued stream that fits to its replica."""
        self._dispatch_scheduled = False
        for stream, replica, request in self.streams.dispatch(self._preempt):
            telemetry = stream.request_output.telemetry
            stream.clear_timeout()
            stream.last_activity_at = time.time()
            if stream.was_dispatched:
                telemetry.on_move(replica)
            else:
                stream.was_dispatched = True
                telemetry.on_dispatch(stream.index, replica, request.max_depth)
            stream.handle_call = self._call_replica(request, replica, telemetry.trace_carrier)
            task = asyncio.create_task(self._watch_for_failure(request.id, stream.handle_call))
            self._watch_tasks.add(task)
            task.add_done_callback(self._watch_tasks.discard)

    def _preempt(self, stream: ChoiceStream) -> None:
        self._cancel_attempt(stream)
        self._start_queue_timeout(stream)
        stream.request_output.telemetry.on_preemption()

    def _dispatch_soon(self) -> None:
        """Dispatches on the loop's next turn, so that no stream is sent just before its request is cancelled."""
        if not self._dispatch_scheduled:
            self._dispatch_scheduled = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    async def _watch_for_failure(self, attempt_id: str, handle_call: HandleCall) -> None:
        try:
            failure = await handle_call
        except (Exception, asyncio.CancelledError) as error:  # Serve raises either kind for a cancelled call
            failure = f"the replica's call ended with {type(error).__name__}"
        stream = self.streams.running.get(attempt_id)
        if stream is None:
            return
        if failure:
            self._on_attempt_failed(stream, failure)
        else:
            self._start_last_tokens_timeout(stream)

    def _start_last_tokens_timeout(self, stream: ChoiceStream) -> None:
        """Guards against a broken token channel, once the replica has sent all that it ever will for this attempt."""

        def on_timeout() -> None:
            if self._has_unread_tokens():  # the router itself is behind
                self._start_last_tokens_timeout(stream)
            else:
                self._on_attempt_failed(stream, "its last tokens were lost")

        stream.timeout = asyncio.get_running_loop().call_later(_LAST_TOKENS_TIMEOUT_SECONDS, on_timeout)

    def _on_attempt_failed(self, stream: ChoiceStream, cause: str) -> None:
        assert stream.entry.replica
        self.streams.dispatcher.drop_replica(stream.entry.replica)  # until the router's next poll finds it ready
        self._fail_over(stream, cause)
        self._dispatch_soon()

    def _fail_over(self, stream: ChoiceStream, cause: str) -> None:
        """Queues a running stream again, or fails its request if it seems to be what crashes replicas."""
        replica = stream.entry.replica
        assert replica
        self._cancel_attempt(stream)
        self.streams.requeue(stream)
        self._start_queue_timeout(stream)
        if cause == MISDIRECTED:
            return  # no replica ever ran it
        if stream.failover is None:
            stream.failover = Failover(stream.last_activity_at, replica, cause)
        if cause == DRAINED:
            return
        history = stream.entry.history
        may_retry = self.streams.dispatcher.poison_detector.record_failure(history, replica, time.monotonic())
        if not may_retry:
            message = (
                f"{len(history.lost_replicas)} replicas failed while serving this request; the last because {cause}"
            )
            stream.request_output.fail(ApiError(500, "replica_lost", message))

    def _report_failover(self, stream: ChoiceStream, resumed_on: str | None) -> None:
        if stream.failover:
            since, lost_replica, cause = stream.failover
            stream.failover = None
            num_tokens = len(stream.output_tokens)
            stream.request_output.telemetry.on_failover(
                since, stream.index, lost_replica, cause, num_tokens, resumed_on
            )

    def _cancel_attempt(self, stream: ChoiceStream) -> None:
        stream.clear_timeout()
        if stream.handle_call is not None:
            stream.handle_call.cancel()
            stream.handle_call = None

    def _on_close(self, output: RoutedRequestOutput) -> None:
        self.open_requests.discard(output)
        for stream in output.choices:
            self._remove(stream)

    def _remove(self, stream: ChoiceStream) -> None:
        """Forgets a stream, and cancels it on its replica if it is still running there."""
        if stream in self.streams:
            self._report_failover(stream, resumed_on=None)
            self._cancel_attempt(stream)
            self.streams.remove(stream)
            self._dispatch_soon()
