"""Runs a real Kubernetes API server on loopback, and on request its scheduler and controllers, but no kubelet."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

from loadtests.server import free_port, wait_for
from tests.deploy.tools import run, tool


class ApiServer:
    """A kubectl client for the test's server. It ignores the user's own kubeconfig and Helm variables."""

    def __init__(self, folder, port, token):
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.folder = folder
        path = folder / "kubeconfig"
        path.write_text(json.dumps(config))
        path.chmod(0o600)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HELM_", "KUBE"))}
        self.environment = inherited | {"KUBECONFIG": str(path), "KUBECACHEDIR": str(folder / "cache")}

    def try_kubectl(self, *arguments, objects=None):
        """Runs kubectl, with `objects` as its input, and returns the finished process even if it failed."""
        command = [tool("kubectl"), *map(str, arguments)]
        text = None
        if objects:
            command += ["--filename=-", "--validate=strict"]
            text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return subprocess.run(command, input=text, capture_output=True, text=True, env=self.environment)

    def kubectl(self, *arguments, objects=None):
        """Runs kubectl, asserts that it succeeds, and returns its output."""
        result = self.try_kubectl(*arguments, objects=objects)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get(self, kinds, namespace):
        return json.loads(self.kubectl("get", kinds, f"--namespace={namespace}", "--output=json"))["items"]


def _start(stack, folder, programs):
    for name, flags in programs.items():
        log = stack.enter_context((folder / f"{name}.log").open("w"))
        command = [tool(name), *(f"--{flag}={value}" for flag, value in flags.items())]
        process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        stack.callback(process.kill)


@contextmanager
def scheduler_and_controllers(server):
    """Runs kube-scheduler, and the controllers of disruption budgets and of Services' endpoints."""
    flags = {"kubeconfig": server.environment["KUBECONFIG"], "leader-elect": "false", "secure-port": 0}
    controllers = {"controllers": "disruption-controller,endpointslice-controller"}
    with ExitStack() as stack:
        _start(stack, server.folder, {"kube-scheduler": flags, "kube-controller-manager": flags | controllers})
        yield


@contextmanager
def api_server(folder):
    """Starts etcd and kube-apiserver with their files in `folder`, and yields an ApiServer once they are ready."""
    port = free_port()
    token = secrets.token_hex(16)
    key = folder / "accounts.key"
    etcd_url = f"http://127.0.0.1:{free_port()}"
    peer_url = f"http://127.0.0.1:{free_port()}"
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    run("openssl", "genrsa", "-out", key, 2048)
    programs = {
        "etcd": {
            "data-dir": folder / "etcd",
            "listen-client-urls": etcd_url,
            "advertise-client-urls": etcd_url,
            "listen-peer-urls": peer_url,
        },
        "kube-apiserver": {
            "etcd-servers": etcd_url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
            "cert-dir": folder,
            "endpoint-reconciler-type": "none",
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": "test",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.96.0.0/16",
            "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
        },
    }
    with ExitStack() as stack:
        _start(stack, folder, programs)
        server = ApiServer(folder, port, token)
        wait_for(lambda: server.try_kubectl("get", "--raw=/readyz").returncode == 0, f"the API server; see {folder}")
        yield server
