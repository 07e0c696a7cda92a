"""The rank actor, which holds one tensor-parallel and pipeline-parallel shard of the target model.

Rank 0 also runs the engine loop, and sends each step's segments to the other ranks, its followers. Modules that need
torch are imported inside methods, so that the actor answers health checks while that slow import runs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import ray

from raydec.cluster.deployment import Deployment
from raydec.cluster.process_tuning import freeze_heap
from raydec.cluster.replica.engine_loop import EngineLoop
from raydec.cluster.replica.gpu_assignment import ReservedGpu
from raydec.cluster.replica.remote_drafter import RemoteDrafter
from raydec.cluster.replica.worker import Worker, log_disabled_fast_path
from raydec.cluster.transport.channel import Address, Receiver, Sender, broadcast
from raydec.cluster.transport.messages import EngineCommand
from raydec.core.scheduling.step_plan import Segment
from raydec.core.speculation.draft_command import DraftCommand
from raydec.core.speculation.proposal import Drafter
from raydec.engine.engine import Engine
from raydec.engine.protocols import Executor
from raydec.engine.startup.build import build_engine
from raydec.engine.startup.drafter_kinds.base import DraftFollowers
from raydec.engine.startup.drafters import (
    build_inline_drafter,
    follow_rank0,
    inline_drafter_group,
    prepare_drafting_ahead,
)
from raydec.engine.startup.model_runner import build_kernels, build_runner, check_gpu_kernels
from raydec.engine.startup.read_ahead import read_ahead
from raydec.telemetry.logs import log

_IDLE_WAIT_SECONDS = 1.0  # the length of one wait for the next step; an idle follower simply waits again


def _log_suspect_drafter(drafter: str, problem: str) -> None:
    log("drafter_suspect", "warning", drafter=drafter, cause=problem)


class Rank(Worker):
    """Start-up is `import_modules`, then `load`, and then `run_engine` on rank 0 or `run_follower` on any other."""

    def __init__(self, deployment: Deployment, rank: int, secret: bytes) -> None:
        super().__init__()
        self._deployment = deployment
        self._resolved = deployment.resolved
        self._rank = rank
        self._shard = deployment.resolved.shards[rank]
        self._num_pages: int | None = None  # the size of the KV cache, which is known once the weights are loaded
        # Rank 0 receives its replica's commands, and a follower receives each step's segments and draft commands.
        message_type = EngineCommand if rank == 0 else list[Segment] | DraftCommand
        self._receiver: Receiver[Any] = Receiver(self._probe.host, secret, message_type)
        self._remote_drafter: RemoteDrafter | None = None
        if rank == 0 and deployment.has_drafter_actor:
            reads_hidden_states = bool(self._resolved.taps)
            self._remote_drafter = RemoteDrafter(self._probe.host, secret, reads_hidden_states)

    def reserved_gpu(self) -> ReservedGpu:
        (gpu_id,) = ray.get_gpu_ids()
        return ReservedGpu(ray.get_runtime_context().get_node_id(), str(gpu_id))

    def addresses(self) -> tuple[Address, Address | None]:
        """Returns the address of this rank's receiver and, on rank 0, the one where a drafter announces itself."""
        drafter_address = self._remote_drafter.address if self._remote_drafter else None
        return self._receiver.address, drafter_address

    def import_modules(self) -> tuple[str, int] | None:
        """Imports torch and the kernels.

        If there are several ranks, rank 0 also opens torch.distributed's rendezvous store, and returns its host and
        port.
        """
        with self._probe.phase("import"):
            self._prepare_thread()
            if self._rank % self._deployment.ranks_per_host == 0:  # the first rank on each host
                read_ahead(self._resolved.target)
            import torch

            self._kernels = build_kernels(self._resolved, self._deployment.ranks_per_host)
            if self._kernels.name != "reference":
                torch.set_num_threads(1)  # torch's idle threads would spin on the cores that the kernels use
        if self._rank != 0 or self._deployment.settings.num_ranks == 1:
            return None
        return self.open_rendezvous()

    def load(self, rendezvous: tuple[str, int] | None) -> None:
        """Compiles the kernels, joins the other ranks, loads this shard's weights and allocates its KV cache."""
        resolved = self._resolved
        self._prepare_thread()
        if self._rank == 0 and self._deployment.settings.learn:
            from raydec.training.live.recorder import check_learning

            check_learning(resolved)
        store, min_across_ranks = self._join_store(rendezvous, self._rank, resolved.settings.num_ranks)
        with self._probe.phase("compile"):
            self._kernels.compile()
            check_gpu_kernels(resolved, self._kernels, log_disabled_fast_path, min_across_ranks)
        with self._probe.phase("load"):
            group = self._join_process_group(store, resolved, self._shard, self._kernels) if store else None
            self._runner = build_runner(
                resolved, resolved.target, self._kernels, self._shard, group, self._probe.set_progress, min_across_ranks
            )
            self._num_pages = self._runner.cache_config.num_pages
        freeze_heap()

    def hidden_state_openers(self) -> dict[str, Callable[[], Any]]:
        """Returns, per learned drafter, a function that maps its table of hidden states in another local process."""
        return self._runner.hidden_states.openers() if self._runner.hidden_states else {}

    def run_engine(self, follower_addresses: list[Address], replica_address: Address) -> None:
        """Rank 0 only: builds the engine, warms it up, and runs its loop until the process ends."""
        self._prepare_thread()
        with self._probe.phase("warm_up"):
            to_followers = partial(broadcast, [Sender(address) for address in follower_addresses])
            drafter: Drafter | None = self._remote_drafter
            if drafter is None and self._resolved.settings.drafter != "none":
                group = inline_drafter_group(self._resolved, self._runner)
                followers = DraftFollowers(group, to_followers) if group else None
                drafter = build_inline_drafter(self._resolved, self._runner, followers)
            executor = self._build_executor(to_followers, drafter)
            engine = self._build_engine(executor, drafter)
            recorder = None
            if self._deployment.settings.learn:
                from raydec.training.live.recorder import Recorder

                assert self._runner.hidden_states
                recorder = Recorder(self._resolved, engine, self._runner.hidden_states)
        EngineLoop(self._deployment, engine, self._receiver, Sender(replica_address), self._probe, recorder).run()

    def _build_engine(self, executor: Executor, drafter: Drafter | None) -> Engine:
        return build_engine(self._resolved, executor, drafter, self._num_pages, _log_suspect_drafter)

    def _build_executor(self, to_followers: Callable[[list[Segment]], None], drafter: Drafter | None) -> Executor:
        """Returns the executor that runs each step on this rank, and sends it to the followers."""
        from raydec.worker.executor import RankExecutor

        drafts_ahead = prepare_drafting_ahead(self._resolved, drafter)
        return RankExecutor(self._runner, to_followers, self._deployment.overlaps_device, drafts_ahead)

    def run_follower(self) -> None:
        """Every rank but 0: runs each step and each draft command that rank 0 sends, until the process ends."""
        self._prepare_thread()
        follow_rank0(self._resolved, self._runner, partial(self._receiver.receive, _IDLE_WAIT_SECONDS))
