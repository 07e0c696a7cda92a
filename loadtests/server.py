"""Runs a real server in a child process, for load tests and for the test suite."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil
from prometheus_client.parser import text_string_to_metric_families

_POLL_SECONDS = 0.1
_START_TIMEOUT_SECONDS = 900  # long enough to download a model and compile the kernels
_STOP_TIMEOUT_SECONDS = 60
_HTTP_TIMEOUT_SECONDS = 60
# For each role, a part of the title that Ray gives to its processes.
_ROLE_TITLES = {
    "router": ":Router",
    "replica": ":Replica",
    "rank": "Rank",
    "drafter": "Drafter",
    "controller": "ServeController",
}

T = TypeVar("T")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_for(condition: Callable[[], T | None], what: str, seconds: float = 120) -> T:
    """Polls `condition` until its value is truthy, and returns that value. `what` is for the TimeoutError."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(_POLL_SECONDS)
    return value


class ServerProcess:
    """Any server that has a `/health` route. Entering the context starts it and waits until that route succeeds."""

    def __init__(self, command: Sequence[str], url: str, environment: Mapping[str, str] | None = None) -> None:
        """`environment` is added to this process's own."""
        environment = dict(environment or {})
        self.url = url
        self.api_key = environment.get("RAYDEC_API_KEY")
        self.survivors: list[psutil.Process] = []  # the processes that `stop` had to kill, which should be none
        self._command = command
        self._environment = os.environ | environment

    def __enter__(self) -> Self:
        log_descriptor, log_name = tempfile.mkstemp(prefix="raydec-server-", suffix=".log")
        self._log_path = Path(log_name)
        started_at = time.monotonic()
        self.process = subprocess.Popen(
            self._command, env=self._environment, stdout=log_descriptor, stderr=log_descriptor, start_new_session=True
        )
        os.close(log_descriptor)
        try:
            wait_for(self._is_healthy, "the server to start", _START_TIMEOUT_SECONDS)
        except BaseException:
            self.__exit__()
            raise
        self.start_seconds = time.monotonic() - started_at
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._log_path.unlink()

    def stop(self) -> None:
        """Sends SIGINT to the server's process group, as Ctrl-C does, and then kills whatever is left running."""
        if self.process.poll() is not None:
            return
        processes = self.processes()
        os.killpg(self.process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_TIMEOUT_SECONDS)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    self.survivors.append(process)
                    process.kill()

    def _is_healthy(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"the server exited with {self.process.returncode}:\n{self.log()[-4000:]}")
        with suppress(OSError):
            return bool(self.get("/health"))
        return False

    def processes(self) -> list[psutil.Process]:
        """Returns the server's own process, followed by all of its descendants."""
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def signal(self, pid: int, number: int = signal.SIGKILL) -> None:
        """Sends a signal to one of this server's processes. Any other pid is ignored, as it may have been reused."""
        for process in self.processes():
            if process.pid == pid:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def log(self) -> str:
        """Returns everything that the server has written to standard output and standard error."""
        return self._log_path.read_text(errors="replace")

    def get(self, path: str) -> str:
        """Returns the body of a GET request, which carries the API key if the server has one."""
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        request = urllib.request.Request(self.url + path, headers=headers)
        with urllib.request.urlopen(request, timeout=_HTTP_TIMEOUT_SECONDS) as response:
            return str(response.read().decode())


def _format_flag(name: str, value: object) -> str:
    flag = f"--{name.replace('_', '-')}"
    return flag if value is True else f"{flag}={value}"


def _title(process: psutil.Process) -> str:
    """Ray replaces the first word of an actor's command line with a title such as `ray::Rank.run_engine`."""
    with suppress(psutil.NoSuchProcess):
        return next(iter(process.cmdline()), "")
    return ""


class Server(ServerProcess):
    """`raydec serve` on a free loopback port. Further keyword arguments become its flags."""

    def __init__(
        self,
        model: str,
        *,
        environment: Mapping[str, str] | None = None,
        launcher: Sequence[str] = (sys.executable, "-m", "raydec", "serve"),
        **flags: object,
    ) -> None:
        self.model = model
        flags = {"host": "127.0.0.1", "port": free_port()} | flags
        command = [*launcher, model, *(_format_flag(name, value) for name, value in flags.items())]
        super().__init__(command, f"http://{flags['host']}:{flags['port']}", environment)

    def replicas(self, state: str | None = None) -> list[dict[str, Any]]:
        """Returns the replicas in `/status`, or only those in one state."""
        replicas = json.loads(self.get("/status"))["replicas"]
        return [replica for replica in replicas if state is None or replica["state"] == state]

    def roles(self) -> dict[str, psutil.Process]:
        """Returns the processes that a request passes through, under names like `proxy`, `router 0` and `rank 0`."""
        titles = {process: _title(process) for process in self.processes()}
        proxies = [process for process, title in titles.items() if "ProxyActor" in title]
        roles = {"proxy": proxies[0]} if proxies else {}
        for role, part in _ROLE_TITLES.items():
            matches = [process for process, title in titles.items() if title.startswith("ray::") and part in title]
            roles |= {f"{role} {index}": process for index, process in enumerate(matches)}
        return roles

    def cpu_seconds(self) -> dict[str, float]:
        """Returns the user and system CPU time that each of `roles` has used so far."""
        times = {role: process.cpu_times() for role, process in self.roles().items()}
        return {role: used.user + used.system for role, used in times.items()}

    def metric(self, name: str, **labels: str) -> float:
        """Returns the sum of the metric `raydec:<name>` over the series that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics"))
            for sample in family.samples
            if sample.name == f"raydec:{name}" and labels.items() <= sample.labels.items()
        )

    def events(self, name: str) -> list[dict[str, Any]]:
        """Returns the JSON log lines of one event."""
        records = [json.loads(line) for line in self.log().splitlines() if line.startswith('{"time"')]
        return [record for record in records if record["event"] == name]
