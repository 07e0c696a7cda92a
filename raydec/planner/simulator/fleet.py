"""Plays arrivals through a router and an autoscaled fleet, one event at a time."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from raydec.core.request import EngineRequest, RequestUpdate, Speculation
from raydec.core.routing.depth_cap import depth_cap
from raydec.core.routing.dispatch import Dispatcher, QueueEntry
from raydec.core.routing.scaling import DemandMeter, Scaler, ServiceRate, mean_service_rate
from raydec.core.sampling import SamplingParams
from raydec.core.settings import ServeSettings
from raydec.planner.simulator.acceptance import Acceptance
from raydec.planner.simulator.arrivals import Arrival
from raydec.planner.simulator.devices import RIGHT
from raydec.planner.simulator.replica import AUTO, OFF, Policy, ReplicaConfig, SimulatedReplica

_LOOK_SECONDS = 0.4  # as the autoscaler's


@dataclass(frozen=True)
class Scenario:
    design: ReplicaConfig
    settings: ServeSettings
    arrivals: list[Arrival]
    acceptance: Acceptance
    cold_start: float  # seconds from asking for a replica until it is ready


@dataclass(slots=True)
class RequestResult:
    arrival: Arrival
    first_token: float | None = None  # on the simulated clock
    last_token: float | None = None
    refusal: str | None = None  # the API's error code


@dataclass
class SimulationResult:
    policy: Policy
    answers: list[RequestResult] = field(default_factory=list)
    replicas: list[tuple[float, int, int]] = field(default_factory=list)  # when, how many are held, and are ready
    speculation: Speculation = field(default_factory=Speculation)
    seconds: float = 0.0
    late: int = 0  # refused, or later than the goal


@dataclass(eq=False)
class _Stream:
    index: int
    answer: RequestResult
    entry: QueueEntry
    sampling: SamplingParams
    attempt: str | None = None


class FleetSimulator:
    def __init__(self, scenario: Scenario, policy: Policy, goal: float = math.inf) -> None:
        self._scenario, self._goal, self._run = scenario, goal, SimulationResult(policy)
        depth = (
            0 if policy == OFF else policy if policy == AUTO or isinstance(policy, int) else scenario.settings.max_depth
        )
        self._settings = settings = replace(scenario.settings, depth=depth, max_running=scenario.design.max_running)
        self._dispatcher = Dispatcher(settings.max_running, settings.max_batch_tokens)
        self._scaler, self._demand = Scaler(settings.max_running, settings.scale_down_seconds), DemandMeter()
        self._service: ServiceRate | None = None
        self._starting: list[str] = []
        self._ready: dict[str, SimulatedReplica] = {}
        self._draining: dict[str, SimulatedReplica] = {}
        self._streams: dict[QueueEntry, _Stream] = {}
        self._attempts: dict[str, _Stream] = {}
        self._waiting: deque[tuple[float, _Stream]] = deque()  # with when each will be given up
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serials, self._now = itertools.count(), 0.0

    def play(
        self, most_late: float = math.inf, progress: Callable[[float], None] = lambda share: None
    ) -> SimulationResult:
        """It starts with its fewest replicas ready, and stops early once more than `most_late` have missed the goal."""
        run, arrivals = self._run, self._scenario.arrivals
        for _ in range(self._settings.min_replicas):
            self._starting.append(name := self._new_name())
            self._become_ready(name)
        self._look()
        for index, arrival in enumerate(arrivals):
            while self._events[0][0] <= arrival.seconds:
                self._next_event()
            if run.late > most_late:
                break
            self._now = arrival.seconds
            self._arrive(index, arrival)
            progress(index / len(arrivals))
        while self._streams and run.late <= most_late:
            self._next_event()
        run.seconds = self._now
        return run

    def _at(self, when: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._serials), action))

    def _next_event(self) -> None:
        self._now, _, action = heapq.heappop(self._events)
        action()

    def _new_name(self) -> str:
        return str(next(self._serials))

    # The router

    def _arrive(self, index: int, arrival: Arrival) -> None:
        self._run.answers.append(answer := RequestResult(arrival))
        sampling = SamplingParams(max_tokens=arrival.output, ignore_eos=True, temperature=0, seed=0)
        self._demand.arrive(self._now, arrival.prompt, sampling)
        if self._dispatcher.queued >= self._settings.max_queue * self._settings.routers:
            self._refuse(answer, "queue_full")
            return
        stream = _Stream(index, answer, QueueEntry((0, index), [index] * arrival.prompt), sampling)
        self._streams[stream.entry] = stream
        self._waiting.append((self._now + self._settings.max_wait_seconds, stream))
        self._dispatcher.enqueue(stream.entry)
        self._dispatch()

    def _refuse(self, answer: RequestResult, code: str) -> None:
        answer.refusal = code
        self._run.late += 1

    def _dispatch(self) -> None:
        for entry in list(self._dispatcher.assign()):
            stream, replica = self._streams[entry], self._ready[entry.replica or ""]
            stream.attempt = self._new_name()
            self._attempts[stream.attempt] = stream
            depth = depth_cap(self._settings, None, self._dispatcher.streams_per_replica())
            request = EngineRequest(
                stream.attempt, entry.prompt, stream.sampling, depth, output=[RIGHT] * entry.num_output_tokens
            )
            replica.add(request, self._scenario.acceptance.offers(stream.index, stream.answer.arrival.output))
            if not replica.stepping:
                replica.stepping = True
                self._at(self._now, partial(self._step, replica, []))

    def _step(self, replica: SimulatedReplica, finished: list[RequestUpdate]) -> None:
        """Hears the step that has just ended, and starts the next."""
        for update in finished:
            if stream := self._attempts.get(update.request_id):
                self._hear(stream, update)
        if any(update.finish_reason or not update.speculation.steps for update in finished):  # there is more room
            self._dispatch()
        replica.stepping = replica.engine.busy
        if replica.stepping:
            ends, updates = replica.step(self._now)
            self._at(ends, partial(self._step, replica, updates))

    def _hear(self, stream: _Stream, update: RequestUpdate) -> None:
        answer, run = stream.answer, self._run
        self._dispatcher.progress(stream.entry, len(update.tokens))
        run.speculation += update.speculation
        if answer.first_token is None:
            answer.first_token = self._now
            run.late += self._now - answer.arrival.seconds > self._goal
        if update.finish_reason:
            answer.last_token = self._now
            self._end(stream)

    def _end(self, stream: _Stream) -> None:
        self._attempts.pop(stream.attempt or "", None)
        self._dispatcher.withdraw(stream.entry)
        del self._streams[stream.entry]

    def _give_up_on_the_oldest(self) -> None:
        while self._waiting and (self._waiting[0][1].attempt or self._waiting[0][0] <= self._now):
            if not (stream := self._waiting.popleft()[1]).attempt:
                self._refuse(stream.answer, "no_replica")
                self._end(stream)

    # The autoscaler, and Serve's part in carrying it out

    def _look(self) -> None:
        self._give_up_on_the_oldest()
        if services := [replica.meter.read() for replica in self._ready.values()]:
            self._service = mean_service_rate(services)
        streams = [
            (entry.pending_prefill if entry.replica else len(entry.prompt), entry.num_output_tokens, stream.sampling)
            for entry, stream in self._streams.items()
        ]
        need = self._scaler.decide(self._now, self._scaler.need(self._demand.read(self._now, streams), self._service))
        self._resize(min(max(need, self._settings.min_replicas), self._settings.replica_limit))
        self._draining = {name: replica for name, replica in self._draining.items() if replica.stepping}
        self._dispatcher.set_replicas({name: (replica.free_tokens, 0) for name, replica in self._ready.items()})
        self._dispatch()
        counts = len(self._starting) + len(self._ready) + len(self._draining), len(self._ready)
        if not self._run.replicas or self._run.replicas[-1][1:] != counts:
            self._run.replicas.append((self._now, *counts))
        self._at(self._now + _LOOK_SECONDS, self._look)

    def _resize(self, wanted: int) -> None:
        """The newest go first."""
        while len(self._starting) + len(self._ready) < wanted:
            self._starting.append(name := self._new_name())
            self._at(self._now + self._scenario.cold_start, partial(self._become_ready, name))
        while len(self._starting) + len(self._ready) > wanted:
            if self._starting:
                self._starting.pop()
                continue
            name, self._draining[name] = self._ready.popitem()
            self._at(self._now + self._settings.drain_seconds, partial(self._evict, name))

    def _become_ready(self, name: str) -> None:
        if name in self._starting:
            self._starting.remove(name)
            self._ready[name] = SimulatedReplica(self._scenario.design, self._run.policy, self._now)

    def _evict(self, name: str) -> None:
        """Streams that outlast the drain are resumed elsewhere."""
        if replica := self._draining.pop(name, None):
            for attempt, stream in list(self._attempts.items()):
                if stream.entry.replica == name:
                    replica.engine.cancel(attempt)
                    del self._attempts[attempt]
                    self._dispatcher.withdraw(stream.entry)
                    self._dispatcher.enqueue(stream.entry)
