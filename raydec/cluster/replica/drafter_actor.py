"""The drafter actor, which runs a replica's drafter in a process of its own.

It shares no collective with the ranks, and holds nothing that it can't rebuild, so it can be restarted without them.
Rank 0's end of the connection is `RemoteDrafter`.
"""

import socket
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from raydec.cluster.process_tuning import freeze_heap
from raydec.cluster.replica.worker import Worker, log_disabled_fast_path
from raydec.cluster.transport.channel import Address, Receiver, Sender, broadcast
from raydec.cluster.transport.messages import DrafterReady, DrafterSet, DraftRpcReply, DraftRpcRequest
from raydec.cluster.transport.rpc import RpcConnection
from raydec.core.speculation.draft_command import DraftCommand
from raydec.engine.startup.drafter_kinds.base import DraftFollowers
from raydec.engine.startup.drafters import DraftFollower, attach_hidden_states, build_drafter, describe_drafters
from raydec.engine.startup.model_runner import build_kernels, check_gpu_kernels
from raydec.engine.startup.read_ahead import read_ahead
from raydec.engine.startup.resolved_config import ResolvedConfig

if TYPE_CHECKING:
    from raydec.models.process_group import ProcessGroup
    from raydec_kernels import Kernels

_HANDSHAKE_TIMEOUT_SECONDS = 10  # a new connection is closed unless a signed message arrives within this time
_IDLE_WAIT_SECONDS = 60  # the length of one wait for the next call; an idle drafter simply waits again


class _Received(NamedTuple):
    """All that rank 0 has sent of one request."""

    tokens: list[int]
    pages: list[int]


class DrafterActor(Worker):
    """The first of a `DrafterGroup` calls `load` and then `run`. Any other calls `run_follower`."""

    def __init__(self, resolved: ResolvedConfig, tp_rank: int, secret: bytes) -> None:
        super().__init__()
        self._resolved = resolved
        self._tp_rank = tp_rank
        self._commands: Receiver[DraftCommand] | None = None
        if tp_rank:
            self._commands = Receiver(self._probe.host, secret, DraftCommand)
        self._requests: dict[str, _Received] = {}  # by request id
        self._park_threads: Callable[[], None] = lambda: None

    def address(self) -> Address:
        """Returns where a follower receives its commands."""
        assert self._commands
        return self._commands.address

    def resolve(self, drafter_set: DrafterSet) -> ResolvedConfig:
        """Makes `load` load these drafters instead of the configured ones. Returns the config for the followers."""
        from raydec.engine.startup.drafter_swap import with_drafters

        self._resolved = with_drafters(self._resolved, drafter_set.drafters, drafter_set.revisions)
        return self._resolved

    def load(self, rendezvous: tuple[str, int] | None, follower_addresses: list[Address]) -> None:
        """Builds the drafter, loading any draft models."""
        self._prepare_thread(uses_device=bool(self._resolved.model_drafters))
        kernels = None
        followers = None
        if self._resolved.model_drafters:  # an n-gram drafter never needs torch, which is slow to import
            kernels, group = self._load_kernels_and_join(rendezvous)
            self._park_threads = getattr(kernels, "park", self._park_threads)
            senders = [Sender(address) for address in follower_addresses]
            followers = DraftFollowers(group, partial(broadcast, senders)) if group else None
        self._drafter = build_drafter(self._resolved, kernels, followers)
        self._descriptions = describe_drafters(self._resolved)
        freeze_heap()

    def run_follower(self, rendezvous: tuple[str, int]) -> None:
        """Loads this actor's shard, and runs the first actor's commands until the process ends."""
        import torch

        assert self._commands
        self._prepare_thread()
        kernels, group = self._load_kernels_and_join(rendezvous)
        assert group
        drafter = DraftFollower(self._resolved, kernels, self._tp_rank, group)
        freeze_heap()
        with torch.inference_mode():
            while True:
                if command := self._commands.receive(_IDLE_WAIT_SECONDS):
                    drafter.run(command)

    def _load_kernels_and_join(self, rendezvous: tuple[str, int] | None) -> tuple["Kernels", "ProcessGroup | None"]:
        import torch

        torch.set_num_threads(1)
        for model in self._resolved.model_drafters.values():
            if self._tp_rank == 0 and model.source != self._resolved.target.source:  # a rank reads the target's files
                read_ahead(model)
        shards = self._resolved.drafter_shards
        kernels = build_kernels(self._resolved, len(shards))
        store, min_across_ranks = self._join_store(rendezvous, self._tp_rank, len(shards))
        check_gpu_kernels(self._resolved, kernels, log_disabled_fast_path, min_across_ranks)
        return kernels, self._join_process_group(
            store, self._resolved, shards[self._tp_rank], kernels
        ) if store else None

    def run(self, engine_address: Address, hidden_state_openers: Mapping[str, Callable[[], Any]]) -> None:
        """Answers rank 0's calls until the connection breaks. Then it raises, and the replica starts another drafter.

        `hidden_state_openers` is the result of `Rank.hidden_state_openers`.
        """
        assert self._drafter
        self._prepare_thread(uses_device=bool(self._resolved.model_drafters))
        attach_hidden_states(self._drafter, {name: open_table() for name, open_table in hidden_state_openers.items()})
        call: DraftRpcRequest | None
        connection, call = self._accept_engine(engine_address)
        while True:
            if call is not None:
                self._probe.busy_since = time.monotonic()
                reply = self._handle(call)
                self._probe.busy_since = None
                self._park_threads()  # on a CPU they would otherwise spin beside the target's
                connection.send(reply)
            call = connection.receive(_IDLE_WAIT_SECONDS)

    def _handle(self, call: DraftRpcRequest) -> DraftRpcReply:
        assert self._drafter
        for request_id in call.released:
            self._requests.pop(request_id, None)
            self._drafter.release(request_id)
        # A call carries only each request's new tokens and pages, but a drafter expects the whole sequence.
        draft_requests = []
        for draft_request in call.draft_requests:
            tokens, pages = self._requests.setdefault(draft_request.request_id, _Received([], []))
            tokens.extend(draft_request.tokens)
            pages[draft_request.first_page :] = draft_request.pages
            draft_requests.append(replace(draft_request, tokens=tokens, pages=pages, first_page=0))
        draft_result = self._drafter.propose(draft_requests, 0.0)  # a drafter in this process ignores the timeout
        return DraftRpcReply(draft_result, len(self._requests))

    def _accept_engine(self, engine_address: Address) -> tuple[RpcConnection[DraftRpcRequest], DraftRpcRequest]:
        """Tells rank 0 where to connect, and returns the first connection that sends a signed call, with that call."""
        host = self._probe.host
        secret = engine_address.secret
        with socket.create_server((host, 0)) as listener, closing(Sender(engine_address)) as sender:
            port = listener.getsockname()[1]
            sender.send(DrafterReady(Address(f"tcp://{host}:{port}", secret), self._descriptions))
            while True:
                accepted, _ = listener.accept()
                connection: RpcConnection[DraftRpcRequest] = RpcConnection(accepted, secret, DraftRpcRequest)
                with suppress(OSError):
                    first_call = connection.receive(_HANDSHAKE_TIMEOUT_SECONDS)
                    if first_call:
                        connection.disable_timeout()
                        return connection, first_call
                connection.close()
