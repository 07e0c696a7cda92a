"""Carries out an operator's commands to one replica."""

import asyncio
from typing import Any

from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle

from raydec.api.backend import ApiError
from raydec.cluster.router.replica_set import ReplicaSet
from raydec.cluster.transport.messages import Profile, TakeProfile


class ReplicaAdmin:
    """The API's `ReplicaControl` protocol."""

    def __init__(self, handle: DeploymentHandle[Any], replica_set: ReplicaSet, timeout_seconds: float) -> None:
        """`timeout_seconds` is the longest that one step may take."""
        self._handle = handle
        self._replica_set = replica_set
        self._timeout_seconds = timeout_seconds

    async def drain(self, replica: str) -> None:
        if self._state(replica) != "draining" and not await self._call("drain", replica, self._timeout_seconds):
            raise ApiError(409, "replica_unavailable", "the replica has gone")

    async def profile(self, replica: str, num_steps: int, wait_seconds: float) -> bytes:
        timeout = wait_seconds + self._timeout_seconds
        profile: Profile = await self._call("profile", replica, timeout, TakeProfile(num_steps, wait_seconds))
        if profile.problem:
            raise ApiError(409, "replica_unavailable", profile.problem)
        return profile.trace

    def _state(self, replica: str) -> str:
        if replica not in self._replica_set.replicas:
            names = ", ".join(self._replica_set.replicas) or "none"
            raise ApiError(404, "replica_not_found", f"there is no replica {replica!r:.80}; these exist: {names}")
        return self._replica_set.replicas[replica].state

    async def _call(self, method: str, replica: str, timeout: float, *arguments: Any) -> Any:
        if (state := self._state(replica)) != "ready":
            raise ApiError(409, "replica_unavailable", f"the replica is {state}")
        call: Any = self._handle.options(method_name=method).remote(*arguments, replica=replica)
        try:
            return await asyncio.wait_for(call, timeout)
        except (RayError, TimeoutError) as error:
            raise ApiError(409, "replica_unavailable", "the replica did not answer") from error
