"""A router's view of the replicas: Serve's states, joined with each replica's own note."""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import msgspec
from ray.serve.context import _get_global_client

from raydec.cluster.deployment import APP_NAME, REPLICA_NAME
from raydec.cluster.transport.messages import ReplicaStatus
from raydec.cluster.transport.status_store import HeartbeatMonitor, StatusStore
from raydec.core.routing.scaling import ServiceRate, mean_service_rate
from raydec.telemetry.logs import log

LOOK_SECONDS = 0.35
STATES = ("starting", "ready", "draining")
_SILENT_LOOKS = 25
_CALM_LOOKS = 2


@dataclass
class ReplicaInfo:
    state: str
    note: ReplicaStatus


class ReplicaSet:
    def __init__(self, deployment_id: str) -> None:
        self.members: dict[str, ReplicaInfo] = {}
        self.silent: set[str] = set()
        self.service: ServiceRate | None = None  # the last that was measured, which outlives the replicas
        self._board, self._pulse = StatusStore(deployment_id, ReplicaStatus), HeartbeatMonitor(_SILENT_LOOKS)
        self._replicas: dict[str, Any] = {}  # as Serve last described them
        self._looks = 0
        self._start_seconds: dict[str, float] = {}
        # `serve.status()` gives only counts, and a replica needs its id before it has a process.
        self._controller: Any = _get_global_client()._controller  # type: ignore[union-attr]

    async def look(self, calm: bool) -> None:
        """While the router is `calm` and every replica is ready, the controller is asked less often."""
        self._looks += 1
        if not calm or self._looks % _CALM_LOOKS == 0 or not 0 < self.count("ready") == len(self.members):
            details = await self._controller.get_deployment_details.remote(APP_NAME, REPLICA_NAME)
            self._replicas = {replica.replica_id: replica for replica in details.replicas}
        replicas = self._replicas
        notes = await asyncio.to_thread(self._board.read, list(replicas))
        self.silent = self._pulse.timed_out({name: note.heartbeat for name, note in notes.items() if note.ready})
        departed, members = self.members.keys() - replicas.keys(), {}
        for name, replica in replicas.items():
            note = notes.get(name) or ReplicaStatus(phase="place")
            starting = replica.state.value in ("STARTING", "RECOVERING", "UPDATING")
            ready = replica.state.value == "RUNNING" and note.ready and name not in self.silent
            members[name] = ReplicaInfo("starting" if starting else "ready" if ready else "draining", note)
            if ready:
                self._time_start(name, note, replica.start_time_s)
        self.members = members
        if services := [m.note.report.service for m in members.values() if m.state == "ready" and m.note.report]:
            self.service = mean_service_rate(services)
        for name in departed:
            self._start_seconds.pop(name, None)
            await asyncio.to_thread(self._board.delete, name)

    def _time_start(self, name: str, note: ReplicaStatus, asked_at: float) -> None:
        """`place` is all that the replica can't see: scheduling, its own process's start, and Serve's checks."""
        first = name not in self._start_seconds
        total = self._start_seconds.setdefault(name, time.time() - asked_at)
        note.cold_start = {"place": max(total - sum(note.cold_start.values()), 0.0)} | note.cold_start
        if first:
            log(
                "replica_ready",
                replica=name,
                **{f"{phase}_seconds": round(s, 1) for phase, s in note.cold_start.items()},
            )

    def count(self, state: str) -> int:
        return sum(member.state == state for member in self.members.values())

    def loads(self, router: str) -> dict[str, tuple[int, int]]:
        """Each ready replica's free cache tokens, and its streams from other routers."""
        return {
            name: (note.report.free_tokens, sum(note.streams.values()) - note.streams.get(router, 0))
            for name, member in self.members.items()
            if member.state == "ready" and (note := member.note).report
        }

    def speedups(self) -> dict[str, float]:
        """Each drafter's, as a mean over the replicas that have measured it."""
        found = defaultdict[str, list[float]](list)
        for member in self.members.values():
            for key, value in member.note.report.metrics.items() if member.note.report else ():
                if key.startswith("drafter_gain/"):
                    found[key.partition("/")[2]].append(value)
        return {name: fmean(values) for name, values in found.items()}

    def status(self) -> list[dict[str, Any]]:
        replicas = []
        for name, member in self.members.items():
            note = member.note
            running = note.report.running if note.report else 0
            calls = sum(note.streams.values())  # fresher than the engine's counts during a long step
            replicas.append(
                {
                    "id": name,
                    "state": member.state,
                    "pid": note.pid,
                    "running": min(running, calls),
                    "waiting": max(calls - running, 0),
                    "ranks": msgspec.to_builtins(note.ranks),
                    "drafters": msgspec.to_builtins(note.drafters),
                }
                | ({"phase": note.phase} if member.state == "starting" else {})
            )
        return replicas

    def metrics(self) -> dict[str, dict[str, float]]:
        return {
            name: note.report.metrics
            | {f"cold_start_seconds/{phase}": seconds for phase, seconds in note.cold_start.items()}
            | {"drafter_restarts_total": note.drafter_restarts}
            for name, member in self.members.items()
            if (note := member.note).report and note.ready and name not in self.silent
        }
