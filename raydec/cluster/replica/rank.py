"""The rank actor: one shard of the target. Rank 0 runs the engine, and the others follow its plans."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raydec.cluster.deployment import Deployment
from raydec.cluster.process_tuning import freeze_heap, set_preempting
from raydec.cluster.replica.engine_loop import EngineLoop
from raydec.cluster.replica.health_probe import HealthProbe, HealthStatus
from raydec.cluster.replica.remote_drafter import RemoteDrafter
from raydec.cluster.transport.channel import Address, Receiver, Sender
from raydec.cluster.transport.messages import Cancel, DrafterLost, Submit
from raydec.core.scheduling.step_plan import Segment
from raydec.core.speculation.proposal import Drafter
from raydec.engine.protocols import Executor
from raydec.engine.startup.build import build_engine, build_inline_drafter, build_kernels, build_runner
from raydec.engine.startup.read_ahead import read_ahead
from raydec.telemetry.logs import log

if TYPE_CHECKING:
    from raydec.models.decoder import ProcessGroup


def _warn(drafter: str, problem: str) -> None:
    log("drafter_suspect", "warning", drafter=drafter, cause=problem)


class Rank:
    def __init__(self, deployment: Deployment, index: int, secret: bytes) -> None:
        self._deployment, self._index, self._shard = deployment, index, deployment.resolved.shards[index]
        self._vitals = HealthProbe()
        self._pages: int | None = None
        host = self._vitals.host
        self._inbox: Receiver = Receiver(host, secret, list[Segment] if index else Submit | Cancel | DrafterLost)
        remote = index == 0 and deployment.has_drafter_actor
        self._drafter = RemoteDrafter(host, secret, bool(deployment.resolved.taps)) if remote else None

    def vitals(self) -> HealthStatus:
        return self._vitals.read()

    def addresses(self) -> tuple[Address, Address | None]:
        """Its own inbox, and the one for a drafter's answers."""
        return self._inbox.address, self._drafter.address if self._drafter else None

    def import_modules(self) -> tuple[str, int] | None:
        """Rank 0 of several returns where the ranks meet."""
        with self._vitals.phase("import"):
            set_preempting(True)  # for the kernels' threads
            if self._index % self._deployment.ranks_per_host == 0:
                read_ahead(self._deployment.resolved.target)
            import torch

            from raydec.worker.collectives import open_store

            resolved = self._deployment.resolved
            self._kernels = build_kernels(resolved, self._deployment.ranks_per_host)
            if self._kernels.name != "reference":
                torch.set_num_threads(1)  # torch's idle threads would spin on the kernels' cores
        if self._index or self._deployment.settings.ranks == 1:
            return None
        self._store = open_store(self._vitals.host)
        return self._vitals.host, self._store.port

    def _join(self, host: str, port: int) -> tuple["ProcessGroup", Callable[[int], int]]:
        from raydec.worker.collectives import GlooGroup, join_store, min_across_ranks
        from raydec.worker.nccl import NcclGroup

        store = join_store(host, port)
        least = min_across_ranks(store, self._index, self._deployment.settings.ranks)
        if self._deployment.resolved.on_gpu:
            return NcclGroup(store, self._shard, self._kernels.device), least
        return GlooGroup(store, self._shard, self._vitals.host), least

    def load(self, meeting: tuple[str, int] | None) -> None:
        resolved, vitals = self._deployment.resolved, self._vitals
        with vitals.phase("compile"):
            self._kernels.compile()
        with vitals.phase("load"):
            group, least = self._join(*meeting) if meeting else (None, int)
            self._runner = build_runner(
                resolved, resolved.target, self._kernels, self._shard, group, vitals.set_progress, least
            )
            self._pages = self._runner.cache_config.pages
        freeze_heap()

    def states(self) -> dict[str, Callable[[], Any]]:
        """What opens each learned drafter's table of hidden states, in another process on this host."""
        readers = self._runner.hidden_states.readers if self._runner.hidden_states else {}
        return {name: reader.table.opener() for name, reader in readers.items()}

    def _executor(self, followers: list[Address]) -> Executor:
        from raydec.worker.executor import RankExecutor

        outboxes = [Sender(address) for address in followers]

        def announce(segments: list[Segment]) -> None:
            for outbox in outboxes:
                outbox.send(segments)

        return RankExecutor(self._runner, announce, self._deployment.overlaps_device)

    def lead(self, followers: list[Address], replica: Address) -> None:
        resolved = self._deployment.resolved
        with self._vitals.phase("warm_up"):
            drafter: Drafter | None = self._drafter
            if not drafter and resolved.settings.drafter != "none":
                drafter = build_inline_drafter(resolved, self._runner)
            engine = build_engine(resolved, self._executor(followers), drafter, self._pages, _warn)
        set_preempting(True)
        EngineLoop(self._deployment, engine, self._inbox, Sender(replica), self._vitals).run()

    def follow(self) -> None:
        import torch

        set_preempting(True)
        with torch.inference_mode():
            while True:
                if segments := self._inbox.receive(1.0):
                    self._runner.run(segments)
