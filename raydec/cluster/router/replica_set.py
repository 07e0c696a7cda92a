"""A router's view of the replicas. It joins what Serve's controller says of each with the status that it publishes."""

import asyncio
import time
from collections import defaultdict
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import msgspec
from ray.serve.schema import ReplicaDetails

from raydec.cluster.deployment import APP_NAME, REPLICA_NAME, Deployment
from raydec.cluster.ray_internals import ControllerClient
from raydec.cluster.transport.heartbeat import HeartbeatMonitor
from raydec.cluster.transport.messages import ReplicaStatus
from raydec.cluster.transport.status_store import StatusStore
from raydec.core.routing.service_rate import ServiceRate, mean_service_rate
from raydec.telemetry.logs import log
from raydec.training.live.folder import LearningProgress

# Only a ready replica is given requests. "draining" covers every replica that is past starting but isn't ready.
REPLICA_STATES = ("starting", "ready", "draining")
_SERVE_STARTING_STATES = ("STARTING", "RECOVERING", "UPDATING")

_REPLICA_TIMEOUT_POLLS = 25  # a replica counts as dead after this many polls with no new heartbeat
_STEADY_POLLS_PER_CONTROLLER_CALL = 2  # while nothing is changing, Serve's controller is asked on one poll in this many


@dataclass
class ReplicaInfo:
    """What a router knows about one replica."""

    state: str  # one of REPLICA_STATES
    published: ReplicaStatus  # the replica's own latest entry in the status store

    def status(self, name: str) -> dict[str, Any]:
        """Returns this replica's entry in the `/status` response."""
        published = self.published
        num_running = published.report.num_running if published.report else 0
        # The engine reports only between steps, so during a long step the count of open handle calls is fresher.
        num_open_calls = sum(published.streams.values())
        entry = {
            "id": name,
            "state": self.state,
            "pid": published.pid,
            "running": min(num_running, num_open_calls),
            "waiting": max(num_open_calls - num_running, 0),
            "ranks": msgspec.to_builtins(published.ranks),
            "drafters": msgspec.to_builtins(published.drafters),
        }
        if published.report:
            metrics = published.report.metrics
            entry["kv_cache_usage"] = metrics["kv_cache_usage_perc"]
            entry["free_cache_tokens"] = published.report.free_cache_tokens
            entry["acceptance_length"] = published.report.speculation.acceptance_length
            entry |= vars(published.report.speculation)
        if published.error:
            entry["problem"] = published.error
        if published.drafter_set and published.drafter_set.version is not None:
            entry["drafter_version"] = published.drafter_set.version
        if published.drafter_refusal:
            entry["drafter_problem"] = published.drafter_refusal.cause
        if self.state == "starting":
            entry |= {"phase": published.phase}
        return entry


def _learning_metrics(published: ReplicaStatus) -> dict[str, float]:
    progress = published.learning
    if progress is None:
        return {}
    number = published.drafter_set.version if published.drafter_set else None
    metrics = {"learning_version": number or 0, "learning_trainer_up": float(progress.trainer_is_up(time.time()))}
    for version in progress.versions:
        if version.number == number:
            metrics["learning_expected_gain"] = version.expected_gain
            metrics["learning_expected_acceptance"] = version.expected_acceptance
    return metrics


