"""Starts and watches one replica's actors."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raydec.cluster.deployment import Deployment
from raydec.cluster.replica.drafter_actor import DrafterActor
from raydec.cluster.replica.health_probe import HealthStatus
from raydec.cluster.replica.rank import Rank
from raydec.cluster.transport.channel import Address
from raydec.cluster.transport.messages import ReplicaStatus
from raydec.core.errors import SetupError
from raydec.telemetry.logs import log

_LOOK_SECONDS = 2.0
_SILENT_LOOKS = 5  # counted, not timed, so that a pause of the whole machine accuses nobody
_LONGEST_BACKOFF_SECONDS = 30


class ActorLost(Exception):
    pass


def describe(error: BaseException) -> str:
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, SetupError | ActorLost):
        return str(cause)
    return "its process died" if isinstance(cause, RayError) else f"{type(cause).__name__}: {cause}"


async def first_failure(*watches: Awaitable[Any]) -> Any:
    """Returns, or raises, as the first of them to end does, and stops the rest."""
    tasks = [asyncio.ensure_future(watch) for watch in watches]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return min(done, key=tasks.index).result()
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # marks it as seen


class WorkerGroup:
    """Ranks and the drafter die with the replica's process, which owns them."""

    def __init__(self, deployment: Deployment, rank: type[Rank], secret: bytes, note: ReplicaStatus) -> None:
        self._deployment, self._note = deployment, note
        self._group = ray.util.get_current_placement_group()
        self._ranks = [
            self._spawn(
                rank,
                index // deployment.ranks_per_host,
                deployment.rank_cpus,
                deployment.rank_gpus(index),
                deployment,
                index,
                secret,
            )
            for index in range(deployment.settings.ranks)
        ]
        self._drafter = self._spawn_drafter() if deployment.has_drafter_actor else None

    def _spawn(self, kind: type, bundle: int, cpus: float, gpus: float, *arguments: Any) -> Any:
        assert self._group
        strategy = PlacementGroupSchedulingStrategy(self._group, bundle)
        # One thread runs the standing loop, and another answers for its vitals.
        actor: Any = ray.remote(kind)
        options = {"num_cpus": cpus, "scheduling_strategy": strategy, "max_concurrency": 2, "enable_task_events": False}
        return actor.options(num_gpus=gpus, **options).remote(*arguments)

    def _spawn_drafter(self) -> Any:
        drafter = self._spawn(DrafterActor, 0, 0, self._deployment.drafter_gpus, self._deployment)
        self._drafter_loaded = drafter.load.remote()
        return drafter

    async def start(self, replica: Address, warmed_up: asyncio.Event) -> Address:
        """Returns rank 0's inbox once the engine is warm and the drafter has loaded."""
        return await first_failure(self._start(replica, warmed_up), self._show_progress())

    async def _start(self, replica: Address, warmed_up: asyncio.Event) -> Address:
        began = time.monotonic()
        leader, *followers = self._ranks
        self._note.ranks = [
            reading.process for reading in await asyncio.gather(*(r.vitals.remote() for r in self._ranks))
        ]
        spawning = time.monotonic() - began
        addresses = await asyncio.gather(*(rank.addresses.remote() for rank in self._ranks))
        meeting, *_ = await asyncio.gather(*(rank.import_modules.remote() for rank in self._ranks))
        if self._deployment.drafter_gpus:  # rank 0 takes the memory that the drafter leaves
            await self._drafter_loaded
        await asyncio.gather(*(rank.load.remote(meeting) for rank in self._ranks))
        inbox, self._drafter_address = addresses[0]
        if self._drafter:
            await self._connect_drafter()
        self._loops = [leader.lead.remote([address for address, _ in addresses[1:]], replica)]
        self._loops += [follower.follow.remote() for follower in followers]
        await first_failure(warmed_up.wait(), *self._loops)
        self._note.cold_start = {"spawn": spawning} | (await leader.vitals.remote()).seconds
        return inbox

    async def _show_progress(self) -> None:
        while True:
            reading: HealthStatus = await self._ranks[0].vitals.remote()
            self._note.phase, self._note.progress = reading.phase, reading.progress
            await asyncio.sleep(0.2)

    async def _connect_drafter(self) -> None:
        assert self._drafter
        await self._drafter_loaded
        self._drafter_loop = self._drafter.run.remote(self._drafter_address, await self._ranks[0].states.remote())
        self._note.drafters = [(await self._drafter.vitals.remote()).process]

    async def _watch(self, name: str, actor: Any, loop: Any) -> None:
        """Raises ActorLost when it dies, freezes, or sticks in one step."""

        async def look() -> None:
            while True:
                await asyncio.sleep(_LOOK_SECONDS)
                answer = asyncio.ensure_future(actor.vitals.remote())
                answer.add_done_callback(lambda done: done.cancelled() or done.exception())
                for _ in range(_SILENT_LOOKS):
                    await asyncio.wait([answer], timeout=_LOOK_SECONDS)
                if not answer.done():
                    raise ActorLost("it stopped answering")
                if answer.result().busy_seconds > self._deployment.settings.hang_seconds:
                    raise ActorLost(f"a step took over {self._deployment.settings.hang_seconds} s")

        try:
            await first_failure(loop, look())
        except Exception as error:
            raise ActorLost(f"{name}: {describe(error)}") from error

    async def watch_ranks(self) -> None:
        await first_failure(
            *(self._watch(f"rank {i}", *pair) for i, pair in enumerate(zip(self._ranks, self._loops, strict=True)))
        )

    async def keep_drafter(self, on_loss: Callable[[], None]) -> None:
        """Replaces the drafter whenever it is lost, more slowly if that keeps happening."""
        backoff, connected = 0.0, True
        while self._drafter:
            began = time.monotonic()
            try:
                if not connected:
                    await self._connect_drafter()
                await self._watch("drafter", self._drafter, self._drafter_loop)
            except Exception as error:
                cause = describe(error)
            on_loss()
            try:
                await self._ranks[0].vitals.remote()
            except RayError:
                return  # it only lost its line to a dead rank, and the replica is ending
            log("drafter_lost", "warning", cause=cause)
            ray.kill(self._drafter)
            self._note.drafters, connected = [], False
            self._note.drafter_restarts += 1
            backoff = min(2 * backoff + 0.25, _LONGEST_BACKOFF_SECONDS) if time.monotonic() - began < 10 else 0.0
            await asyncio.sleep(backoff)
            self._drafter = self._spawn_drafter()

    def shut_down(self) -> None:
        for actor in filter(None, [*self._ranks, self._drafter]):
            ray.kill(actor)
