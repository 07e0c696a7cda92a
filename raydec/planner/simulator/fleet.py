"""A discrete-event simulation of a router and an autoscaled fleet, which drives the router's own stream table."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from raydec.core.request import DEFAULT_DRAFTER, EngineRequest, RequestUpdate, SpeculationStats
from raydec.core.routing.scaling import Scaler
from raydec.core.routing.service_rate import ServiceRate, mean_service_rate
from raydec.core.routing.stream_table import RoutedStream, StreamTable
from raydec.core.sampling import SamplingParams
from raydec.core.settings import ServeSettings
from raydec.planner.simulator.acceptance import AcceptanceModel
from raydec.planner.simulator.arrivals import Arrival
from raydec.planner.simulator.replica import AUTO, OFF, Policy, ReplicaConfig, SimulatedReplica

_AUTOSCALER_INTERVAL_SECONDS = 0.4  # the same as the real autoscaler's


@dataclass(frozen=True)
class Scenario:
    """The deployment and the traffic to simulate."""

    replica_config: ReplicaConfig
    settings: ServeSettings
    arrivals: list[Arrival]
    acceptance: AcceptanceModel
    cold_start_seconds: float  # seconds from asking for a replica until it is ready


@dataclass(slots=True)
class RequestResult:
    """What happened to one request. Times are seconds on the simulated clock."""

    arrival: Arrival
    first_token_at: float | None = None
    last_token_at: float | None = None
    refusal: str | None = None  # the API's error code


@dataclass
class SimulationResult:
    """What happened in one scenario under one speculation policy."""

    policy: Policy
    requests: list[RequestResult] = field(default_factory=list)
    # An entry for each change: its time, the replicas that hold devices, and those of them that are ready.
    replicas: list[tuple[float, int, int]] = field(default_factory=list)
    speculation: SpeculationStats = field(default_factory=SpeculationStats)
    seconds: float = 0.0
    num_late: int = 0  # requests that were refused, or whose first token missed the goal


@dataclass(eq=False, kw_only=True)
class _SimulatedStream(RoutedStream):
    index: int  # among the arrivals
    result: RequestResult


def _depth_setting(policy: Policy, max_depth: int) -> int | str:
    if policy == OFF:
        return 0
    if policy == AUTO or isinstance(policy, int):
        return policy
    return max_depth  # the oracle's drafter limits its own drafts


class FleetSimulator:
    """Simulates one scenario under one policy. `goal` is the longest acceptable time to first token, in seconds."""

    def __init__(
        self, scenario: Scenario, policy: Policy, goal: float = math.inf, scaler_class: type[Scaler] = Scaler
    ) -> None:
        self._scenario = scenario
        self._goal_seconds = goal
        self._result = SimulationResult(policy)
        self._settings = replace(
            scenario.settings,
            depth=_depth_setting(policy, scenario.settings.max_depth),
            max_running=scenario.replica_config.max_running,
            max_queue=scenario.settings.max_queue * scenario.settings.routers,  # one router stands for all of them
        )
        self._streams = StreamTable[_SimulatedStream](self._settings)
        self._queue_deadlines: deque[tuple[float, _SimulatedStream]] = deque()
        self._scaler = scaler_class(
            self._settings.max_running, self._settings.scale_down_seconds, self._settings.first_token_goal_ms / 1000
        )
        self._service_rate: ServiceRate | None = None
        self._starting: list[str] = []
        self._ready: dict[str, SimulatedReplica] = {}
        self._draining: dict[str, SimulatedReplica] = {}
        self._events: list[tuple[float, int, Callable[[], None]]] = []  # a heap, by time and then by creation
        self._counter = itertools.count()
        self._now = 0.0

    def run(
        self, max_late: float = math.inf, progress: Callable[[float], None] = lambda fraction: None
    ) -> SimulationResult:
        """Runs the scenario from `min_replicas` ready replicas. Stops early once more than `max_late` are late."""
        arrivals = self._scenario.arrivals
        for _ in range(self._settings.min_replicas):
            self._on_replica_ready(self._start_replica())
        self._autoscale()
        for index, arrival in enumerate(arrivals):
            while self._events[0][0] <= arrival.seconds:
                self._run_next_event()
            if self._result.num_late > max_late:
                break
            self._now = arrival.seconds
            self._on_arrival(index, arrival)
            progress(index / len(arrivals))
        while self._streams and self._result.num_late <= max_late:
            self._run_next_event()
        self._result.seconds = self._now
        return self._result

    def _schedule(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._counter), action))

    def _run_next_event(self) -> None:
        self._now, _, action = heapq.heappop(self._events)
        action()

    # The router

    def _on_arrival(self, index: int, arrival: Arrival) -> None:
        result = RequestResult(arrival)
        self._result.requests.append(result)
        prompt = [index] * arrival.prompt_tokens  # so that no two prompts share a prefix
        sampling = SamplingParams(max_tokens=arrival.output_tokens, ignore_eos=True, temperature=0, seed=0)
        if not self._streams.admit(self._now, [(prompt, sampling)]):
            self._refuse(result, "queue_full")
            return
        request = EngineRequest(str(index), prompt, sampling)
        stream = _SimulatedStream(request=request, requested_drafter=DEFAULT_DRAFTER, index=index, result=result)
        self._streams.add(stream)
        self._queue_deadlines.append((self._now + self._settings.max_wait_seconds, stream))
        self._dispatch()

    def _refuse(self, result: RequestResult, code: str) -> None:
        result.refusal = code
        self._result.num_late += 1

    def _dispatch(self) -> None:
        for stream, name, request in self._streams.dispatch(self._cancel):
            replica = self._ready[name]
            replica.add(
                request, self._scenario.acceptance.drafts_for(stream.index, stream.result.arrival.output_tokens)
            )
            if not replica.stepping:
                replica.stepping = True
                self._schedule(self._now, partial(self._on_step_end, replica, []))

    def _cancel(self, stream: _SimulatedStream) -> None:
        assert stream.entry.replica and stream.attempt_id
        self._ready[stream.entry.replica].engine.cancel(stream.attempt_id)

    def _on_step_end(self, replica: SimulatedReplica, updates: list[RequestUpdate]) -> None:
        """Delivers the tokens of the step that has just ended, and starts the replica's next step."""
        for update in updates:
            if stream := self._streams.running.get(update.request_id):
                self._on_tokens(stream, update)
        # A replica gains room when a request finishes, or when its prefill ends.
        if any(update.finish_reason or not update.speculation.steps for update in updates):
            self._dispatch()
        replica.stepping = replica.engine.busy
        if replica.stepping:
            ends_at, next_updates = replica.step(self._now)
            self._schedule(ends_at, partial(self._on_step_end, replica, next_updates))

    def _on_tokens(self, stream: _SimulatedStream, update: RequestUpdate) -> None:
        finished = update.finish_reason is not None
        self._streams.record_output(stream, update.tokens, finished)
        self._result.speculation += update.speculation
        if stream.result.first_token_at is None:
            stream.result.first_token_at = self._now
            if self._now - stream.result.arrival.seconds > self._goal_seconds:
                self._result.num_late += 1
        if finished:
            stream.result.last_token_at = self._now
            self._streams.remove(stream)

    def _expire_queued_streams(self) -> None:
        """Refuses the streams that no replica has taken within `max_wait_seconds`."""
        while self._queue_deadlines:
            deadline, stream = self._queue_deadlines[0]
            queued = stream in self._streams and stream.attempt_id is None
            if queued and deadline > self._now:
                break
            self._queue_deadlines.popleft()
            if queued:
                self._refuse(stream.result, "no_replica")
                self._streams.remove(stream)

    # The autoscaler, and Ray Serve's part in carrying out its decisions

    def _autoscale(self) -> None:
        self._expire_queued_streams()
        if self._ready:
            self._service_rate = mean_service_rate([replica.meter.read() for replica in self._ready.values()])
        demand = self._streams.demand(self._now)
        wanted = self._scaler.decide(self._now, demand, self._service_rate, self._scenario.cold_start_seconds)
        self._resize(min(max(wanted, self._settings.min_replicas), self._settings.replica_limit))
        self._draining = {name: replica for name, replica in self._draining.items() if replica.stepping}
        self._streams.dispatcher.set_replicas({name: (replica.free_tokens, 0) for name, replica in self._ready.items()})
        self._dispatch()
        self._record_replica_counts()
        self._schedule(self._now + _AUTOSCALER_INTERVAL_SECONDS, self._autoscale)

    def _record_replica_counts(self) -> None:
        num_ready = len(self._ready)
        num_held = len(self._starting) + num_ready + len(self._draining)
        history = self._result.replicas
        if not history or history[-1][1:] != (num_held, num_ready):
            history.append((self._now, num_held, num_ready))

    def _resize(self, wanted: int) -> None:
        """Starts or stops replicas. The newest are stopped first."""
        while len(self._starting) + len(self._ready) < wanted:
            name = self._start_replica()
            self._schedule(self._now + self._scenario.cold_start_seconds, partial(self._on_replica_ready, name))
        while len(self._starting) + len(self._ready) > wanted:
            if self._starting:
                self._starting.pop()
                continue
            name, replica = self._ready.popitem()
            self._draining[name] = replica
            self._schedule(self._now + self._settings.drain_seconds, partial(self._on_drain_timeout, name))

    def _start_replica(self) -> str:
        name = str(next(self._counter))
        self._starting.append(name)
        return name

    def _on_replica_ready(self, name: str) -> None:
        if name in self._starting:  # otherwise it was stopped while it started
            self._starting.remove(name)
            self._ready[name] = SimulatedReplica(
                self._scenario.replica_config, self._result.policy, self._now, self._settings.step_target_seconds
            )

    def _on_drain_timeout(self, name: str) -> None:
        """Fails over the streams that are still running on a draining replica."""
        replica = self._draining.pop(name, None)
        if replica is None:
            return
        for attempt_id, stream in list(self._streams.running.items()):
            if stream.entry.replica == name:
                replica.engine.cancel(attempt_id)
                self._streams.requeue(stream)
