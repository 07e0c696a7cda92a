"""Keeps a replica's drafter actors running, and replaces them when the deployment's drafters change.

A replacement loads in new actors beside the old ones, which draft until it is ready. So a swap pauses nothing, and a
drafter that fails to load harms nothing.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError

from raydec.cluster.deployment import Deployment
from raydec.cluster.drafter_set import read_drafter_set
from raydec.cluster.replica.actors import describe_failure, race
from raydec.cluster.replica.drafter_group import DrafterGroup
from raydec.cluster.replica.gpu_assignment import GpuAssignment
from raydec.cluster.transport.channel import Address
from raydec.cluster.transport.messages import DrafterRefusal, DrafterSet, ReplicaStatus
from raydec.telemetry.logs import log

_POLL_SECONDS = 0.5  # for a change of drafters
_RETRY_SECONDS = 60  # before drafters that failed to load are tried again
# A drafter that is lost within _CRASH_LOOP_SECONDS is restarted after an exponential backoff, and any other at once.
_CRASH_LOOP_SECONDS = 10
_MIN_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 30


class DrafterSupervisor:
    """It keeps the drafter's fields of `status` up to date.

    Actors always start with the drafters that the settings name, since those were checked at start-up.
    """

    def __init__(self, deployment: Deployment, placement_group: Any, rank0: Any, status: ReplicaStatus) -> None:
        self._deployment = deployment
        self._placement_group = placement_group
        self._rank0 = rank0
        self._status = status
        self._configured = DrafterSet(deployment.settings.named_drafters)
        self._group = DrafterGroup(deployment, placement_group, self._configured)
        self._gpus: list[GpuAssignment] = []

    async def load(self, gpus: list[GpuAssignment]) -> None:
        self._gpus = gpus
        await self._group.load(gpus)

    async def run(self, announce_address: Address) -> None:
        """Has the loaded drafter announce itself to rank 0."""
        self._announce_address = announce_address
        openers = await self._rank0.hidden_state_openers.remote()
        self._status.drafters = await self._group.run(announce_address, openers)
        self._status.drafter_set = self._group.drafter_set
        self._started_at = time.monotonic()

    async def supervise(self, disconnect: Callable[[], None]) -> None:
        """Returns once rank 0 has died. `disconnect` makes rank 0 drop its connection to the present actors."""
        backoff_seconds = 0.0
        is_loaded = True
        while True:
            try:
                if not is_loaded:
                    self._started_at = time.monotonic()
                    await self._group.load(self._gpus)
                    await self.run(self._announce_address)
                while True:
                    replacement = await race(self._load_replacement(), self._group.watch())
                    disconnect()
                    self._group.shut_down()
                    self._group = replacement
                    await self.run(self._announce_address)
                    log("drafters_swapped", drafters=replacement.drafter_set.drafters)
            except Exception as error:
                cause = describe_failure(error)
            disconnect()
            try:
                await self._rank0.health.remote()
            except RayError:
                return  # the drafter only lost its connection to a dead rank 0, and the whole replica is ending

            log("drafter_lost", "warning", cause=cause)
            self._group.shut_down()
            self._status.drafters = []
            self._status.drafter_restarts += 1
            if time.monotonic() - self._started_at < _CRASH_LOOP_SECONDS:
                backoff_seconds = min(2 * backoff_seconds + _MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
            else:
                backoff_seconds = 0.0
            await asyncio.sleep(backoff_seconds)
            self._group = DrafterGroup(self._deployment, self._placement_group, self._configured)
            is_loaded = False

    async def _load_replacement(self) -> DrafterGroup:
        """Waits until other drafters are wanted than those running, and returns them loaded."""
        while True:
            wanted = await self._wait_for_other_than(self._group.drafter_set)
            group = DrafterGroup(self._deployment, self._placement_group, wanted)
            is_loaded = False
            try:
                is_loaded = await race(group.load(self._gpus), self._wait_for_other_than(wanted)) is None
            except Exception as error:
                self._status.drafter_refusal = DrafterRefusal(wanted, describe_failure(error))
                log("drafter_not_loaded", "warning", cause=self._status.drafter_refusal.cause)
                group.shut_down()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wait_for_other_than(wanted), _RETRY_SECONDS)
                self._status.drafter_refusal = None
            finally:
                if not is_loaded:
                    group.shut_down()
            if is_loaded:
                return group

    async def _wait_for_other_than(self, drafter_set: DrafterSet) -> DrafterSet:
        if not self._deployment.drafters_can_change:
            await asyncio.Future()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(Exception):  # the head node or the folder may be out of reach for a while
                wanted = await asyncio.to_thread(read_drafter_set, self._deployment)
                if wanted != drafter_set:
                    return wanted

    def shut_down(self) -> None:
        self._group.shut_down()
