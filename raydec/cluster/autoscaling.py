"""Serve's autoscaling policy for the replicas. It runs in Serve's controller, and core.scaling decides."""

import time
from typing import Any

from ray.serve.config import AutoscalingContext

from raydec.cluster.transport.messages import RouterStatus
from raydec.cluster.transport.status_store import HeartbeatMonitor, StatusStore
from raydec.core.routing.scaling import Demand, Scaler

_LOOK_SECONDS = 0.4
_SILENT_LOOKS = 25  # after which a dead router's demand stops counting


class QueuedWorkPolicy:
    """Reads the routers' notes: Serve's own metrics count calls, and never see a router's queue."""

    def __init__(self, deployment_id: str, max_running: int, hold_seconds: float) -> None:
        self._board, self._pulse = StatusStore(deployment_id, RouterStatus), HeartbeatMonitor(_SILENT_LOOKS)
        self._scaler = Scaler(max_running, hold_seconds)
        self._looked_at = 0.0
        self._wanted = 0
        self._serving = False

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        now = time.monotonic()
        if now - self._looked_at >= _LOOK_SECONDS:
            self._looked_at = now
            notes = self._board.read()
            silent = self._pulse.timed_out({name: note.heartbeat for name, note in notes.items()})
            live = [note for name, note in notes.items() if name not in silent]
            service = next((note.service for note in live if note.service), None)
            need = self._scaler.need(sum((note.demand for note in live), Demand()), service)
            if not self._serving:  # keep what was asked for, or found running, until a router has seen it
                need = max(need, context.target_num_replicas)
                self._serving = bool(live) and (service is not None or not context.target_num_replicas)
            self._wanted = self._scaler.decide(now, need)
        return self._wanted, {}
