"""Lets several servers share one machine's cores fairly: only the one being measured runs."""

import time
from contextlib import ExitStack, suppress
from typing import Any

import psutil

from loadtests.server import ServerProcess
from raydec.bench.remote import RemoteServer
from raydec.bench.rounds import Sample
from raydec.bench.workloads import Chat

_SETTLE_SECONDS = 0.6  # for timers that came due while it was paused


class Stage(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._awake: ServerProcess | None = None

    def add(self, server: ServerProcess) -> ServerProcess:
        self.wake(None)
        self._awake = self.enter_context(server)
        self.callback(self.wake, server)  # a paused server can't stop
        return server

    def wake(self, server: ServerProcess | None) -> None:
        if server is self._awake:
            return
        for each, action in ((self._awake, psutil.Process.suspend), (server, psutil.Process.resume)):
            for process in each.processes() if each and each.process.poll() is None else ():
                with suppress(psutil.NoSuchProcess):
                    action(process)
        self._awake = server
        time.sleep(_SETTLE_SECONDS)


class OnStage:
    """A contender. With `prefilled`, its prompts are in the prefix cache before the clock starts."""

    def __init__(self, name: str, stage: Stage, server: ServerProcess, prefilled: bool = False, **body: Any) -> None:
        self.name, self._stage, self._server, self._prefilled = name, stage, server, prefilled
        self._remote = RemoteServer(name, server.url, body=body)

    def run(self, chats: list[Chat], streams: int, max_tokens: int) -> list[Sample]:
        self._stage.wake(self._server)
        if self._prefilled:
            self._remote.run(chats, streams, 2)
        return self._remote.run(chats, streams, max_tokens)
