"""Rank 0's end of the channel to a drafter actor. A late or absent drafter means an ordinary decode."""

import time
from dataclasses import replace

from raydec.cluster.channel import Inbox, Outbox
from raydec.cluster.messages import DraftCall, DrafterReady, DraftReply
from raydec.core.proposal import Ask, Drafted


class RemoteDrafter:
    def __init__(self, host: str, secret: bytes) -> None:
        self._inbox: Inbox[DrafterReady | DraftReply] = Inbox(host, secret, DrafterReady | DraftReply)
        self.address = self._inbox.address
        self._outbox: Outbox | None = None
        self._serial = 0
        self.disconnect()

    @property
    def connected(self) -> bool:
        return self._outbox is not None

    def disconnect(self) -> None:
        if self._outbox:
            self._outbox.close()
        self._outbox, self._awaited = None, False
        self._sent: dict[str, int] = {}  # how many of each request's tokens the drafter has
        self._released: list[str] = []
        self.holding = 0

    def propose(self, asks: list[Ask], patience: float) -> Drafted:
        self._catch_up()
        if not self.connected or self._awaited:  # one call at a time, so that a slow drafter gets no backlog
            return Drafted(answered=False)
        self._call([replace(ask, tokens=ask.tokens[self._sent.get(ask.request_id, 0) :]) for ask in asks])
        self._sent.update((ask.request_id, len(ask.tokens)) for ask in asks)
        deadline = time.monotonic() + patience
        while self._awaited and (left := deadline - time.monotonic()) > 0:
            if (message := self._inbox.receive(max(left, 0.001))) and (drafted := self._take(message)):
                return drafted
        return Drafted(answered=False)

    def release(self, request_id: str) -> None:
        if self._sent.pop(request_id, None) is not None:
            self._released.append(request_id)

    def tend(self) -> None:
        """Between steps: notices a new drafter, and passes on releases that no call has carried."""
        self._catch_up()
        if self._released and not self._awaited:
            self._call([])

    def _catch_up(self) -> None:
        while message := self._inbox.receive(0):
            self._take(message)

    def _call(self, asks: list[Ask]) -> None:
        assert self._outbox
        self._serial += 1
        self._outbox.send(DraftCall(self._serial, self._released, asks))
        self._released, self._awaited = [], True

    def _take(self, message: DrafterReady | DraftReply) -> Drafted | None:
        if isinstance(message, DrafterReady):
            self.disconnect()
            self._outbox = Outbox(message.address)
        elif message.serial == self._serial and self._awaited:
            self._awaited, self.holding = False, message.holding
            return message.drafted
        return None
