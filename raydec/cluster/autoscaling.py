"""The autoscaling policy that Serve's controller runs for the replicas. The arithmetic is in `core.routing.scaling`."""

import time
from typing import Any

from ray.serve.config import AutoscalingContext

from raydec.cluster.transport.heartbeat import HeartbeatMonitor
from raydec.cluster.transport.messages import RouterStatus
from raydec.cluster.transport.status_store import StatusStore
from raydec.core.routing.demand import Demand
from raydec.core.routing.scaling import Scaler

_POLL_SECONDS = 0.4  # the status store is read at most this often, however often Serve calls the policy
_ROUTER_TIMEOUT_POLLS = 25  # a router's demand stops counting after this many polls with no new heartbeat


class QueuedWorkPolicy:
    """Sets the number of replicas from the demand that the routers publish in the status store.

    Serve's own metrics count handle calls, so they can't see the requests that wait in a router's queue.
    """

    scaler_class = Scaler

    def __init__(self, deployment_id: str, max_running: int, hold_seconds: float, goal_seconds: float) -> None:
        self._status_store = StatusStore(deployment_id, RouterStatus)
        self._heartbeats = HeartbeatMonitor(_ROUTER_TIMEOUT_POLLS)
        self._scaler = self.scaler_class(max_running, hold_seconds, goal_seconds)
        self._polled_at = 0.0
        self._desired_replicas = 0
        self._cold_start_seconds = 0.0
        self._routers_have_started = False

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        """Returns the desired number of replicas, and the state for Serve to keep, of which there is none."""
        now = time.monotonic()
        if now - self._polled_at >= _POLL_SECONDS:
            self._polled_at = now
            self._desired_replicas = self._decide(now, context.target_num_replicas)
        return self._desired_replicas, {}

    def _decide(self, now: float, current_replicas: int) -> int:
        routers = self._live_routers()
        service_rate = next((router.service_rate for router in routers if router.service_rate), None)
        demand = sum((router.demand for router in routers), Demand())
        # While every router is being replaced, the last figure stands.
        reported = [router.cold_start_seconds for router in routers if router.cold_start_seconds]
        self._cold_start_seconds = max(reported, default=self._cold_start_seconds)
        at_least = 0
        if not self._routers_have_started:
            # Keep the replicas that were requested at start-up, or found running, until a router has seen one of
            # them become ready. A router has a service rate from then on.
            at_least = current_replicas
            self._routers_have_started = bool(routers) and (service_rate is not None or not current_replicas)
        return self._scaler.decide(now, demand, service_rate, self._cold_start_seconds, at_least)

    def _live_routers(self) -> list[RouterStatus]:
        statuses = self._status_store.read()
        timed_out = self._heartbeats.poll({name: status.heartbeat for name, status in statuses.items()})
        return [status for name, status in statuses.items() if name not in timed_out]
