"""The rank actor: one shard of the target. Rank 0 runs the engine, and the others follow its plans."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raydec.cluster.channel import Address, Inbox, Outbox
from raydec.cluster.deployment import Deployment
from raydec.cluster.engine_loop import EngineLoop
from raydec.cluster.messages import Cancel, DrafterLost, Submit
from raydec.cluster.process_tuning import set_preempting, settle_memory
from raydec.cluster.remote_drafter import RemoteDrafter
from raydec.cluster.vitals import Reading, Vitals
from raydec.core.plan import Segment
from raydec.core.proposal import Drafter
from raydec.engine.assemble import build_engine, build_inline_drafter, build_kernels, build_runner
from raydec.engine.protocols import Executor
from raydec.engine.read_ahead import read_ahead
from raydec.telemetry.logs import log

if TYPE_CHECKING:
    from raydec.models.decoder import Group


def _warn(drafter: str, problem: str) -> None:
    log("drafter_suspect", "warning", drafter=drafter, cause=problem)


class Rank:
    def __init__(self, deployment: Deployment, index: int, secret: bytes) -> None:
        self._deployment, self._index, self._shard = deployment, index, deployment.blueprint.shards[index]
        self._vitals = Vitals()
        self._pages: int | None = None
        host = self._vitals.host
        self._inbox: Inbox = Inbox(host, secret, list[Segment] if index else Submit | Cancel | DrafterLost)
        remote = index == 0 and deployment.has_drafter_actor
        self._drafter = RemoteDrafter(host, secret, bool(deployment.blueprint.taps)) if remote else None

    def vitals(self) -> Reading:
        return self._vitals.read()

    def addresses(self) -> tuple[Address, Address | None]:
        """Its own inbox, and the one for a drafter's answers."""
        return self._inbox.address, self._drafter.address if self._drafter else None

    def import_modules(self) -> tuple[str, int] | None:
        """Rank 0 of several returns where the ranks meet."""
        with self._vitals.phase("import"):
            set_preempting(True)  # for the kernels' threads
            if self._index % self._deployment.ranks_per_host == 0:
                read_ahead(self._deployment.blueprint.target)
            import torch

            from raydec.worker.collectives import open_store

            blueprint = self._deployment.blueprint
            self._kernels = build_kernels(blueprint, self._deployment.ranks_per_host)
            if self._kernels.name != "reference":
                torch.set_num_threads(1)  # torch's idle threads would spin on the kernels' cores
        if self._index or self._deployment.settings.ranks == 1:
            return None
        self._store = open_store(self._vitals.host)
        return self._vitals.host, self._store.port

    def _join(self, host: str, port: int) -> tuple["Group", Callable[[int], int]]:
        from raydec.worker.collectives import GlooGroup, join_store, least_among
        from raydec.worker.nccl import NcclGroup

        store = join_store(host, port)
        least = least_among(store, self._index, self._deployment.settings.ranks)
        if self._deployment.blueprint.on_gpu:
            return NcclGroup(store, self._shard, self._kernels.device), least
        return GlooGroup(store, self._shard, self._vitals.host), least

    def load(self, meeting: tuple[str, int] | None) -> None:
        blueprint, vitals = self._deployment.blueprint, self._vitals
        with vitals.phase("compile"):
            self._kernels.compile()
        with vitals.phase("load"):
            group, least = self._join(*meeting) if meeting else (None, int)
            self._runner = build_runner(
                blueprint, blueprint.target, self._kernels, self._shard, group, vitals.set_progress, least
            )
            self._pages = self._runner.capacity.pages
        settle_memory()

    def states(self) -> dict[str, Callable[[], Any]]:
        """What opens each learned drafter's table of hidden states, in another process on this host."""
        readers = self._runner.states.readers if self._runner.states else {}
        return {name: reader.table.opener() for name, reader in readers.items()}

    def _executor(self, followers: list[Address]) -> Executor:
        from raydec.worker.executor import RankExecutor

        outboxes = [Outbox(address) for address in followers]

        def announce(segments: list[Segment]) -> None:
            for outbox in outboxes:
                outbox.send(segments)

        return RankExecutor(self._runner, announce, self._deployment.overlaps_device)

    def lead(self, followers: list[Address], replica: Address) -> None:
        blueprint = self._deployment.blueprint
        with self._vitals.phase("warm_up"):
            drafter: Drafter | None = self._drafter
            if not drafter and blueprint.settings.drafter != "none":
                drafter = build_inline_drafter(blueprint, self._runner)
            engine = build_engine(blueprint, self._executor(followers), drafter, self._pages, _warn)
        set_preempting(True)
        EngineLoop(self._deployment, engine, self._inbox, Outbox(replica), self._vitals).run()

    def follow(self) -> None:
        import torch

        set_preempting(True)
        with torch.inference_mode():
            while True:
                if segments := self._inbox.receive(1.0):
                    self._runner.run(segments)
