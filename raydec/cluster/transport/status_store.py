"""Where replicas and routers publish their status, for each other, the autoscaler and `raydec serve` to read.

It is kept in Ray's key-value store, so reading it makes no handle call. That is why `/health`, `/status` and
`/metrics` never wake a deployment that has scaled to zero.
"""

from typing import Generic, TypeVar

import msgspec

from raydec.cluster.ray_internals import ClusterKeyValueStore
from raydec.cluster.transport.messages import DrafterChange, ReplicaStatus, RouterStatus, StopRequest

_NAMESPACE = b"raydec"

StatusT = TypeVar("StatusT", ReplicaStatus, RouterStatus, DrafterChange, StopRequest)


class StatusStore(Generic[StatusT]):
    """The latest status of each of one deployment's replicas, or routers, or changed drafters, by name.

    Every method blocks on the head node, so an event loop should call it in a thread.
    """

    def __init__(self, deployment_id: str, status_type: type[StatusT], timeout_seconds: float | None = None) -> None:
        self._store = ClusterKeyValueStore(_NAMESPACE, timeout_seconds)
        self._prefix = f"{deployment_id}/{status_type.__name__}/"
        self._status_type: type[StatusT] = status_type

    def publish(self, name: str, status: StatusT) -> None:
        self._store.put(self._prefix + name, msgspec.msgpack.encode(status))

    def read(self, names: list[str] | None = None) -> dict[str, StatusT]:
        """Returns the statuses that have been published under these names, or else all of them."""
        if names is None:
            keys = self._store.list_keys(self._prefix)
        else:
            keys = [(self._prefix + name).encode() for name in names]
        return {
            key.decode().removeprefix(self._prefix): msgspec.msgpack.decode(value, type=self._status_type)
            for key, value in self._store.get_many(keys).items()
        }

    def delete(self, name: str) -> None:
        self._store.delete(self._prefix + name, by_prefix=False)

    def clear(self) -> None:
        self._store.delete(self._prefix, by_prefix=True)
