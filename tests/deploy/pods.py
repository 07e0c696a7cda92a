"""Starts a release's Ray nodes on this machine, as KubeRay and the kubelet would start them in pods."""

import fcntl
import functools
import json
import os
import secrets
import signal
import socket
import struct
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from loadtests.server import wait_for
from tests.deploy.tools import ROOT, run, tool
from tests.programs import need

INSIDE = "RAYDEC_TEST_ISOLATED" in os.environ
_OWN_PROCESSES = "--pid", "--fork", "--kill-child", "--mount-proc"
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
HEAD = "127.0.0.2"


def isolated(test):
    """Runs a test where there is only loopback, so the rendered ports are free, and where no process outlives it."""
    if INSIDE:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        return test

    def outside():
        tool("helm")  # which can't be fetched inside
        need("unshare")
        unshare = "unshare", "--map-root-user", "--net", *_OWN_PROCESSES
        name = f"{test.__code__.co_filename}::{test.__name__}"
        pytest = sys.executable, "-m", "pytest", "-n0", "--noconftest", "--disable-warnings", "--tb=short", "-s", name
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment |= {"RAYDEC_TEST_ISOLATED": "1", "HF_HUB_OFFLINE": "1"}
        print(output := run(*unshare, *pytest, env=environment, cwd=ROOT))
        assert "1 passed" in output

    functools.update_wrapper(outside, test)
    del outside.__wrapped__  # its fixtures are made inside
    return outside


def fetch(url, body=None, token=None, method=None):
    """The status and the text. The status is 0 if nothing listens."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers, method=method)
    try:
        with urllib.request.urlopen(request, timeout=90) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        return 0, str(error)


class Pod:
    """It has an address and process ids of its own. All share port 8000, so any node's proxy may answer there."""

    def __init__(self, release, group, number, environment, folder, flags):
        self.address, self._container = f"127.0.0.{2 + number}", release.container(group)
        self._ports = {52365: 52365 + number, "serve": 8000}
        parameters = release.groups[group]["rayStartParams"] | {
            "node-ip-address": self.address,
            "dashboard-agent-listen-port": self._ports[52365],
            "metrics-export-port": 8080 + number,
            **({"dashboard-host": HEAD} if group == "head" else {"address": f"{HEAD}:6379"}),
        }
        words = [f"--{name}={value}" for name, value in (parameters | flags).items()]
        words += ["--head", "--no-monitor"] if group == "head" else []
        (own := folder / f"{group}-{number}").mkdir(exist_ok=True)
        script = (
            f"mkdir -p /tmp/ray && mount --bind {own} /tmp/ray; ulimit -n 65536; ray start --block {' '.join(words)}"
        )
        self._log = own / "container.log"
        with self._log.open("a") as log:
            command = ["unshare", *_OWN_PROCESSES, "bash", "-c", script]
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def passes(self, probe):
        assert self.process.poll() is None, self.log()
        target = self._container[probe]["httpGet"]
        return fetch(f"http://{self.address}:{self._ports[target['port']]}{target['path']}")[0] == 200

    def log(self):
        return self._log.read_text()

    def stop(self, number=signal.SIGTERM):
        """The signal goes to the container's first process alone."""
        with suppress(psutil.NoSuchProcess):
            for first in psutil.Process(self.process.pid).children():
                first.send_signal(number)


class Pods:
    def __init__(self, folder, secret_values=None):
        assert INSIDE, "only for an isolated test"
        self._folder, self._secrets, self.token, self.all = folder, secret_values, secrets.token_hex(16), []
        # Without this file and this URL, Ray's dashboard would ask cloud metadata addresses, and call home.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self._ours = {"HOME": str(folder), "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1"}
        self._ours |= {"RAY_AUTH_TOKEN": self.token, "RAY_enable_worker_prestart": "0"}
        self._ours |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def environment(self, release, pod):
        """This machine's cache stands in for the volume."""
        cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
        environment = os.environ | self._ours
        for name, value in release.variables(pod).items():
            environment[name] = self._secrets[value] if isinstance(value, tuple) else value.replace("/cache", cache, 1)
        return environment | {name: os.environ[name] for name in ("HF_HOME",) if name in os.environ}

    def start(self, release, group, **flags):
        flags = {name.replace("_", "-"): value for name, value in flags.items()}
        number = 0 if group == "head" else len(self.all)
        self.all.append(pod := Pod(release, group, number, self.environment(release, group), self._folder, flags))
        if group == "head":
            wait_for(lambda: pod.passes("readinessProbe"), "the head")
        return pod

    def join(self):
        """Makes this process a driver on the head's node. Ray reads the token's variables when it is imported."""
        run("mount", "--bind", self._folder / "head-0", "/tmp/ray")
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}
        import ray

        ray.init(f"{HEAD}:6379", _node_ip_address=HEAD)
        return ray

    def submit(self, release, token):
        """As the operator does, through the dashboard's port."""
        config = yaml.safe_load(release.spec["serveConfigV2"])
        return fetch(f"http://{HEAD}:8265/api/serve/applications/", config, token, "PUT")[0]

    def application(self):
        status, text = fetch(f"http://{HEAD}:8265/api/serve/applications/", token=self.token)
        assert status == 200, text
        application = json.loads(text)["applications"]["raydec"]
        assert application["status"] != "DEPLOY_FAILED", application["message"]
        return application
