"""The drafter actor. It shares nothing with the ranks but a line, so it can restart alone."""

import socket
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from raydec.cluster.channel import Address, Outbox
from raydec.cluster.deployment import Deployment
from raydec.cluster.line import Line
from raydec.cluster.messages import DraftCall, DrafterReady, DraftReply
from raydec.cluster.process_tuning import set_preempting, settle_memory
from raydec.cluster.vitals import Reading, Vitals
from raydec.engine.assemble import attach_states, build_drafter
from raydec.engine.read_ahead import read_ahead

_GREETING_SECONDS = 10


class DrafterActor:
    def __init__(self, deployment: Deployment) -> None:
        self._blueprint, self._vitals = deployment.blueprint, Vitals()

    def vitals(self) -> Reading:
        return self._vitals.read()

    def load(self) -> None:
        set_preempting(True)  # for the kernels' threads
        for model in self._blueprint.draft_models.values():
            if model.source != self._blueprint.target.source:
                read_ahead(model)
            import torch

            torch.set_num_threads(1)
        self._drafter = build_drafter(self._blueprint)
        settle_memory()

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
            for ask in call.asks:
                histories.setdefault(ask.request_id, []).extend(ask.tokens)
            asks = [replace(ask, tokens=histories[ask.request_id]) for ask in call.asks]
            reply = DraftReply(self._drafter.propose(asks, 0.0), len(histories))
            self._vitals.busy_since = None
            line.send(reply)
            while (later := line.receive(60)) is None:
                pass
            call = later

    def _wait_for_engine(self, engine: Address) -> tuple[Line[DraftCall], DraftCall]:
        host, outbox = self._vitals.host, Outbox(engine)
        with socket.create_server((host, 0)) as listener, closing(outbox):
            outbox.send(DrafterReady(Address(f"tcp://{host}:{listener.getsockname()[1]}", engine.secret)))
            while True:
                line: Line[DraftCall] = Line(listener.accept()[0], engine.secret, DraftCall)
                with suppress(OSError):
                    if call := line.receive(_GREETING_SECONDS):
                        line.be_patient()
                        return line, call
                line.close()
