"""The replica deployment, which is Ray Serve's unit of scaling. It owns the rank and drafter actors."""

import asyncio
import os
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from ray import serve

from raydec.cluster.deployment import Deployment
from raydec.cluster.replica.actors import describe_failure
from raydec.cluster.replica.health_probe import HealthProbe
from raydec.cluster.replica.rank import Rank
from raydec.cluster.replica.worker_group import WorkerGroup
from raydec.cluster.transport.channel import Address, Receiver, Sender, new_secret
from raydec.cluster.transport.messages import (
    MISDIRECTED,
    Cancel,
    DrafterLost,
    EngineReport,
    ReplicaStatus,
    RequestEnded,
    Submit,
)
from raydec.cluster.transport.status_store import StatusStore
from raydec.core.request import EngineRequest
from raydec.telemetry.engine_spans import record_timeline
from raydec.telemetry.logs import log
from raydec.telemetry.tracing import Tracing, extract
from raydec.training.live.folder import LearningFolder

_PUBLISH_INTERVAL_SECONDS = 0.35
_LEARNING_POLL_SECONDS = 2.0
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
        receiver: Receiver[RequestEnded | EngineReport] = Receiver(
            HealthProbe().host, secret, RequestEnded | EngineReport
        )
        receiver.listen(self._on_engine_message)
        self._tasks = [asyncio.create_task(self._publish_status())]
        self._workers = WorkerGroup(deployment, rank_class, secret, self._status)
        self._tracing = Tracing("replica", self._name)
        self._drafter_tracing = Tracing("drafter", self._name)
        try:
            engine_address = await self._workers.start(receiver.address, self._engine_ready)
        except Exception as error:
            self._status.error = describe_failure(error)
            self._status_store.publish(self._name, self._status)
            log("replica_failed_to_start", "error", replica=self._name, cause=self._status.error)
            raise
        self._to_rank0 = Sender(engine_address)
        self._status.ready = True
        self._status_store.publish(self._name, self._status)
        self._tasks.append(asyncio.create_task(self._exit_when_a_rank_is_lost()))
        self._tasks.append(
            asyncio.create_task(self._workers.supervise_drafter(lambda: self._to_rank0.send(DrafterLost())))
        )
        if deployment.settings.learn:
            self._tasks.append(asyncio.create_task(self._follow_learning(LearningFolder(deployment.settings.learn))))

    async def generate(self, attempt: Attempt, replica: str) -> str | None:
        """Runs an attempt. Returns None once the engine has ended it, or else the reason that it must fail over.

        `replica` names the replica that the router chose. Serve delivers the call to another if that one has gone.
        """
        if replica != self._name or self._failure:
            return MISDIRECTED
        result: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._open_calls[attempt.request.id] = attempt, result
        self._to_rank0.send(Submit(attempt.request, attempt.router_address, traced=bool(attempt.trace)))
        try:
            return await result
        except asyncio.CancelledError:
            self._to_rank0.send(Cancel(attempt.request.id))
            raise

    def _on_engine_message(self, message: RequestEnded | EngineReport) -> None:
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
        log("replica_lost", "error", replica=self._name, cause=self._failure, streams=len(self._open_calls))
        for _, result in self._open_calls.values():
            if not result.done():
                result.set_result(self._failure)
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
