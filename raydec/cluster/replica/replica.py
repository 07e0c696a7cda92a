"""The replica deployment: Serve's unit of scaling. It holds each request's call open while rank 0 serves it."""

import asyncio
import os
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from ray import serve

from raydec.cluster.deployment import Deployment
from raydec.cluster.replica.health_probe import HealthProbe
from raydec.cluster.replica.rank import Rank
from raydec.cluster.replica.worker_group import WorkerGroup, describe
from raydec.cluster.transport.channel import Address, Receiver, Sender, new_secret
from raydec.cluster.transport.messages import (
    MISDIRECTED,
    Cancel,
    DrafterLost,
    Ended,
    EngineReport,
    ReplicaStatus,
    Submit,
)
from raydec.cluster.transport.status_store import StatusStore
from raydec.core.request import EngineRequest
from raydec.telemetry.engine_spans import record_timeline
from raydec.telemetry.logs import log
from raydec.telemetry.tracing import Tracing, extract

_POST_SECONDS = 0.35


@dataclass(frozen=True)
class Attempt:
    """At one stream, on one replica."""

    request: EngineRequest
    router: str
    router_address: Address
    trace: dict[str, str]


class Replica:
    async def __init__(self, deployment: Deployment, rank_class: type[Rank]) -> None:  # type: ignore[misc]
        self._name = serve.get_replica_context().replica_id.unique_id
        self._board, self._note = StatusStore(deployment.id, ReplicaStatus), ReplicaStatus(pid=os.getpid())
        self._open: dict[str, tuple[Attempt, asyncio.Future[str | None]]] = {}
        self._lost: str | None = None
        self._warmed_up = asyncio.Event()
        secret = new_secret()
        inbox: Receiver[Ended | EngineReport] = Receiver(HealthProbe().host, secret, Ended | EngineReport)
        inbox.listen(self._hear)
        self._tasks = [asyncio.create_task(self._post())]
        self._crew = WorkerGroup(deployment, rank_class, secret, self._note)
        self._tracing, self._drafter_tracing = Tracing("replica", self._name), Tracing("drafter", self._name)
        try:
            self._engine = Sender(await self._crew.start(inbox.address, self._warmed_up))
        except Exception as error:
            self._note.error = describe(error)
            self._board.publish(self._name, self._note)
            log("replica_failed_to_start", "error", replica=self._name, cause=self._note.error)
            raise
        self._note.ready = True
        self._board.publish(self._name, self._note)
        self._tasks.append(asyncio.create_task(self._end_with_ranks()))
        self._tasks.append(asyncio.create_task(self._crew.keep_drafter(lambda: self._engine.send(DrafterLost()))))

    async def generate(self, attempt: Attempt, replica: str) -> str | None:
        """Returns None once the request is over, or else why it must go elsewhere."""
        if replica != self._name or self._lost:
            return MISDIRECTED
        ended: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._open[attempt.request.id] = attempt, ended
        self._engine.send(Submit(attempt.request, attempt.router_address, bool(attempt.trace)))
        try:
            return await ended
        except asyncio.CancelledError:
            self._engine.send(Cancel(attempt.request.id))
            raise

    def _hear(self, message: Ended | EngineReport) -> None:
        if isinstance(message, EngineReport):
            self._note.report = message
            self._warmed_up.set()
            return
        attempt, ended = self._open.pop(message.request_id)
        if not ended.done():
            ended.set_result(None)
        if message.timeline:
            tracers = self._tracing.tracer, self._drafter_tracing.tracer
            record_timeline(*tracers, extract(attempt.trace), message.timeline, time.time())

    async def _post(self) -> None:
        while True:
            self._note.heartbeat += 1
            self._note.streams = Counter(attempt.router for attempt, _ in self._open.values())
            with suppress(Exception):  # the head may be restarting; routers notice if it lasts
                await asyncio.to_thread(self._board.publish, self._name, self._note)
            await asyncio.sleep(_POST_SECONDS)

    async def _end_with_ranks(self) -> None:
        """Ranks share collectives, so they restart together: Serve replaces a replica whose process is gone."""
        try:
            await self._crew.watch_ranks()
        except Exception as error:
            self._lost = describe(error)
        log("replica_lost", "error", replica=self._name, cause=self._lost, streams=len(self._open))
        for _, ended in self._open.values():
            if not ended.done():
                ended.set_result(self._lost)
        self._note.ready = False
        self._crew.shut_down()
        await asyncio.gather(self._flush(), asyncio.sleep(0.2))  # lets the calls above return their cause
        os._exit(1)

    async def _flush(self) -> None:
        flushes = [asyncio.to_thread(tracing.flush) for tracing in (self._tracing, self._drafter_tracing)]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*flushes), 1.0)

    async def __del__(self) -> None:
        """Serve calls this after draining."""
        for task in self._tasks:
            task.cancel()
        self._crew.shut_down()
        await self._flush()
