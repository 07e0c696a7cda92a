"""Renders the Helm chart, and looks up objects, pods and settings in the result."""

import functools
import json
import re
import subprocess

import yaml

from tests.deploy.tools import ROOT, tool

CHART = ROOT / "helm" / "raydec"
PROFILES = sorted(path.stem for path in (CHART / "profiles").glob("*.yaml"))
GPU_PROFILES = [name for name in PROFILES if name != "cpu-small"]
KIMI = "kimi-k2.6-4xb200"
KIMI_ON_TWO_NODES = "kimi-k2.6-2x8xh100"
EVERY_OPTION = {
    "min_replicas": 2,
    "max_replicas": 3,
    "routers": 3,
    "image": {"repository": "registry.example/raydec", "pullSecrets": ["registry"]},
    "secrets": dict.fromkeys(("hubToken", "apiKey", "apiKeys", "rayToken", "redisPassword", "otlpHeaders"), "keys"),
    "cache": {"size": "10Gi", "storageClass": "shared", "fetch": True},
    "redis": {"address": "redis:6379"},
    "head": {"nodeSelector": {"pool": "cpu"}, "labels": {"team": "llm"}, "serviceAccountName": "head"},
    "router": {"cpu": "1500m", "tolerations": [{"key": "edge", "operator": "Exists"}]},
    "worker": {"rdma": {"rdma/ib": 1}, "annotations": {"networks": "ib"}, "runtimeClassName": "nvidia"},
    "env": {"NCCL_DEBUG": "WARN"},
    "volumes": [{"name": "templates", "configMap": {"name": "templates"}}],
    "volumeMounts": [{"name": "templates", "mountPath": "/templates"}],
    "service": {"type": "LoadBalancer", "annotations": {"internal": "true"}},
    "ingress": {"host": "llm.example", "className": "nginx", "tlsSecret": "tls"},
    "networkPolicy": {
        "operatorNamespace": "kuberay",
        "apiFrom": [{"namespaceSelector": {"matchLabels": {"role": "client"}}}],
        "metricsFrom": [{"namespaceSelector": {"matchLabels": {"role": "scraper"}}}],
    },
    "monitoring": {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "prometheus"}},
    "tracing": {"endpoint": "http://collector:4317", "protocol": "grpc", "sampleRatio": 0.25},
}


class HelmError(Exception):
    """Helm failed. The message is its output."""


def helm(*arguments, profile=None, values=None, environment=None, program="helm"):
    """Runs Helm with a profile and then `values` as its values files, and returns its output."""
    if profile:
        arguments += (f"--values={CHART}/profiles/{profile}.yaml",)
    if values:
        arguments += ("--values=-",)
    command = [tool(program), *map(str, arguments)]
    text = json.dumps(values, ensure_ascii=False)
    result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", env=environment)
    if result.returncode:
        raise HelmError(result.stderr + result.stdout)
    return result.stdout


def expanded(text):
    """Returns a container's argument or variable as the process would see it, after the kubelet unescapes `$$`."""
    assert not re.search(r"\$\(", text.replace("$$", "")), f"the kubelet would substitute in {text!r}"
    return text.replace("$$", "$")


class Release:
    """A rendered release. `pods` maps head, router, worker, test and fetch to their pod templates."""

    def __init__(self, manifests):
        self.objects = list(filter(None, yaml.load_all(manifests, yaml.CSafeLoader)))
        self.spec = self.one("RayService")["spec"]
        self.cluster = self.spec["rayClusterConfig"]
        self.serve_config = yaml.safe_load(self.spec["serveConfigV2"])
        self.settings = self.serve_config["applications"][0]["args"]
        self.groups = {"head": self.cluster["headGroupSpec"]}
        self.groups |= {group["groupName"]: group for group in self.cluster["workerGroupSpecs"]}
        self.pods = {name: group["template"] for name, group in self.groups.items()} | {"test": self.one("Pod")}
        if self.all("Job"):
            self.pods["fetch"] = self.one("Job")["spec"]["template"]

    def all(self, kind):
        return [each for each in self.objects if each["kind"] == kind]

    def one(self, kind):
        (found,) = self.all(kind)
        return found

    def container(self, pod):
        return self.pods[pod]["spec"]["containers"][0]

    def command(self, pod):
        return [expanded(word) for word in self.container(pod)["command"] + self.container(pod)["args"]]

    def variables(self, pod):
        """Returns a pod's environment. A variable that comes from a Secret has the value (Secret name, key)."""
        found = {}
        for variable in self.container(pod).get("env", []):
            secret = variable.get("valueFrom", {}).get("secretKeyRef")
            found[variable["name"]] = (secret["name"], secret["key"]) if secret else expanded(variable.get("value", ""))
        return found

    def selected_by(self, labels):
        """Returns the names of the pods that a label selector matches."""
        return {name for name, pod in self.pods.items() if labels.items() <= pod["metadata"]["labels"].items()}


@functools.cache
def _render(profile, values, name):
    return helm("template", name, CHART, "--namespace=llm", profile=profile, values=json.loads(values))


def render(profile="cpu-small", /, name="chat", **values):
    """Renders a release with `helm template`. Helm runs only once for the same arguments."""
    return Release(_render(profile, json.dumps(values), name))
