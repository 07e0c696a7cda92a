"""The replica deployment, which is Ray Serve's unit of scaling. It owns the rank and drafter actors."""

import asyncio
import os
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ray import serve

from raydec.cluster.deployment import Deployment
from raydec.cluster.replica.actors import describe_failure
from raydec.cluster.replica.health_probe import HealthProbe
from raydec.cluster.replica.rank import Rank
from raydec.cluster.replica.worker_group import WorkerGroup
from raydec.cluster.retry import retry_storage_errors
from raydec.cluster.transport.channel import Address, Receiver, Sender, new_secret
from raydec.cluster.transport.messages import (
    DRAINED,
    MISDIRECTED,
    Cancel,
    DrafterLost,
    EngineMessage,
    EngineReport,
    Profile,
    ReplicaStatus,
    Submit,
    TakeProfile,
)
from raydec.cluster.transport.status_store import StatusStore
from raydec.core.request import EngineRequest
from raydec.telemetry.engine_spans import record_timeline
from raydec.telemetry.logs import log
from raydec.telemetry.tracing import Tracing, extract
from raydec.training.live.folder import LearningFolder

_PUBLISH_INTERVAL_SECONDS = 0.35
_LEARNING_POLL_SECONDS = 2.0
_DRAIN_POLL_SECONDS = 0.2
_EXIT_DELAY_SECONDS = 0.2  # lets open handle calls return their cause before the process exits
_TRACE_FLUSH_TIMEOUT_SECONDS = 1.0


@dataclass(frozen=True)
class Attempt:
    """A router's request that this replica run one stream."""

    request: EngineRequest
    router_name: str
    router_address: Address  # where the tokens go
    trace: dict[str, str]  # the W3C trace context; empty if the request isn't traced


