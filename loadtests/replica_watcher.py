"""Polls a server's /status in a background thread, to record when replicas come and go."""

import itertools
import threading
import time
from typing import Any, Self

from loadtests.server import Server

_POLL_SECONDS = 0.25


class ReplicaWatcher:
    """A context manager that records a server's replicas while it is open. Times are seconds since it was entered."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._poll_until_stopped, daemon=True)
        self.polls: list[tuple[float, list[dict[str, Any]]]] = []  # each poll's time, and the replicas that it saw

    def __enter__(self) -> Self:
        self._start = time.monotonic()
        self.polls.append((0.0, self._server.replicas()))
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    def _poll_until_stopped(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            replicas = self._server.replicas()
            self.polls.append((time.monotonic() - self._start, replicas))

    def latest_count(self) -> int:
        _, replicas = self.polls[-1]
        return len(replicas)

    def count_changes(self) -> list[tuple[float, int]]:
        """Returns (time, new count) for each change in the number of replicas, in any state."""
        return [
            (seconds, len(replicas))
            for (_, previous), (seconds, replicas) in itertools.pairwise(self.polls)
            if len(replicas) != len(previous)
        ]

    def first_request_times(self) -> list[float]:
        """Returns when each replica was first seen running a request, earliest first."""
        times: dict[str, float] = {}
        for seconds, replicas in self.polls:
            for replica in replicas:
                if replica["running"]:
                    times.setdefault(replica["id"], seconds)
        return list(times.values())

    def replica_seconds(self) -> float:
        """Returns the number of replicas, integrated over time."""
        return sum((end - start) * len(replicas) for (start, replicas), (end, _) in itertools.pairwise(self.polls))
