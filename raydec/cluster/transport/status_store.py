"""Where replicas and routers post their state for each other, for the autoscaler and for the command line.

It lives in Ray's key-value store, so reading it makes no handle call and wakes no replica.
"""

from typing import Generic, TypeVar

import msgspec
from ray.experimental import internal_kv

from raydec.cluster.transport.messages import ReplicaStatus, RouterStatus

_NAMESPACE = b"raydec"

Status = TypeVar("Status", ReplicaStatus, RouterStatus)


class StatusStore(Generic[Status]):
    """Every method blocks for a round trip to the head node."""

    def __init__(self, deployment_id: str, kind: type[Status]) -> None:
        self._prefix = f"{deployment_id}/{kind.__name__}/"
        self._kind: type[Status] = kind

    def publish(self, name: str, note: Status) -> None:
        internal_kv._internal_kv_put(self._prefix + name, msgspec.msgpack.encode(note), namespace=_NAMESPACE)

    def read(self, names: list[str] | None = None) -> dict[str, Status]:
        if names is None:
            keys = internal_kv._internal_kv_list(self._prefix, namespace=_NAMESPACE)
        else:
            keys = [(self._prefix + name).encode() for name in names]
        found = internal_kv.internal_kv_get_gcs_client().internal_kv_multi_get(keys, _NAMESPACE) if keys else {}
        return {
            key.decode().removeprefix(self._prefix): msgspec.msgpack.decode(value, type=self._kind)
            for key, value in found.items()
        }

    def delete(self, name: str = "") -> None:
        """One note, or all."""
        internal_kv._internal_kv_del(self._prefix + name, del_by_prefix=not name, namespace=_NAMESPACE)


class HeartbeatMonitor:
    """Tells a silent peer by looks, not by the clock, so that a pause of our own accuses nobody."""

    def __init__(self, most_looks: int) -> None:
        self._most_looks = most_looks
        self._seen: dict[str, tuple[int, int]] = {}  # name -> (beat, looks since it changed)

    def timed_out(self, beats: dict[str, int]) -> set[str]:
        last = self._seen
        self._seen = {
            name: (beat, last[name][1] + 1 if name in last and last[name][0] == beat else 0)
            for name, beat in beats.items()
        }
        return {name for name, (_, looks) in self._seen.items() if looks >= self._most_looks}
