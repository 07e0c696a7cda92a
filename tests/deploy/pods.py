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

IS_ISOLATED = "RAYDEC_TEST_ISOLATED" in os.environ  # true in the inner pytest that `isolated` starts
_NEW_PID_NAMESPACE = "--pid", "--fork", "--kill-child", "--mount-proc"
_SIOCSIFFLAGS = 0x8914  # the ioctl that sets a network interface's flags
_IFF_UP = 1
_RAY_AGENT_PORT = 52365
_REQUEST_TIMEOUT_SECONDS = 90
HEAD_ADDRESS = "127.0.0.2"
BRIDGE_ADDRESS = "10.213.0.1"  # its subnet exists only inside the test's own network namespaces


def isolated(test):
    """Decorates a test so that it runs in a second pytest, inside new network and process namespaces.

    There the only interface is loopback, the chart's fixed ports are free, and no process outlives the test.
    """
    if IS_ISOLATED:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        return test

    def outside():
        tool("helm")  # fetch it first, since there is no network inside
        need("unshare")
        unshare = "unshare", "--map-root-user", "--net", *_NEW_PID_NAMESPACE
        name = f"{test.__code__.co_filename}::{test.__name__}"
        pytest = (
            sys.executable,
            "-m",
            "pytest",
            "-n0",
            "--noconftest",
            "--disable-warnings",
            "--tb=short",
            "-s",
            "-m",
            "",
            name,
        )
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment |= {"RAYDEC_TEST_ISOLATED": "1", "HF_HUB_OFFLINE": "1"}
        output = run(*unshare, *pytest, env=environment, cwd=ROOT)
        print(output)
        assert "1 passed" in output

    functools.update_wrapper(outside, test)
    del outside.__wrapped__  # so that only the inner pytest sees the test's parameters, and makes its fixtures
    return outside


def http_request(url, body=None, token=None, method=None):
    """Sends an HTTP request, and returns the response's status and text. The status is 0 if nothing is listening."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers, method=method)
    try:
        with urllib.request.urlopen(request, timeout=_REQUEST_TIMEOUT_SECONDS) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        return 0, str(error)


class Pod:
    """One Ray node, with its own address and process namespace.

    On a bridge it has its own network namespace too. Otherwise all pods share port 8000, where any proxy may answer.
    """

    def __init__(self, release, group, number, environment, folder, flags, head_address):
        self.address = f"{head_address.rpartition('.')[0]}.{2 + number}"
        is_bridged = head_address != HEAD_ADDRESS
        self._container = release.container(group)
        self._ports = {_RAY_AGENT_PORT: _RAY_AGENT_PORT + number, "serve": 8000}
        parameters = release.groups[group]["rayStartParams"] | {
            "node-ip-address": self.address,
            "dashboard-agent-listen-port": self._ports[_RAY_AGENT_PORT],
            "metrics-export-port": 8080 + number,
            **({"dashboard-host": head_address} if group == "head" else {"address": f"{head_address}:6379"}),
        }
        words = [f"--{name}={value}" for name, value in (parameters | flags).items()]
        words += ["--head", "--no-monitor"] if group == "head" else []
        ray_dir = folder / f"{group}-{number}"
        ray_dir.mkdir(exist_ok=True)
        prepare = f"mkdir -p /tmp/ray && mount --bind {ray_dir} /tmp/ray; ulimit -n 65536"
        if is_bridged:  # a pod that starts again gets its old hardware address, which the others have cached
            prepare += f"; until ip link set eth0 address 02:00:00:00:00:{number:02x} up; do sleep 0.1; done"
            prepare += f"; ip link set lo up; ip address add {self.address}/24 dev eth0"
        script = f"{prepare}; ray start --block {' '.join(words)}"
        self._log = ray_dir / "container.log"
        with self._log.open("a") as log:
            command = ["unshare", *["--net"] * is_bridged, *_NEW_PID_NAMESPACE, "bash", "-c", script]
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        if is_bridged:
            pid = self.process.pid
            wait_for(psutil.Process(pid).children, "the pod's namespaces")
            run(*f"ip link add pod{pid} up master pods type veth peer name eth0 netns {pid}".split())

    def passes(self, probe):
        """Returns whether one of the container's HTTP probes, such as `readinessProbe`, succeeds."""
        assert self.process.poll() is None, self.log()
        http_get = self._container[probe]["httpGet"]
        return http_request(f"http://{self.address}:{self._ports[http_get['port']]}{http_get['path']}")[0] == 200

    def log(self):
        return self._log.read_text()

    def stop(self, number=signal.SIGTERM):
        """Sends a signal to the container's first process only, as the kubelet does."""
        with suppress(psutil.NoSuchProcess):
            for first in psutil.Process(self.process.pid).children():
                first.send_signal(number)