class ReplicaSet:
    """The replicas of one deployment, as of the last `poll`. A replica's name is the id that Serve gave it."""

    def __init__(self, deployment: Deployment) -> None:
        self._configured_drafters = deployment.settings.named_drafters
        self.replicas: dict[str, ReplicaInfo] = {}
        # The mean over the ready replicas. The last value is kept when there are none, for scaling up from zero.
        self.service_rate: ServiceRate | None = None
        self._controller = ControllerClient()
        self._status_store = StatusStore(deployment.id, ReplicaStatus)
        self._heartbeats = HeartbeatMonitor(_REPLICA_TIMEOUT_POLLS)
        self._timed_out: set[str] = set()
        self._serve_details: dict[str, ReplicaDetails] = {}  # the controller's last answer
        self._num_polls = 0
        self._cold_start_seconds: dict[str, float] = {}  # from Serve starting a replica until it was ready
        self._latest_cold_start_seconds = 0.0
        self._created_at = time.time()

    async def poll(self, queue_empty: bool) -> None:
        """Refreshes the view. `queue_empty` says that the router has no request waiting for a replica."""
        self._num_polls += 1
        steady = queue_empty and 0 < self.count("ready") == len(self.replicas)
        if not steady or self._num_polls % _STEADY_POLLS_PER_CONTROLLER_CALL == 0:
            listed = await self._controller.list_replicas(APP_NAME, REPLICA_NAME)
            self._serve_details = {details.replica_id: details for details in listed}
        statuses = await asyncio.to_thread(self._status_store.read, list(self._serve_details))
        heartbeats = {name: status.heartbeat for name, status in statuses.items() if status.ready}
        self._timed_out = self._heartbeats.poll(heartbeats)

        departed = self.replicas.keys() - self._serve_details.keys()
        self.replicas = {name: self._describe(name, statuses.get(name)) for name in self._serve_details}
        self._update_service_rate()
        for name in departed:
            self._cold_start_seconds.pop(name, None)
            await asyncio.to_thread(self._status_store.delete, name)

    def _describe(self, name: str, published: ReplicaStatus | None) -> ReplicaInfo:
        details = self._serve_details[name]
        published = published or ReplicaStatus(phase="place")  # it has no process yet
        if details.state.value in _SERVE_STARTING_STATES:
            return ReplicaInfo("starting", published)
        if details.state.value == "RUNNING" and published.ready and name not in self._timed_out:
            self._add_placement_time(name, published, details.start_time_s)
            return ReplicaInfo("draining" if published.draining else "ready", published)
        return ReplicaInfo("draining", published)

    def _add_placement_time(self, name: str, published: ReplicaStatus, started_at: float) -> None:
        """Adds the `place` phase to a ready replica's cold-start times, and logs them when it is first seen ready.

        That phase is whatever the replica couldn't time itself: scheduling, and starting its process.
        """
        newly_ready = name not in self._cold_start_seconds
        total_seconds = self._cold_start_seconds.setdefault(name, published.ready_at - started_at)
        placement_seconds = max(total_seconds - sum(published.cold_start.values()), 0.0)
        published.cold_start = {"place": placement_seconds} | published.cold_start
        if newly_ready:
            self._latest_cold_start_seconds = sum(published.cold_start.values())
        if newly_ready and published.ready_at > self._created_at:
            phases = {f"{phase}_seconds": round(seconds, 1) for phase, seconds in published.cold_start.items()}
            log("replica_ready", replica=name, **phases)

    def _update_service_rate(self) -> None:
        reports = [replica.published.report for replica in self.replicas.values() if replica.state == "ready"]
        rates = [report.service_rate for report in reports if report]
        if rates:
            self.service_rate = mean_service_rate(rates)

    def count(self, state: str) -> int:
        return sum(replica.state == state for replica in self.replicas.values())

    def cold_start_seconds(self) -> float:
        """Returns how long the newest replica took to start, or how long one that is still loading has taken so far."""
        loading = [name for name, each in self.replicas.items() if each.state == "starting" and each.published.pid]
        so_far = [time.time() - self._serve_details[name].start_time_s for name in loading]
        return max([self._latest_cold_start_seconds, *so_far])

    def was_serving_before(self) -> bool:
        """Returns whether some replica was ready before this router started, and still is."""
        ready = (each.published for each in self.replicas.values() if each.state == "ready")
        return any(published.ready_at < self._created_at for published in ready)

    def drafters(self) -> dict[str, dict[str, Any]]:
        """Returns the `drafters` object of the `/status` response."""
        sets = [each.published.drafter_set for each in self.replicas.values() if each.state == "ready"]
        sources = {name: source for each in sets if each for name, source in each.drafters.items()}
        gains = self._means("drafter_gain")
        acceptances = self._means("drafter_acceptance")
        return {
            name: {"drafter": source, "gain": gains.get(name), "acceptance": acceptances.get(name)}
            for name, source in (sources or self._configured_drafters).items()
        }

    def alive(self) -> set[str]:
        """Returns the replicas that may keep their streams: those in any state whose heartbeat hasn't timed out."""
        return self.replicas.keys() - self._timed_out

    def loads(self, router_name: str) -> dict[str, tuple[int, int]]:
        """Returns each ready replica's free KV cache in tokens, and its number of streams from other routers."""
        loads = {}
        for name, replica in self.replicas.items():
            published = replica.published
            if replica.state == "ready" and published.report:
                num_other_streams = sum(published.streams.values()) - published.streams.get(router_name, 0)
                loads[name] = (published.report.free_cache_tokens, num_other_streams)
        return loads

    def drafter_names(self) -> list[str]:
        """Returns the names that any ready replica has a drafter for. Another replica uses its default one for them."""
        sets = [each.published.drafter_set for each in self.replicas.values() if each.state == "ready"]
        return list(dict.fromkeys(name for drafter_set in sets if drafter_set for name in drafter_set.drafters))

    def learning(self) -> dict[str, Any]:
        """Returns the `learning` object of the `/status` response, from the replica that read it last."""
        read = [each.published.learning for each in self.replicas.values() if each.published.learning]
        progress = max(read, key=lambda each: each.updated_at, default=LearningProgress())
        return asdict(progress) | {"trainer_up": progress.trainer_is_up(time.time())}

    def speedups(self) -> dict[str, float]:
        """Returns each drafter's speedup over plain decoding, averaged over the replicas that have measured it."""
        return self._means("drafter_gain")

    def _means(self, metric: str) -> dict[str, float]:
        measured = defaultdict[str, list[float]](list)
        for replica in self.replicas.values():
            if not replica.published.report:
                continue
            for key, value in replica.published.report.metrics.items():
                if key.startswith(f"{metric}/"):
                    measured[key.removeprefix(f"{metric}/")].append(value)
        return {drafter: fmean(values) for drafter, values in measured.items()}

    def status(self) -> list[dict[str, Any]]:
        """Returns the `replicas` list of the `/status` response."""
        return [replica.status(name) for name, replica in self.replicas.items()]

    def metrics(self) -> dict[str, dict[str, float]]:
        """Returns the metrics of each live replica that has started, keyed as `telemetry.metrics.render` expects."""
        metrics = {}
        for name, replica in self.replicas.items():
            published = replica.published
            if published.report and published.ready and name not in self._timed_out:
                cold_start = {f"cold_start_seconds/{phase}": seconds for phase, seconds in published.cold_start.items()}
                restarts = {"drafter_restarts_total": published.drafter_restarts}
                metrics[name] = published.report.metrics | cold_start | restarts | _learning_metrics(published)
        return metrics
