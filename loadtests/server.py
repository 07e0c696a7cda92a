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

T = TypeVar("T")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def wait_for(condition: Callable[[], T | None], what: str, seconds: float = 120) -> T:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.1)
    return value


class ServerProcess:
    """Any server with a /health route. It starts and stops as a context manager."""

    def __init__(self, command: Sequence[str], url: str, environment: Mapping[str, str] | None = None) -> None:
        self.url, self.api_key = url, (environment or {}).get("RAYDEC_API_KEY")
        self._command, self._environment = command, os.environ | dict(environment or {})
        self.survivors: list[psutil.Process] = []  # what was still running after it had exited

    def __enter__(self) -> Self:
        descriptor, name = tempfile.mkstemp(prefix="raydec-server-", suffix=".log")
        self._log_path, began = Path(name), time.monotonic()
        self.process = subprocess.Popen(
            self._command, env=self._environment, stdout=descriptor, stderr=descriptor, start_new_session=True
        )
        os.close(descriptor)
        try:
            wait_for(self._healthy, "the server to start", 900)
        except BaseException:
            self.__exit__()
            raise
        self.start_seconds = time.monotonic() - began
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._log_path.unlink()

    def stop(self) -> None:
        """As Ctrl-C in a terminal does."""
        if self.process.poll() is not None:
            return
        family = self.processes()
        os.killpg(self.process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    self.survivors.append(process)
                    process.kill()

    def _healthy(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"the server exited with {self.process.returncode}:\n{self.log()[-4000:]}")
        with suppress(OSError):
            return bool(self.get("/health"))
        return False

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def signal(self, pid: int, number: int = signal.SIGKILL) -> None:
        """Only ever to one of this server's own processes."""
        for process in self.processes():
            if process.pid == pid:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    def get(self, path: str) -> str:
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        with urllib.request.urlopen(urllib.request.Request(self.url + path, headers=headers), timeout=60) as response:
            return str(response.read().decode())


class Server(ServerProcess):
    """`raydec serve`. Keyword arguments are its flags."""

    def __init__(
        self,
        model: str,
        *,
        environment: Mapping[str, str] | None = None,
        launcher: Sequence[str] = (sys.executable, "-m", "raydec", "serve"),
        **flags: object,
    ) -> None:
        self.model, flags = model, {"host": "127.0.0.1", "port": free_port()} | flags
        words = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in flags.items()
        ]
        super().__init__([*launcher, model, *words], f"http://{flags['host']}:{flags['port']}", environment)

    def replicas(self, state: str | None = None) -> list[dict[str, Any]]:
        return [replica for replica in json.loads(self.get("/status"))["replicas"] if state in (None, replica["state"])]

    def roles(self) -> dict[str, psutil.Process]:
        """The processes on a request's path, as `proxy`, `router 0`, `rank 0` and so on."""
        titles = [(process, " ".join(process.cmdline()[:1])) for process in self.processes()]
        named = {"proxy": next(process for process, title in titles if "ProxyActor" in title)}
        for role, mark in (("router", ":Router"), ("replica", ":Replica"), ("rank", "Rank"), ("drafter", "Drafter")):
            matches = (process for process, title in titles if title.startswith("ray::") and mark in title)
            named |= {f"{role} {index}": process for index, process in enumerate(matches)}
        return named

    def cpu_seconds(self) -> dict[str, float]:
        return {name: sum(process.cpu_times()[:2]) for name, process in self.roles().items()}

    def metric(self, name: str, **labels: str) -> float:
        """Summed over the series that have these labels."""
        samples = (
            sample for family in text_string_to_metric_families(self.get("/metrics")) for sample in family.samples
        )
        return sum(s.value for s in samples if s.name == f"raydec:{name}" and labels.items() <= s.labels.items())

    def events(self, name: str) -> list[dict[str, Any]]:
        records = [json.loads(line) for line in self.log().splitlines() if line.startswith('{"time"')]
        return [record for record in records if record["event"] == name]
