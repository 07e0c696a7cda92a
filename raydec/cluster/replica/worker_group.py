"""Starts one replica's rank actors and drafter actor, watches their health, and restarts the drafter."""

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

_PROGRESS_POLL_SECONDS = 0.2  # between two readings of rank 0's start-up progress
_HEALTH_POLL_SECONDS = 2.0  # between two health checks of an actor, and between two polls for the answer to one
# An actor counts as frozen once a health check has gone unanswered for this many polls. Polls are counted, not seconds,
# so a pause of the whole machine causes no false timeout.
_HEALTH_TIMEOUT_POLLS = 5

# A drafter that is lost within _CRASH_LOOP_SECONDS is restarted after an exponential backoff, and any other at once.
_CRASH_LOOP_SECONDS = 10
_MIN_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 30


class ActorLost(Exception):
    """A rank or drafter actor has died, frozen, or got stuck in a step."""


def describe_failure(error: BaseException) -> str:
    """Returns a short cause for an actor's failure, without Ray's traceback, for logs and error responses."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, SetupError | ActorLost):
        return str(cause)
    if isinstance(cause, RayError):
        return "its process died"
    return f"{type(cause).__name__}: {cause}"


async def _race(*awaitables: Awaitable[Any]) -> Any:
    """Returns or raises as the first awaitable to finish does, and cancels the rest. A tie goes to the leftmost."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return min(done, key=tasks.index).result()
    finally:
        for task in tasks:
            already_done = not task.cancel()
            if already_done:
                _ignore_exception(task)


def _ignore_exception(done: asyncio.Future[Any]) -> None:
    """Marks a finished future's exception as retrieved, so that asyncio doesn't log it."""
    if not done.cancelled():
        done.exception()


