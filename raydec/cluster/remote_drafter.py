"""Rank 0's end of the line to a drafter actor. A late or absent drafter means an ordinary decode."""

from dataclasses import replace

from raydec.cluster.channel import Inbox
from raydec.cluster.line import Line
from raydec.cluster.messages import DraftCall, DrafterReady, DraftReply
from raydec.core.proposal import Ask, Drafted


class RemoteDrafter:
    def __init__(self, host: str, secret: bytes, reads_states: bool = False) -> None:
        self._reads_states = reads_states
        self._inbox: Inbox[DrafterReady] = Inbox(host, secret, DrafterReady)
        self.address = self._inbox.address
        self._line: Line[DraftReply] | None = None
        self.disconnect()

    @property
    def connected(self) -> bool:
        return self._line is not None

    def disconnect(self) -> None:
        if self._line:
            self._line.close()
        self._line, self._awaited = None, False
        self._sent: dict[str, int] = {}  # how many of each request's tokens the drafter has
        self._released: list[str] = []
        self.holding = 0

    def propose(self, asks: list[Ask], patience: float) -> Drafted:
        try:
            if self._ready():
                self._call(list(map(self._shortened, asks)))
                self._sent.update((ask.request_id, len(ask.tokens)) for ask in asks)
                return self._answer(patience)
        except OSError:
            self.disconnect()
        return Drafted(answered=False)

    def _shortened(self, ask: Ask) -> Ask:
        pages = ask.pages if self._reads_states and ask.effort else []
        return replace(ask, tokens=ask.tokens[self._sent.get(ask.request_id, 0) :], pages=pages)

    def release(self, request_id: str) -> None:
        if self._sent.pop(request_id, None) is not None:
            self._released.append(request_id)

    def tend(self) -> None:
        """Between steps: notices a new drafter, and passes on releases that no call has carried."""
        try:
            if self._ready() and self._released:
                self._call([])
        except OSError:
            self.disconnect()

    def _ready(self) -> bool:
        """One call at a time, so that a slow drafter gets no backlog. Its late answer is dropped."""
        if self._line is None and (hello := self._inbox.receive(0)):
            self._line = Line.connect(hello.address, DraftReply)
            self._call([])  # shows the secret
            self._answer(0.05)
        if self._awaited:
            self._answer(0)
        return self.connected and not self._awaited

    def _call(self, asks: list[Ask]) -> None:
        assert self._line
        self._line.send(DraftCall(self._released, asks))
        self._released, self._awaited = [], True

    def _answer(self, patience: float) -> Drafted:
        assert self._line
        if (reply := self._line.receive(patience)) is None:
            return Drafted(answered=False)
        self._awaited, self.holding = False, reply.holding
        return reply.drafted
