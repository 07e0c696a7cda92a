"""A real Kubernetes API server on loopback. No controller, operator or kubelet runs."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

from loadtests.server import free_port, wait_for
from tests.deploy.tools import run, tool


class ApiServer:
    def __init__(self, folder, port, token):
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (path := folder / "kubeconfig").write_text(json.dumps(config))
        path.chmod(0o600)
        others = {name: value for name, value in os.environ.items() if not name.startswith(("HELM_", "KUBE"))}
        self.environment = others | {"KUBECONFIG": str(path), "KUBECACHEDIR": str(folder / "cache")}

    def attempt(self, *words, objects=None):
        command, text = [tool("kubectl"), *map(str, words)], None
        if objects:
            command += ["--filename=-", "--validate=strict"]
            text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return subprocess.run(command, input=text, capture_output=True, text=True, env=self.environment)

    def kubectl(self, *words, objects=None):
        done = self.attempt(*words, objects=objects)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, kinds, namespace):
        return json.loads(self.kubectl("get", kinds, f"--namespace={namespace}", "--output=json"))["items"]


@contextmanager
def api_server(folder):
    port, token, key = free_port(), secrets.token_hex(16), folder / "accounts.key"
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    run("openssl", "genrsa", "-out", key, 2048)
    programs = {
        "etcd": {
            "data-dir": folder / "etcd",
            "listen-client-urls": store,
            "advertise-client-urls": store,
            "listen-peer-urls": peer,
        },
        "kube-apiserver": {
            "etcd-servers": store,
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
            "disable-admission-plugins": "ServiceAccount",
        },
    }
    with ExitStack() as stack:
        for name, flags in programs.items():
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            command = [tool(name), *(f"--{flag}={value}" for flag, value in flags.items())]
            stack.callback(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).kill)
        server = ApiServer(folder, port, token)
        wait_for(lambda: server.attempt("get", "--raw=/readyz").returncode == 0, f"the API server; see {folder}")
        yield server
