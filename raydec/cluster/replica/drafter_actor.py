"""The drafter actor. It shares nothing with the ranks but a line, so it can restart alone."""

import socket
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from raydec.cluster.deployment import Deployment
from raydec.cluster.process_tuning import freeze_heap, set_preempting
from raydec.cluster.replica.health_probe import HealthProbe, HealthStatus
from raydec.cluster.transport.channel import Address, Sender
from raydec.cluster.transport.messages import DrafterReady, DraftRpcReply, DraftRpcRequest
from raydec.cluster.transport.rpc import RpcConnection
from raydec.engine.startup.build import attach_states, build_drafter
from raydec.engine.startup.read_ahead import read_ahead

_GREETING_SECONDS = 10


class DrafterActor:
    def __init__(self, deployment: Deployment) -> None:
        self._resolved, self._vitals = deployment.resolved, HealthProbe()

    def vitals(self) -> HealthStatus:
        return self._vitals.read()

    def load(self) -> None:
        set_preempting(True)  # for the kernels' threads
        for model in self._resolved.draft_models.values():
            if model.source != self._resolved.target.source:
                read_ahead(model)
            import torch

            torch.set_num_threads(1)
        self._drafter = build_drafter(self._resolved)
        freeze_heap()

    def run(self, engine: Address, states: Mapping[str, Callable[[], Any]]) -> None:
        """Raises when the engine's line breaks, and the replica then starts another drafter."""
        assert self._drafter
        attach_states(self._drafter, {name: open_table() for name, open_table in states.items()})
        set_preempting(True)
        line, call = self._wait_for_engine(engine)
        histories: dict[str, list[int]] = {}
        while True:
            self._vitals.busy_since = time.monotonic()
            for request_id in call.released:
                histories.pop(request_id, None)
                self._drafter.release(request_id)
            for draft_request in call.draft_requests:
                histories.setdefault(draft_request.request_id, []).extend(draft_request.tokens)
            draft_requests = [
                replace(draft_request, tokens=histories[draft_request.request_id])
                for draft_request in call.draft_requests
            ]
            reply = DraftRpcReply(self._drafter.propose(draft_requests, 0.0), len(histories))
            self._vitals.busy_since = None
            line.send(reply)
            while (later := line.receive(60)) is None:
                pass
            call = later

    def _wait_for_engine(self, engine: Address) -> tuple[RpcConnection[DraftRpcRequest], DraftRpcRequest]:
        host, outbox = self._vitals.host, Sender(engine)
        with socket.create_server((host, 0)) as listener, closing(outbox):
            outbox.send(DrafterReady(Address(f"tcp://{host}:{listener.getsockname()[1]}", engine.secret)))
            while True:
                line: RpcConnection[DraftRpcRequest] = RpcConnection(
                    listener.accept()[0], engine.secret, DraftRpcRequest
                )
                with suppress(OSError):
                    if call := line.receive(_GREETING_SECONDS):
                        line.disable_timeout()
                        return line, call
                line.close()
