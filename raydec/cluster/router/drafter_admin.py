"""Carries out an operator's change of drafters on every replica, or on none."""

import asyncio
import secrets

from raydec.api.backend import ApiError
from raydec.cluster.deployment import Deployment
from raydec.cluster.drafter_set import read_operators_set
from raydec.cluster.router.replica_set import ReplicaSet
from raydec.cluster.transport.messages import DrafterChange
from raydec.cluster.transport.status_store import StatusStore
from raydec.core.request import DEFAULT_DRAFTER
from raydec.telemetry.logs import log

_POLL_SECONDS = 0.2
_TIMEOUT_SECONDS = 1800  # a drafter may have to be downloaded


class DrafterAdmin:
    """The API's `DrafterControl` protocol. A change goes into the status store, where each replica finds it."""

    def __init__(self, deployment: Deployment, replica_set: ReplicaSet) -> None:
        self._deployment = deployment
        self._replica_set = replica_set
        self._store = StatusStore(deployment.id, DrafterChange)
        self._lock = asyncio.Lock()

    async def drafters(self) -> dict[str, str]:
        return (await asyncio.to_thread(read_operators_set, self._deployment)).drafters

    async def set_drafter(self, name: str, drafter: str | None) -> None:
        if not self._deployment.has_drafter_actor:
            raise ApiError(409, "drafters_fixed", "drafters can change only with drafter_mode actor, and a drafter")
        if name == DEFAULT_DRAFTER and self._deployment.settings.learn:
            raise ApiError(409, "drafters_fixed", "the default drafter is being learnt; use another name")
        if drafter is None and name == DEFAULT_DRAFTER:
            raise ApiError(400, "invalid_value", "the default drafter can't be removed; load ngram in its place")
        if drafter is None and name not in await self.drafters():
            raise ApiError(404, "drafter_not_found", f"there is no drafter {name}")
        # A client that hangs up must not leave a change behind that no replica can load.
        await asyncio.shield(self._apply(name, DrafterChange(drafter, secrets.token_hex(8))))
        log("drafter_set", name=name, drafter=drafter)

    async def _apply(self, name: str, change: DrafterChange) -> None:
        async with self._lock:
            before = (await asyncio.to_thread(self._store.read, [name])).get(name)
            await asyncio.to_thread(self._store.publish, name, change)
            try:
                await self._wait_for_replicas(name, change.revision)
            except ApiError:
                if before:
                    await asyncio.to_thread(self._store.publish, name, before)
                else:
                    await asyncio.to_thread(self._store.delete, name)
                raise

    async def _wait_for_replicas(self, name: str, revision: str) -> None:
        for _ in range(round(_TIMEOUT_SECONDS / _POLL_SECONDS)):
            ready = [each.published for each in self._replica_set.replicas.values() if each.state == "ready"]
            if not ready:
                raise ApiError(503, "no_replica", "no replica is ready to try the change on")
            for refusal in (each.drafter_refusal for each in ready):
                if refusal and refusal.drafter_set.revisions.get(name) == revision:
                    raise ApiError(400, "drafter_not_loaded", refusal.cause, "drafter")
            if all(each.drafter_set and each.drafter_set.revisions.get(name) == revision for each in ready):
                return
            await asyncio.sleep(_POLL_SECONDS)
        raise ApiError(504, "drafter_not_loaded", f"the replicas had not loaded it after {_TIMEOUT_SECONDS} s")
