"""The drafter actor, which runs a replica's drafter in a process of its own.

It takes part in no collective, and holds nothing that it can't rebuild, so it can be restarted without the ranks.
Rank 0's end of the connection is `RemoteDrafter`.
"""

import socket
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from raydec.cluster.deployment import Deployment
from raydec.cluster.process_tuning import freeze_heap, set_wakeup_preemption
from raydec.cluster.replica.health_probe import HealthProbe, HealthStatus
from raydec.cluster.transport.channel import Address, Sender
from raydec.cluster.transport.messages import DrafterReady, DraftRpcReply, DraftRpcRequest
from raydec.cluster.transport.rpc import RpcConnection
from raydec.engine.startup.drafters import attach_hidden_states, build_drafter
from raydec.engine.startup.read_ahead import read_ahead

_HANDSHAKE_TIMEOUT_SECONDS = 10  # a new connection is closed unless a signed message arrives within this time
_IDLE_WAIT_SECONDS = 60  # the length of one wait for the next call; an idle drafter simply waits again


class DrafterActor:
    """`WorkerGroup` calls the public methods by name through a Ray actor handle, which no type checker follows."""

    def __init__(self, deployment: Deployment) -> None:
        self._resolved = deployment.resolved
        self._probe = HealthProbe()
        self._tokens: dict[str, list[int]] = {}  # by request id, every token that rank 0 has sent so far

    def health(self) -> HealthStatus:
        return self._probe.read()

    def load(self) -> None:
        """Builds the drafter, loading any draft models."""
        set_wakeup_preemption(True)  # the kernels' threads inherit this
        for model in self._resolved.model_drafters.values():
            if model.source != self._resolved.target.source:  # a rank is already reading the target's files
                read_ahead(model)
            import torch  # a slow import, which an n-gram drafter never needs

            torch.set_num_threads(1)
        self._drafter = build_drafter(self._resolved)
        freeze_heap()

    def run(self, engine_address: Address, hidden_state_openers: Mapping[str, Callable[[], Any]]) -> None:
        """Answers rank 0's calls until the connection breaks. Then it raises, and the replica starts another drafter.

        `hidden_state_openers` is the result of `Rank.hidden_state_openers`.
        """
        assert self._drafter
        attach_hidden_states(self._drafter, {name: open_table() for name, open_table in hidden_state_openers.items()})
        set_wakeup_preemption(True)  # this call may be on another thread than `load` was
        call: DraftRpcRequest | None
        connection, call = self._accept_engine(engine_address)
        while True:
            if call is not None:
                self._probe.busy_since = time.monotonic()
                reply = self._handle(call)
                self._probe.busy_since = None
                connection.send(reply)
            call = connection.receive(_IDLE_WAIT_SECONDS)

    def _handle(self, call: DraftRpcRequest) -> DraftRpcReply:
        assert self._drafter
        for request_id in call.released:
            self._tokens.pop(request_id, None)
            self._drafter.release(request_id)
        # A call carries only each request's new tokens, but a drafter expects the whole sequence.
        draft_requests = []
        for draft_request in call.draft_requests:
            tokens = self._tokens.setdefault(draft_request.request_id, [])
            tokens.extend(draft_request.tokens)
            draft_requests.append(replace(draft_request, tokens=tokens))
        draft_result = self._drafter.propose(draft_requests, 0.0)  # a drafter in this process ignores the timeout
        return DraftRpcReply(draft_result, len(self._tokens))

    def _accept_engine(self, engine_address: Address) -> tuple[RpcConnection[DraftRpcRequest], DraftRpcRequest]:
        """Tells rank 0 where to connect, and returns the first connection that sends a signed call, with that call."""
        host = self._probe.host
        secret = engine_address.secret
        with socket.create_server((host, 0)) as listener, closing(Sender(engine_address)) as sender:
            port = listener.getsockname()[1]
            sender.send(DrafterReady(Address(f"tcp://{host}:{port}", secret)))
            while True:
                accepted, _ = listener.accept()
                connection: RpcConnection[DraftRpcRequest] = RpcConnection(accepted, secret, DraftRpcRequest)
                with suppress(OSError):
                    first_call = connection.receive(_HANDSHAKE_TIMEOUT_SECONDS)
                    if first_call:
                        connection.disable_timeout()
                        return connection, first_call
                connection.close()
