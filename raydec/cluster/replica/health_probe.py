"""What a rank or a drafter tells its replica when asked, from a second thread."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import ray

from raydec.cluster.transport.messages import Process


@dataclass(frozen=True)
class HealthStatus:
    process: Process
    phase: str
    progress: float
    seconds: dict[str, float]  # of the phases that are over
    busy_seconds: float  # in the current step


class HealthProbe:
    def __init__(self) -> None:
        self.host: str = ray.util.get_node_ip_address()
        self.busy_since: float | None = None
        self._phase, self._progress = "import", 0.0
        self._seconds: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._phase, start = name, time.monotonic()
        yield
        self._seconds[name] = time.monotonic() - start

    def set_progress(self, share: float) -> None:
        self._progress = share

    def read(self) -> HealthStatus:
        since = self.busy_since
        busy = time.monotonic() - since if since else 0.0
        return HealthStatus(Process(os.getpid(), self.host), self._phase, self._progress, dict(self._seconds), busy)
