"""Rank 0's end of the line to a drafter actor. A late or absent drafter means an ordinary decode."""

from dataclasses import replace

from raydec.cluster.transport.channel import Receiver
from raydec.cluster.transport.messages import DrafterReady, DraftRpcReply, DraftRpcRequest
from raydec.cluster.transport.rpc import RpcConnection
from raydec.core.speculation.proposal import DraftRequest, DraftResult


class RemoteDrafter:
    def __init__(self, host: str, secret: bytes, reads_states: bool = False) -> None:
        self._reads_states = reads_states
        self._inbox: Receiver[DrafterReady] = Receiver(host, secret, DrafterReady)
        self.address = self._inbox.address
        self._line: RpcConnection[DraftRpcReply] | None = None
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

    def propose(self, draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
        try:
            if self._ready():
                self._call(list(map(self._shortened, draft_requests)))
                self._sent.update(
                    (draft_request.request_id, len(draft_request.tokens)) for draft_request in draft_requests
                )
                return self._answer(timeout)
        except OSError:
            self.disconnect()
        return DraftResult(answered=False)

    def _shortened(self, draft_request: DraftRequest) -> DraftRequest:
        pages = draft_request.pages if self._reads_states and draft_request.budget else []
        return replace(
            draft_request, tokens=draft_request.tokens[self._sent.get(draft_request.request_id, 0) :], pages=pages
        )

    def release(self, request_id: str) -> None:
        if self._sent.pop(request_id, None) is not None:
            self._released.append(request_id)

    def poll(self) -> None:
        """Between steps: notices a new drafter, and passes on releases that no call has carried."""
        try:
            if self._ready() and self._released:
                self._call([])
        except OSError:
            self.disconnect()

    def _ready(self) -> bool:
        """One call at a time, so that a slow drafter gets no backlog. Its late answer is dropped."""
        if self._line is None and (hello := self._inbox.receive(0)):
            self._line = RpcConnection.connect(hello.address, DraftRpcReply)
            self._call([])  # shows the secret
            self._answer(0.05)
        if self._awaited:
            self._answer(0)
        return self.connected and not self._awaited

    def _call(self, draft_requests: list[DraftRequest]) -> None:
        assert self._line
        self._line.send(DraftRpcRequest(self._released, draft_requests))
        self._released, self._awaited = [], True

    def _answer(self, timeout: float) -> DraftResult:
        assert self._line
        if (reply := self._line.receive(timeout)) is None:
            return DraftResult(answered=False)
        self._awaited, self.holding = False, reply.holding
        return reply.drafted
