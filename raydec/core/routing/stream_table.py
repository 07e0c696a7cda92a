"""The life of a stream in a router: admitted, queued, running on a replica, perhaps failed over, and removed.

A stream is one choice of one request. An attempt is one stream's run on one replica. This is pure logic, which the
real router drives with network events and the simulator drives with simulated ones.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from random import Random
from typing import Generic, TypeVar

from raydec.core.request import EngineRequest
from raydec.core.routing.caller import DEFAULT_CALLER, Caller
from raydec.core.routing.demand import Demand, DemandMeter, StreamProgress
from raydec.core.routing.depth_cap import depth_cap
from raydec.core.routing.dispatch import Dispatcher
from raydec.core.routing.drafter_choice import choose_drafter
from raydec.core.routing.fair_queue import QueueEntry
from raydec.core.sampling import SamplingParams
from raydec.core.settings import ServeSettings


@dataclass(eq=False, kw_only=True)
class RoutedStream:
    """What routing needs to know of a stream. The router and the simulator each add their own fields."""

    request: EngineRequest  # each attempt gets a copy, with its own id, depth cap, drafter and output so far
    caller: Caller = DEFAULT_CALLER
    requested_depth: int | None = None
    requested_drafter: str | None = None
    output_tokens: list[int] = field(default_factory=list)  # what a failover resumes from
    attempt_id: str | None = None  # the request id that its replica knows it by; None unless it is running
    entry: QueueEntry = field(init=False)


StreamT = TypeVar("StreamT", bound=RoutedStream)


class StreamTable(Generic[StreamT]):
    """All of one router's queued and running streams."""

    def __init__(self, settings: ServeSettings) -> None:
        self.dispatcher = Dispatcher(settings.max_running, settings.max_batch_tokens)
        self.drafter_names = list(settings.named_drafters)
        self.drafter_speedups: dict[str, float] = {}  # by drafter name, as the replicas measure them
        self.running: dict[str, StreamT] = {}  # by attempt id
        self._settings = settings
        self._streams: dict[QueueEntry, StreamT] = {}
        self._demand_meter = DemandMeter()
        self._rng = Random()
        # A resumed request keeps its id, so its attempts must differ from those that another router may have left.
        self._counter = itertools.count(self._rng.getrandbits(48))

    def __len__(self) -> int:
        return len(self._streams)

    def __contains__(self, stream: StreamT) -> bool:
        return stream.entry in self._streams

    @property
    def num_queued(self) -> int:
        return self.dispatcher.queued

    @property
    def queue_full(self) -> bool:
        return self.num_queued >= self._settings.max_queue

    def admit(
        self, now: float, prompts: Iterable[tuple[list[int], SamplingParams]], caller: Caller = DEFAULT_CALLER
    ) -> bool:
        """Returns whether a request with these streams may be added. A refused one still counts as demand.

        One caller's flood must not lock the others out, so each may take its share of a full queue.
        """
        for prompt, sampling in prompts:
            self._demand_meter.record_arrival(now, len(prompt), sampling)
        return not self.queue_full or self.dispatcher.queue.is_below_share(caller, self._settings.max_queue)

    def add(self, stream: StreamT) -> None:
        """Queues a stream of an admitted request."""
        request = stream.request
        stream.entry = QueueEntry(request.prompt, request.priority, request.cache_salt, stream.caller, request.id)
        previous = next(reversed(self._streams), None)
        if previous and previous.request_id == request.id and previous.prompt is request.prompt:
            stream.entry.prefix_hashes = previous.prefix_hashes  # the choices of a long prompt hash it only once
        self._streams[stream.entry] = stream
        self.dispatcher.enqueue(stream.entry)

    def dispatch(self, cancel: Callable[[StreamT], None]) -> list[tuple[StreamT, str, EngineRequest]]:
        """Starts an attempt for each stream that now fits. Returns its replica, and the request to send there.

        `cancel` is called with each running stream that is preempted for one of them, before it is queued again.
        """

        def preempt(entry: QueueEntry) -> None:
            cancel(self._streams[entry])
            self.requeue(self._streams[entry])

        attempts = []
        for entry in self.dispatcher.assign(preempt):
            assert entry.replica
            stream = self._streams[entry]
            stream.attempt_id = f"{stream.request.id}/{next(self._counter)}"
            self.running[stream.attempt_id] = stream
            request = replace(
                stream.request,
                id=stream.attempt_id,
                max_depth=depth_cap(self._settings, stream.requested_depth),
                drafter=choose_drafter(
                    self._settings, self.drafter_names, stream.requested_drafter, self.drafter_speedups, self._rng
                ),
                output=list(stream.output_tokens),
            )
            attempts.append((stream, entry.replica, request))
        return [attempt for attempt in attempts if attempt[2].id in self.running]

    def record_output(self, stream: StreamT, tokens: list[int], finished: bool) -> None:
        stream.output_tokens += tokens
        self.dispatcher.record_output(stream.entry, len(tokens), finished)
        if finished:
            self._demand_meter.record_finish(len(stream.output_tokens))

    def requeue(self, stream: StreamT) -> None:
        """Ends a stream's attempt, and queues the stream again in its old place.

        The next replica prefills the output so far. Sampling noise depends only on the seed and the position, so that
        replica continues with the same tokens.
        """
        self._withdraw(stream)
        self.dispatcher.enqueue(stream.entry)

    def remove(self, stream: StreamT) -> None:
        """Forgets a stream that has finished, failed or been cancelled."""
        self._withdraw(stream)
        del self._streams[stream.entry]

    def demand(self, now: float) -> Demand:
        progress = (
            StreamProgress(
                pending_prefill=entry.pending_prefill if entry.replica else len(entry.prompt),
                num_output_tokens=entry.num_output_tokens,
                sampling=stream.request.sampling,
            )
            for entry, stream in self._streams.items()
        )
        return self._demand_meter.read(now, progress)

    def _withdraw(self, stream: StreamT) -> None:
        if stream.attempt_id:
            del self.running[stream.attempt_id]
            stream.attempt_id = None
        self.dispatcher.remove(stream.entry)
