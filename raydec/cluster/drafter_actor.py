"""The drafter actor. It shares nothing with the ranks but a channel, so it can restart alone."""

import time
from dataclasses import replace

from raydec.cluster.channel import Address, Inbox, Outbox
from raydec.cluster.deployment import Deployment
from raydec.cluster.messages import DraftCall, DrafterReady, DraftReply
from raydec.cluster.process_tuning import set_preempting, settle_memory
from raydec.cluster.vitals import Reading, Vitals
from raydec.engine.assemble import build_drafter
from raydec.engine.read_ahead import read_ahead


class DrafterActor:
    def __init__(self, deployment: Deployment) -> None:
        self._blueprint, self._vitals = deployment.blueprint, Vitals()

    def vitals(self) -> Reading:
        return self._vitals.read()

    def load(self) -> None:
        set_preempting(True)  # for the kernels' threads
        if self._blueprint.draft_model:
            read_ahead(self._blueprint.draft_model)
            import torch

            torch.set_num_threads(1)
        self._drafter = build_drafter(self._blueprint)
        settle_memory()

    def run(self, engine: Address) -> None:
        assert self._drafter
        set_preempting(True)
        inbox: Inbox[DraftCall] = Inbox(self._vitals.host, engine.secret, DraftCall)
        outbox = Outbox(engine)
        outbox.send(DrafterReady(inbox.address))
        histories: dict[str, list[int]] = {}
        while True:
            if (call := inbox.receive(1.0)) is None:
                continue
            self._vitals.busy_since = time.monotonic()
            for request_id in call.released:
                histories.pop(request_id, None)
                self._drafter.release(request_id)
            for ask in call.asks:
                histories.setdefault(ask.request_id, []).extend(ask.tokens)
            asks = [replace(ask, tokens=histories[ask.request_id]) for ask in call.asks]
            outbox.send(DraftReply(call.serial, self._drafter.propose(asks, 0.0), len(histories)))
            self._vitals.busy_since = None
