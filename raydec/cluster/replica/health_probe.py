"""The health that a rank actor or a drafter actor reports to its replica."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import ray

from raydec.cluster.transport.messages import Process


@dataclass(frozen=True)
class HealthStatus:
    """An actor's answer to one health check."""

    process: Process
    phase: str  # the start-up phase that it is in, or was last in
    progress: float  # the fraction of its weights that it has loaded
    phase_seconds: dict[str, float]  # the duration of each finished start-up phase
    busy_seconds: float  # how long the current step has been running, or 0 between steps


class HealthProbe:
    """Tracks an actor's start-up and its current step.

    The actor's working thread updates it, and a second thread reads it, so that even a stuck step can be reported.
    """

    def __init__(self) -> None:
        self.host: str = ray.util.get_node_ip_address()
        self.busy_since: float | None = None  # the actor sets this to time.monotonic() for the length of each step
        self._phase = "import"
        self._progress = 0.0
        self._phase_seconds: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Reports the block as a start-up phase, and times it."""
        self._phase = name
        started_at = time.monotonic()
        yield
        self._phase_seconds[name] = time.monotonic() - started_at

    def set_progress(self, fraction: float) -> None:
        self._progress = fraction

    def read(self) -> HealthStatus:
        busy_since = self.busy_since  # read once, since the working thread may clear it at any moment
        return HealthStatus(
            process=Process(os.getpid(), self.host),
            phase=self._phase,
            progress=self._progress,
            phase_seconds=dict(self._phase_seconds),
            busy_seconds=time.monotonic() - busy_since if busy_since else 0.0,
        )
