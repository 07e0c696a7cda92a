"""Lets several servers be compared on one machine, by suspending all but the one that is being measured."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import psutil

from loadtests.server import ServerProcess
from raydec.bench.remote import RemoteServer
from raydec.bench.rounds import RequestTiming
from raydec.bench.workloads import Chat

_RESUME_SECONDS = 0.6  # lets a resumed server run the timers that came due while it was suspended


def _apply_to_processes(server: ServerProcess | None, action: Callable[[psutil.Process], None]) -> None:
    if server is None or server.process.poll() is not None:
        return
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            action(process)


class TimeSharedServers(ExitStack):
    """A context manager that owns several servers, of which at most one is running. It stops them all on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._active: ServerProcess | None = None

    def start(self, server: ServerProcess) -> ServerProcess:
        """Starts a server, which becomes the active one, and returns it."""
        self.activate(None)
        self._active = self.enter_context(server)
        self.callback(self.activate, server)  # a suspended server can't shut down
        return server

    def activate(self, server: ServerProcess | None) -> None:
        """Suspends the active server, and resumes this one."""
        if server is self._active:
            return
        _apply_to_processes(self._active, psutil.Process.suspend)
        _apply_to_processes(server, psutil.Process.resume)
        self._active = server
        time.sleep(_RESUME_SECONDS)


class TimeSharedContender:
    """A benchmark contender that activates its server before each run.

    With `prefilled`, the prompts are put in the prefix cache before timing starts. Other keyword arguments are added
    to each request's body.
    """

    def __init__(
        self, name: str, servers: TimeSharedServers, server: ServerProcess, prefilled: bool = False, **extra_body: Any
    ) -> None:
        self.name = name
        self._servers = servers
        self._server = server
        self._prefilled = prefilled
        self._client = RemoteServer(name, server.url, extra_body=extra_body)

    def run(self, chats: list[Chat], streams: int, max_tokens: int) -> list[RequestTiming]:
        self._servers.activate(self._server)
        if self._prefilled:
            self._client.run(chats, streams, max_tokens=2)
        return self._client.run(chats, streams, max_tokens)
