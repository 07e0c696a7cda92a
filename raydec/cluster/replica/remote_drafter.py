"""Rank 0's client for the drafter actor."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from raydec.cluster.transport.channel import Receiver
from raydec.cluster.transport.messages import DrafterReady, DraftRpcReply, DraftRpcRequest
from raydec.cluster.transport.rpc import RpcConnection
from raydec.core.speculation.loaded_drafter import LoadedDrafter
from raydec.core.speculation.proposal import DraftRequest, DraftResult
from raydec.models.cache_config import pages_for

_HANDSHAKE_WAIT_SECONDS = 0.05  # a step waits this long for a new drafter's first reply, and then goes on without it


@dataclass
class _Sent:
    """How much of one request the drafter has."""

    num_tokens: int = 0
    page_table: list[int] = field(default_factory=list)  # the sequence's own list, which a preemption replaces
    num_pages: int = 0  # leading pages of that list, which hold computed tokens and so can't change


class RemoteDrafter:
    """Implements the `Drafter` protocol by calling a `DrafterActor`.

    When the drafter is late, dead or still starting, `propose` returns no drafts and the step is an ordinary decode.
    Only one call is outstanding at a time, so a slow drafter builds up no backlog. A new drafter announces itself
    at `address`, and is picked up by the next `propose` or `poll`.
    """

    def __init__(self, host: str, secret: bytes, reads_hidden_states: bool = False) -> None:
        self._reads_hidden_states = reads_hidden_states
        self._announcements: Receiver[DrafterReady] = Receiver(host, secret, DrafterReady)
        self.address = self._announcements.address
        self._connection: RpcConnection[DraftRpcReply] | None = None
        self._awaiting_reply = False
        self._sent: dict[str, _Sent] = {}  # by request id
        self._unsent_releases: list[str] = []  # the ids of ended requests, which go out with the next call
        self.num_requests = 0  # the number of requests that the drafter has state for, as of its last reply
        # Called with what each new drafter serves, by name.
        self.on_connect: Callable[[dict[str, LoadedDrafter]], None] = lambda drafters: None

    @property
    def connected(self) -> bool:
        return self._connection is not None

    def disconnect(self) -> None:
        """Closes the connection and forgets what was sent on it, so the next drafter is sent every token afresh."""
        if self._connection:
            self._connection.close()
        self._connection = None
        self._awaiting_reply = False
        self._sent = {}
        self._unsent_releases = []
        self.num_requests = 0

    def propose(self, draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
        """Returns the drafter's proposals, or an unanswered result if they don't come within `timeout` seconds."""
        try:
            is_free = self._prepare_to_call()
            if not draft_requests:
                return DraftResult(answered=not self._awaiting_reply)
            if is_free:
                self._send_call([self._take_unsent_part(each) for each in draft_requests])
                return self._receive_reply(timeout)
        except OSError:
            self.disconnect()
        return DraftResult(answered=False)

    def release(self, request_id: str) -> None:
        if self._sent.pop(request_id, None) is not None:
            self._unsent_releases.append(request_id)

    def poll(self) -> None:
        """Call this while the engine is idle. It connects to a new drafter, and sends any unsent releases."""
        try:
            if self._prepare_to_call() and self._unsent_releases:
                self._send_call([])
        except OSError:
            self.disconnect()

    def _take_unsent_part(self, draft_request: DraftRequest) -> DraftRequest:
        """Leaves out the tokens and pages that the drafter has, and all pages unless a learned drafter will run."""
        sent = self._sent.setdefault(draft_request.request_id, _Sent())
        tokens = draft_request.tokens[sent.num_tokens :]
        sent.num_tokens = len(draft_request.tokens)
        if sent.page_table is not draft_request.pages:
            sent.page_table = draft_request.pages
            sent.num_pages = 0
        first_page = sent.num_pages
        if self._reads_hidden_states and draft_request.may_run_model:
            sent.num_pages = pages_for(sent.num_tokens - 1)
        return replace(
            draft_request, tokens=tokens, pages=sent.page_table[first_page : sent.num_pages], first_page=first_page
        )

    def _prepare_to_call(self) -> bool:
        """Connects to a drafter that has announced itself, and discards a late reply. Returns whether one is free."""
        if self._connection is None:
            announcement = self._announcements.receive(0)
            if announcement:
                self._connection = RpcConnection.connect(announcement.address, DraftRpcReply)
                self.on_connect(announcement.drafters)
                self._send_call([])  # the drafter accepts a connection only once it has seen a signed message
                self._receive_reply(_HANDSHAKE_WAIT_SECONDS)
        if self._awaiting_reply:
            self._receive_reply(0)
        return self.connected and not self._awaiting_reply

    def _send_call(self, draft_requests: list[DraftRequest]) -> None:
        assert self._connection
        self._connection.send(DraftRpcRequest(self._unsent_releases, draft_requests))
        self._unsent_releases = []
        self._awaiting_reply = True

    def _receive_reply(self, timeout: float) -> DraftResult:
        assert self._connection
        reply = self._connection.receive(timeout)
        if reply is None:
            return DraftResult(answered=False)
        self._awaiting_reply = False
        self.num_requests = reply.num_requests
        return reply.result