class Replica:
    """Passes requests to rank 0, and holds each one's handle call open meanwhile so that Serve can drain the replica.

    No token passes through this actor: rank 0 sends them straight to the router.
    """

    async def __init__(self, deployment: Deployment, rank_class: type[Rank]) -> None:  # type: ignore[misc]
        self._name = serve.get_replica_context().replica_id.unique_id
        self._status_store = StatusStore(deployment.id, ReplicaStatus)
        self._status = ReplicaStatus(pid=os.getpid())
        self._open_calls: dict[str, tuple[Attempt, asyncio.Future[str | None]]] = {}  # by request id
        self._failure: str | None = None  # set once a rank is lost
        self._engine_ready = asyncio.Event()
        secret = new_secret()
        self._profile: asyncio.Future[Profile] | None = None  # that rank 0 is taking
        self._drain_seconds = deployment.settings.drain_seconds
        receiver: Receiver[EngineMessage] = Receiver(HealthProbe().host, secret, EngineMessage)
        receiver.listen(self._on_engine_message)
        self._tasks = [asyncio.create_task(self._publish_status())]
        self._tracing = Tracing("replica", self._name)
        self._drafter_tracing = Tracing("drafter", self._name)
        start_workers = partial(self._start_workers, deployment, rank_class, secret, receiver.address)
        self._to_rank0 = Sender(await retry_storage_errors(start_workers, replica=self._name))
        self._status.error = None
        self._status.ready = True
        self._status.ready_at = time.time()
        self._status_store.publish(self._name, self._status)
        self._tasks.append(asyncio.create_task(self._exit_when_a_rank_is_lost()))
        self._tasks.append(
            asyncio.create_task(self._workers.supervise_drafter(lambda: self._to_rank0.send(DrafterLost())))
        )
        if deployment.ranks_per_host < deployment.settings.num_ranks:
            self._tasks.append(asyncio.create_task(self._drain_with_any_node()))
        if deployment.settings.learn:
            self._tasks.append(asyncio.create_task(self._follow_learning(LearningFolder(deployment.settings.learn))))

    async def _start_workers(
        self, deployment: Deployment, rank_class: type[Rank], secret: bytes, own_address: Address
    ) -> Address:
        self._workers = WorkerGroup(deployment, rank_class, secret, self._status)
        try:
            return await self._workers.start(own_address, self._engine_ready)
        except Exception as error:
            self._workers.shut_down()
            self._status.error = describe_failure(error)
            self._status_store.publish(self._name, self._status)
            log("replica_failed_to_start", "error", replica=self._name, cause=self._status.error)
            raise

    async def generate(self, attempt: Attempt, replica: str) -> str | None:
        """Runs an attempt. Returns None once the engine has ended it, or else the reason that it must fail over.

        `replica` names the replica that the router chose. Serve delivers the call to another if that one has gone.
        """
        if replica != self._name or self._failure or self._status.draining:
            return MISDIRECTED
        result: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._open_calls[attempt.request.id] = attempt, result
        self._to_rank0.send(Submit(attempt.request, attempt.router_address, traced=bool(attempt.trace)))
        try:
            return await result
        except asyncio.CancelledError:
            self._to_rank0.send(Cancel(attempt.request.id))
            raise

    async def drain(self, replica: str) -> bool:
        """Starts to drain, after which Serve replaces this replica. Returns False if the call was for another."""
        if replica == self._name:
            self._start_draining("an operator asked")
        return replica == self._name

    async def profile(self, request: TakeProfile, replica: str) -> Profile:
        if replica != self._name:
            return Profile(b"", "the replica has gone")
        if self._profile:
            return Profile(b"", "the replica is taking another profile")
        self._profile = asyncio.get_running_loop().create_future()
        self._to_rank0.send(request)
        return await asyncio.shield(self._profile)

    def _on_engine_message(self, message: EngineMessage) -> None:
        if isinstance(message, Profile):
            assert self._profile
            self._profile.set_result(message)
            self._profile = None
            return
        if isinstance(message, EngineReport):
            self._status.report = message
            self._engine_ready.set()
            return
        attempt, result = self._open_calls.pop(message.request_id)
        if not result.done():
            result.set_result(None)
        if message.timeline:
            parent = extract(attempt.trace)
            record_timeline(self._tracing.tracer, self._drafter_tracing.tracer, parent, message.timeline, time.time())

    async def _publish_status(self) -> None:
        while True:
            self._status.heartbeat += 1
            self._status.streams = Counter(attempt.router_name for attempt, _ in self._open_calls.values())
            with suppress(Exception):  # the head node may be restarting; routers notice if that lasts
                await asyncio.to_thread(self._status_store.publish, self._name, self._status)
            await asyncio.sleep(_PUBLISH_INTERVAL_SECONDS)

    async def _follow_learning(self, folder: LearningFolder) -> None:
        """Routers may not have the folder, so replicas pass on what the trainer writes there."""
        while True:
            with suppress(Exception):  # whatever is wrong with the folder, the trainer reports it
                self._status.learning = await asyncio.to_thread(folder.read_progress)
            await asyncio.sleep(_LEARNING_POLL_SECONDS)

    async def _exit_when_a_rank_is_lost(self) -> None:
        """Ranks share collectives, so they can only restart together. Serve replaces a replica that exits."""
        try:
            await self._workers.watch_ranks()
        except Exception as error:
            self._failure = describe_failure(error)
            if self._status.ready:  # otherwise the replica has stopped them itself
                log("replica_lost", "error", replica=self._name, cause=self._failure, streams=len(self._open_calls))
                await self._exit(self._failure)

    async def _drain_with_any_node(self) -> None:
        await self._workers.wait_for_a_draining_node()
        self._start_draining("one of its nodes is stopping")

    def _start_draining(self, cause: str) -> None:
        if not self._status.draining:
            self._status.draining = True
            log("replica_draining", replica=self._name, cause=cause, streams=len(self._open_calls))
            self._tasks.append(asyncio.create_task(self._exit_when_drained()))

    async def _exit_when_drained(self) -> None:
        deadline = time.monotonic() + self._drain_seconds
        while self._open_calls and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        await self._exit(DRAINED)

    async def _exit(self, cause: str) -> None:
        """Tells the routers why their attempts have ended, and ends this process."""
        for _, result in self._open_calls.values():
            if not result.done():
                result.set_result(cause)
        self._status.ready = False
        self._workers.shut_down()
        await asyncio.gather(self._flush_traces(), asyncio.sleep(_EXIT_DELAY_SECONDS))
        os._exit(1)

    async def _flush_traces(self) -> None:
        flushes = [asyncio.to_thread(tracing.flush) for tracing in (self._tracing, self._drafter_tracing)]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*flushes), _TRACE_FLUSH_TIMEOUT_SECONDS)

    async def __del__(self) -> None:
        """Serve calls this after it has drained the replica."""
        for task in self._tasks:
            task.cancel()
        self._workers.shut_down()
        await self._flush_traces()
