"""Rank 0's standing loop: take commands, step the engine, send tokens."""

import time
from dataclasses import dataclass, field

from raydec.cluster.deployment import Deployment
from raydec.cluster.replica.engine_stats import EngineStats
from raydec.cluster.replica.health_probe import HealthProbe
from raydec.cluster.replica.remote_drafter import RemoteDrafter
from raydec.cluster.transport.channel import Address, Receiver, Sender
from raydec.cluster.transport.messages import Cancel, DrafterLost, Ended, Submit
from raydec.core.request import RequestUpdate
from raydec.engine.engine import Engine

_REPORT_SECONDS = 0.25
_IDLE_LINK_SECONDS = 60
# A chunk costs Serve about a millisecond, so more streams merge their tokens for longer.
_STREAMS_AN_INTERVAL, _MOST_INTERVALS = 3, 5


@dataclass
class _Link:
    """To one router."""

    outbox: Sender
    sent_at: float
    held: list[RequestUpdate] = field(default_factory=list)
    requests: int = 0


class EngineLoop:
    def __init__(
        self,
        deployment: Deployment,
        engine: Engine,
        inbox: Receiver[Submit | Cancel | DrafterLost],
        replica: Sender,
        vitals: HealthProbe,
    ) -> None:
        self._engine, self._inbox, self._replica, self._vitals = engine, inbox, replica, vitals
        self._interval = deployment.settings.stream_interval_ms / 1000
        self._watch = EngineStats(deployment.resolved, engine)
        self._remote = engine.drafter if isinstance(engine.drafter, RemoteDrafter) else None
        self._links: dict[Address, _Link] = {}
        self._link_of: dict[str, _Link] = {}
        self._unheard: set[str] = set()  # requests whose first token is still to come
        self._overlap = deployment.overlaps_device
        self._unsettled: list[RequestUpdate] | None = None  # the last step's, until the next is on the device
        self._reported_at = 0.0

    def run(self) -> None:
        while True:
            self._report()
            wait = 0.0 if self._engine.busy else _REPORT_SECONDS
            while (command := self._inbox.receive(wait)) is not None:
                self._obey(command)
                wait = 0.0
            if self._engine.busy:
                self._step()
            elif self._remote:
                self._remote.poll()

    def _obey(self, command: Submit | Cancel | DrafterLost) -> None:
        if isinstance(command, Submit):
            request = command.request
            self._engine.add(request)
            if command.router not in self._links:
                self._links[command.router] = _Link(Sender(command.router), time.monotonic())
            self._link_of[request.id] = self._links[command.router]
            self._link_of[request.id].requests += 1
            self._unheard.add(request.id)
            if command.traced:
                self._watch.trace(request.id)
        elif isinstance(command, Cancel):
            self._settle()
            if command.request_id in self._link_of:
                self._engine.cancel(command.request_id)
                self._end(command.request_id)
        elif self._remote:
            self._remote.disconnect()

    def _step(self) -> None:
        if self._engine.scheduler.next_prefill_tokens() > 32:  # a long step is coming
            self._settle()
            self._send(0.0)
        self._vitals.busy_since = time.monotonic()
        self._engine.launch()
        self._settle()
        self._unsettled = updates = self._engine.collect()
        self._vitals.busy_since = None
        if not self._overlap or not self._engine.busy or any(u.request_id in self._unheard for u in updates):
            self._settle()

    def _settle(self) -> None:
        """Records a step and passes on its tokens. The next step's plan needs none of this."""
        updates, self._unsettled = self._unsettled, None
        if updates is None:
            return
        self._watch.record(updates)
        for update in updates:
            self._link_of[update.request_id].held.append(update)
        urgent = {u.request_id for u in updates if u.finish_reason or u.request_id in self._unheard}
        self._unheard -= urgent
        intervals = min(max(len(self._engine.scheduler.running) / _STREAMS_AN_INTERVAL, 1), _MOST_INTERVALS)
        self._send(self._interval * intervals, urgent)
        for update in updates:
            if update.finish_reason:
                self._end(update.request_id)

    def _send(self, interval: float, urgent: set[str] | None = None) -> None:
        """A first or last token never waits for the timer."""
        now = time.monotonic()
        for link in self._links.values():
            if link.held and now - link.sent_at >= interval:
                link.outbox.send(link.held)
                link.held, link.sent_at = [], now
            elif urgent and (due := [update for update in link.held if update.request_id in urgent]):
                link.outbox.send(due)
                link.held = [update for update in link.held if update.request_id not in urgent]

    def _end(self, request_id: str) -> None:
        self._link_of.pop(request_id).requests -= 1
        self._unheard.discard(request_id)
        self._replica.send(Ended(request_id, self._watch.end(request_id)))

    def _report(self) -> None:
        now = time.monotonic()
        if now - self._reported_at < _REPORT_SECONDS:
            return
        self._reported_at = now
        self._replica.send(self._watch.report())
        for address, link in list(self._links.items()):
            if not link.requests and now - link.sent_at > _IDLE_LINK_SECONDS:
                self._links.pop(address).outbox.close()
