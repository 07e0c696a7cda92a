"""Starts one replica's rank actors and drafter actors, and watches their health."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray

from raydec.cluster.deployment import Deployment
from raydec.cluster.ray_internals import draining_nodes
from raydec.cluster.replica.actors import placed, race, watch
from raydec.cluster.replica.drafter_supervisor import DrafterSupervisor
from raydec.cluster.replica.gpu_assignment import GpuAssignment, assign_gpus
from raydec.cluster.replica.health_probe import HealthStatus
from raydec.cluster.replica.rank import Rank
from raydec.cluster.transport.channel import Address
from raydec.cluster.transport.messages import ReplicaStatus

_NODE_POLL_SECONDS = 1.0
_PROGRESS_POLL_SECONDS = 0.2  # between two readings of rank 0's start-up progress


class WorkerGroup:
    """The actors of one replica, placed in that replica's placement group.

    The replica's process owns them, so Ray ends them if it dies. The group keeps their process ids, their start-up
    progress and the count of drafter restarts up to date in `status`, which the replica publishes.
    """

    def __init__(self, deployment: Deployment, rank_class: type[Rank], secret: bytes, status: ReplicaStatus) -> None:
        self._deployment = deployment
        self._status = status
        self._placement_group = ray.util.get_current_placement_group()
        self._gpus: list[GpuAssignment] = []
        self._ranks = [self._spawn_rank(rank_class, rank, secret) for rank in range(deployment.settings.num_ranks)]
        self._drafter = None
        if deployment.has_drafter_actor:
            self._drafter = DrafterSupervisor(deployment, self._placement_group, self._ranks[0], status)

    def _spawn_rank(self, rank_class: type[Rank], rank: int, secret: bytes) -> Any:
        deployment = self._deployment
        actor_class = placed(
            rank_class,
            self._placement_group,
            bundle_index=rank // deployment.ranks_per_host,
            num_cpus=deployment.rank_cpus,
            num_gpus=1 if deployment.resolved.on_gpu else 0,
        )
        return actor_class.remote(deployment, rank, secret)

    async def start(self, replica_address: Address, warmed_up: asyncio.Event) -> Address:
        """Loads the model and the drafter, and starts their loops. Returns the address for commands to rank 0.

        The engine loop reports to `replica_address`, and the caller must set `warmed_up` when the first report comes.
        """
        return await race(self._start_actors(replica_address, warmed_up), self._track_progress())

    async def _start_actors(self, replica_address: Address, warmed_up: asyncio.Event) -> Address:
        leader, *followers = self._ranks
        started_at = time.monotonic()
        healths = await asyncio.gather(*(rank.health.remote() for rank in self._ranks))
        self._status.ranks = [health.process for health in healths]
        spawn_seconds = time.monotonic() - started_at

        addresses = await asyncio.gather(*(rank.addresses.remote() for rank in self._ranks))
        command_address, drafter_announce_address = addresses[0]
        follower_addresses = [address for address, _ in addresses[1:]]

        await self._load()
        if self._drafter:
            await self._drafter.run(drafter_announce_address)

        # These calls never return, so one that finishes has failed.
        self._rank_loops = [leader.run_engine.remote(follower_addresses, replica_address)]
        self._rank_loops += [follower.run_follower.remote() for follower in followers]
        await race(warmed_up.wait(), *self._rank_loops)
        leader_health: HealthStatus = await leader.health.remote()
        self._status.cold_start = {"spawn": spawn_seconds} | leader_health.phase_seconds
        return command_address

    async def _load(self) -> None:
        """Loads the ranks and the drafter: on CPUs side by side, and on GPUs the drafter first.

        A rank on a GPU sizes its KV cache from the memory that the drafter leaves.
        """
        ranks = self._ranks
        if self._deployment.resolved.on_gpu:
            self._gpus = assign_gpus(await asyncio.gather(*(rank.reserved_gpu.remote() for rank in ranks)))
            await asyncio.gather(*(rank.use_gpu.remote(gpu) for rank, gpu in zip(ranks, self._gpus, strict=True)))
        drafter_loaded = asyncio.ensure_future(self._drafter.load(self._gpus) if self._drafter else asyncio.sleep(0))

        async def load_ranks() -> None:
            rendezvous, *_ = await asyncio.gather(*(rank.import_modules.remote() for rank in ranks))
            if self._gpus:
                await drafter_loaded
            await asyncio.gather(*(rank.load.remote(rendezvous) for rank in ranks))

        await asyncio.gather(load_ranks(), drafter_loaded)

    async def _track_progress(self) -> None:
        while True:
            health: HealthStatus = await self._ranks[0].health.remote()
            self._status.phase = health.phase
            self._status.progress = health.progress
            await asyncio.sleep(_PROGRESS_POLL_SECONDS)

    async def watch_ranks(self) -> None:
        """Waits until any rank is lost, and then raises ActorLost."""
        hang_seconds = self._deployment.settings.hang_seconds
        loops = enumerate(zip(self._ranks, self._rank_loops, strict=True))
        await race(*(watch(f"rank {rank}", actor, loop, hang_seconds) for rank, (actor, loop) in loops))

    async def wait_for_a_draining_node(self) -> None:
        """Returns once any of the replica's nodes has been told to stop, as when its pod is evicted."""
        table = await asyncio.to_thread(ray.util.placement_group_table, self._placement_group)
        nodes = set(table["bundles_to_node_id"].values())
        while True:
            with suppress(Exception):  # the head node may be restarting
                if nodes & await asyncio.to_thread(draining_nodes, _NODE_POLL_SECONDS):
                    return
            await asyncio.sleep(_NODE_POLL_SECONDS)

    async def supervise_drafter(self, disconnect: Callable[[], None]) -> None:
        """As `DrafterSupervisor.supervise`. It returns at once if the replica has no drafter actor."""
        if self._drafter:
            await self._drafter.supervise(disconnect)

    def shut_down(self) -> None:
        for rank in self._ranks:
            ray.kill(rank)
        if self._drafter:
            self._drafter.shut_down()