class WorkerGroup:
    """The actors of one replica, placed in that replica's placement group.

    The replica's process owns them, so Ray ends them if it dies. The group keeps their process ids, their start-up
    progress and the count of drafter restarts up to date in `status`, which the replica publishes.
    """

    def __init__(self, deployment: Deployment, rank_class: type[Rank], secret: bytes, status: ReplicaStatus) -> None:
        self._deployment = deployment
        self._status = status
        self._placement_group = ray.util.get_current_placement_group()
        self._ranks = [self._spawn_rank(rank_class, rank, secret) for rank in range(deployment.settings.num_ranks)]
        self._drafter = self._spawn_drafter() if deployment.has_drafter_actor else None

    def _spawn_rank(self, rank_class: type[Rank], rank: int, secret: bytes) -> Any:
        deployment = self._deployment
        actor_class = self._placed(
            rank_class,
            bundle_index=rank // deployment.ranks_per_host,
            num_cpus=deployment.rank_cpus,
            num_gpus=deployment.rank_gpus(rank),
        )
        return actor_class.remote(deployment, rank, secret)

    def _spawn_drafter(self) -> Any:
        """Starts a drafter actor beside rank 0, and has it begin loading."""
        actor_class = self._placed(DrafterActor, bundle_index=0, num_cpus=0, num_gpus=self._deployment.drafter_gpus)
        drafter = actor_class.remote(self._deployment)
        self._drafter_loaded = drafter.load.remote()
        return drafter

    def _placed(self, cls: type, bundle_index: int, num_cpus: float, num_gpus: float) -> Any:
        """Returns a Ray actor class whose instances reserve these resources in one bundle of the placement group."""
        assert self._placement_group
        actor_class: Any = ray.remote(cls)
        return actor_class.options(
            num_cpus=num_cpus,
            num_gpus=num_gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement_group, bundle_index),
            max_concurrency=2,  # one thread runs the actor's loop, and the other answers health checks
            enable_task_events=False,
        )

    async def start(self, replica_address: Address, warmed_up: asyncio.Event) -> Address:
        """Loads the model and the drafter, and starts their loops. Returns the address for commands to rank 0.

        The engine loop reports to `replica_address`, and the caller must set `warmed_up` when the first report comes.
        """
        return await _race(self._start_actors(replica_address, warmed_up), self._track_progress())

    async def _start_actors(self, replica_address: Address, warmed_up: asyncio.Event) -> Address:
        leader, *followers = self._ranks
        started_at = time.monotonic()
        healths = await asyncio.gather(*(rank.health.remote() for rank in self._ranks))
        self._status.ranks = [health.process for health in healths]
        spawn_seconds = time.monotonic() - started_at

        addresses = await asyncio.gather(*(rank.addresses.remote() for rank in self._ranks))
        command_address, self._drafter_announce_address = addresses[0]
        follower_addresses = [address for address, _ in addresses[1:]]

        rendezvous, *_ = await asyncio.gather(*(rank.import_modules.remote() for rank in self._ranks))
        if self._deployment.drafter_gpus:
            await self._drafter_loaded  # rank 0 sizes its KV cache from the GPU memory that the drafter leaves
        await asyncio.gather(*(rank.load.remote(rendezvous) for rank in self._ranks))
        if self._drafter:
            await self._start_drafter_loop()

        # These calls never return, so one that finishes has failed.
        self._rank_loops = [leader.run_engine.remote(follower_addresses, replica_address)]
        self._rank_loops += [follower.run_follower.remote() for follower in followers]
        await _race(warmed_up.wait(), *self._rank_loops)
        leader_health: HealthStatus = await leader.health.remote()
        self._status.cold_start = {"spawn": spawn_seconds} | leader_health.phase_seconds
        return command_address

    async def _track_progress(self) -> None:
        while True:
            health: HealthStatus = await self._ranks[0].health.remote()
            self._status.phase = health.phase
            self._status.progress = health.progress
            await asyncio.sleep(_PROGRESS_POLL_SECONDS)

    async def _start_drafter_loop(self) -> None:
        assert self._drafter
        await self._drafter_loaded
        openers = await self._ranks[0].hidden_state_openers.remote()
        self._drafter_loop = self._drafter.run.remote(self._drafter_announce_address, openers)
        health: HealthStatus = await self._drafter.health.remote()
        self._status.drafters = [health.process]

    async def watch_ranks(self) -> None:
        """Waits until any rank is lost, and then raises ActorLost."""
        watches = [self._watch(f"rank {rank}", actor, self._rank_loops[rank]) for rank, actor in enumerate(self._ranks)]
        await _race(*watches)

    async def _watch(self, name: str, actor: Any, loop_call: Any) -> None:
        """Raises ActorLost when the actor dies, its loop raises, or it fails a health check."""
        try:
            await _race(loop_call, self._check_health_forever(actor))
        except Exception as error:
            raise ActorLost(f"{name}: {describe_failure(error)}") from error

    async def _check_health_forever(self, actor: Any) -> None:
        hang_seconds = self._deployment.settings.hang_seconds
        while True:
            await asyncio.sleep(_HEALTH_POLL_SECONDS)
            health = asyncio.ensure_future(actor.health.remote())
            health.add_done_callback(_ignore_exception)  # it may fail after this task has been cancelled
            for _ in range(_HEALTH_TIMEOUT_POLLS):
                await asyncio.wait([health], timeout=_HEALTH_POLL_SECONDS)
            if not health.done():
                raise ActorLost("it stopped answering")
            if health.result().busy_seconds > hang_seconds:
                raise ActorLost(f"a step took over {hang_seconds} s")

    async def supervise_drafter(self, on_loss: Callable[[], None]) -> None:
        """Replaces the drafter actor each time that it is lost, after calling `on_loss`.

        Returns if the replica has no drafter actor, or once rank 0 has died.
        """
        backoff_seconds = 0.0
        is_replacement = False
        while self._drafter:
            started_at = time.monotonic()
            try:
                if is_replacement:  # `start` has done this for the first drafter
                    await self._start_drafter_loop()
                await self._watch("drafter", self._drafter, self._drafter_loop)
            except Exception as error:
                cause = describe_failure(error)
            on_loss()
            try:
                await self._ranks[0].health.remote()
            except RayError:
                return  # the drafter only lost its connection to a dead rank 0, and the whole replica is ending

            log("drafter_lost", "warning", cause=cause)
            ray.kill(self._drafter)
            self._status.drafters = []
            self._status.drafter_restarts += 1
            if time.monotonic() - started_at < _CRASH_LOOP_SECONDS:
                backoff_seconds = min(2 * backoff_seconds + _MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
            else:
                backoff_seconds = 0.0
            await asyncio.sleep(backoff_seconds)
            self._drafter = self._spawn_drafter()
            is_replacement = True

    def shut_down(self) -> None:
        for rank in self._ranks:
            ray.kill(rank)
        if self._drafter:
            ray.kill(self._drafter)
