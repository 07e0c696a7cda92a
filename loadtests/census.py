"""Watches /status in the background, for when replicas come and go."""

import itertools
import threading
import time
from typing import Any, Self

from loadtests.server import Server


class Census:
    def __init__(self, server: Server) -> None:
        self._server, self._stopping = server, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self.looks: list[tuple[float, list[dict[str, Any]]]] = []  # seconds since the start, and the replicas

    def __enter__(self) -> Self:
        self._began = time.monotonic()
        self.looks.append((0.0, self._server.replicas()))
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._stopping.wait(0.25):
            replicas = self._server.replicas()
            self.looks.append((time.monotonic() - self._began, replicas))

    def changes(self) -> list[tuple[float, int]]:
        """When the number of replicas, in any state, changed, and to what."""
        runs = itertools.groupby(self.looks, lambda look: len(look[1]))
        return [(next(looks)[0], count) for count, looks in runs][1:]

    def first_served(self) -> dict[str, float]:
        """When each replica was first seen running a request."""
        return {r["id"]: at for at, replicas in reversed(self.looks) for r in replicas if r["running"]}

    def replica_seconds(self) -> float:
        return sum((later - at) * len(replicas) for (at, replicas), (later, _) in itertools.pairwise(self.looks))
