"""Starts the actors that hold one replica's drafter: one, or one for each shard."""

import asyncio
from collections.abc import Sequence
from typing import Any

import ray

from raydec.cluster.deployment import Deployment
from raydec.cluster.replica.actors import placed, race, watch
from raydec.cluster.replica.drafter_actor import DrafterActor
from raydec.cluster.replica.gpu_assignment import GpuAssignment
from raydec.cluster.transport.channel import Address, new_secret
from raydec.cluster.transport.messages import DrafterSet, Process
from raydec.engine.startup.resolved_config import ResolvedConfig


class DrafterGroup:
    """Actor i runs beside rank i, on the GPU that the rank has reserved. The first actor answers rank 0.

    The actors have a process group of their own, so they start and end together, and no rank ever waits for one.
    """

    def __init__(self, deployment: Deployment, placement_group: Any, drafter_set: DrafterSet) -> None:
        self.drafter_set = drafter_set
        self._deployment = deployment
        self._placement_group = placement_group
        self._hang_seconds = deployment.settings.hang_seconds
        self._loops: list[Any] = []  # calls that never return, so one that finishes has failed
        self._secret = new_secret()
        self._actors = [self._spawn(deployment.resolved, tp_rank=0)]

    def _spawn(self, resolved: ResolvedConfig, tp_rank: int) -> Any:
        bundle_index = tp_rank // self._deployment.ranks_per_host
        actor_class = placed(DrafterActor, self._placement_group, bundle_index, num_cpus=0, num_gpus=0)
        return actor_class.remote(resolved, tp_rank, self._secret)

    async def load(self, gpus: Sequence[GpuAssignment]) -> None:
        """Loads and warms up the drafter. `gpus` has each rank's assignment, or is empty on CPUs."""
        (leader,) = self._actors
        if gpus:
            await leader.use_gpu.remote(gpus[0])
        resolved = self._deployment.resolved
        if self.drafter_set != DrafterSet(resolved.named_drafters):
            resolved = await leader.resolve.remote(self.drafter_set)
        followers = [self._spawn(resolved, tp_rank) for tp_rank in range(1, resolved.num_drafter_actors)]
        self._actors += followers
        await asyncio.gather(*(actor.use_gpu.remote(gpu) for actor, gpu in zip(followers, gpus[1:], strict=False)))
        rendezvous = await leader.open_rendezvous.remote() if followers else None
        follower_addresses = await asyncio.gather(*(follower.address.remote() for follower in followers))
        # The followers must be in their loops before the leader's warm-up can finish.
        self._loops = [follower.run_follower.remote(rendezvous) for follower in followers]
        await race(leader.load.remote(rendezvous, follower_addresses), *self._loops)

    async def run(self, announce_address: Address, hidden_state_openers: Any) -> list[Process]:
        """Has the first actor announce itself to rank 0 and answer it, and returns the actors' processes."""
        self._loops.insert(0, self._actors[0].run.remote(announce_address, hidden_state_openers))
        healths = await asyncio.gather(*(actor.health.remote() for actor in self._actors))
        return [health.process for health in healths]

    async def watch(self) -> None:
        """Waits until any of the actors is lost, and then raises ActorLost."""
        loops = zip(self._actors, self._loops, strict=True)
        await race(*(watch("drafter", actor, loop, self._hang_seconds) for actor, loop in loops))

    def shut_down(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