class Pods:
    """The pods of one Ray cluster. `secret_values` maps (Secret name, key) to the value that a pod would read."""

    def __init__(self, folder, secret_values=None, bridged=False):
        assert IS_ISOLATED, "only for an isolated test"
        self.head_address = HEAD_ADDRESS
        if bridged:
            self.head_address = BRIDGE_ADDRESS.rpartition(".")[0] + ".2"
            run("ip", "link", "add", "pods", "address", "02:00:00:00:01:00", "up", "type", "bridge")
            run("ip", "address", "add", f"{BRIDGE_ADDRESS}/24", "dev", "pods")
        self._folder = folder
        self._secrets = secret_values
        self.token = secrets.token_hex(16)
        self.all = []
        # Without this file and this URL, Ray's dashboard would query cloud metadata addresses, and report usage.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self._test_variables = {"HOME": str(folder), "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1"}
        self._test_variables |= {"RAY_AUTH_TOKEN": self.token, "RAY_enable_worker_prestart": "0"}
        self._test_variables |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def environment(self, release, pod):
        """Returns a pod's environment, with this machine's cache folder in place of the /cache volume."""
        cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
        environment = os.environ | self._test_variables
        for name, value in release.variables(pod).items():
            environment[name] = self._secrets[value] if isinstance(value, tuple) else value.replace("/cache", cache, 1)
        if fault_tolerance := release.cluster.get("gcsFaultToleranceOptions"):  # what KubeRay makes of these options
            for_head = {"RAY_REDIS_ADDRESS": fault_tolerance["redisAddress"], "RAY_external_storage_namespace": "uid"}
            environment |= for_head if pod == "head" else {"RAY_gcs_rpc_server_reconnect_timeout_s": "600"}
        return environment | {name: os.environ[name] for name in ("HF_HOME",) if name in os.environ}

    def start(self, release, group, **flags):
        """Starts one pod of a group, with `flags` added to its `ray start`. For the head, waits until it is ready."""
        flags = {name.replace("_", "-"): value for name, value in flags.items()}
        number = 0 if group == "head" else len(self.all)
        pod = Pod(release, group, number, self.environment(release, group), self._folder, flags, self.head_address)
        self.all.append(pod)
        if group == "head":
            wait_for(lambda: pod.passes("readinessProbe"), "the head")
        return pod

    def join(self):
        """Connects this process to the cluster as a driver on the head node, and returns the `ray` module."""
        run("mount", "--bind", self._folder / "head-0", "/tmp/ray")
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}
        import ray  # only now, because Ray reads those variables on import

        ray.init(f"{HEAD_ADDRESS}:6379", _node_ip_address=HEAD_ADDRESS)
        return ray

    def submit(self, release, token):
        """Submits the Serve config through the dashboard's port, as KubeRay's operator does. Returns the status."""
        config = yaml.safe_load(release.spec["serveConfigV2"])
        return http_request(f"http://{self.head_address}:8265/api/serve/applications/", config, token, "PUT")[0]

    def application(self):
        """Returns Serve's description of the application, and asserts that it hasn't failed to deploy."""
        status, text = http_request(f"http://{self.head_address}:8265/api/serve/applications/", token=self.token)
        assert status == 200, text
        application = json.loads(text)["applications"]["raydec"]
        assert application["status"] != "DEPLOY_FAILED", application["message"]
        return application
