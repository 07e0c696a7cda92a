"""Nodes that are only objects. The real scheduler places pods on them, and this stands in for their kubelets."""

import itertools
import json

import yaml

from loadtests.server import wait_for
from tests.deploy.chart import CHART

_NODES_PER_TYPE = 5
_GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}


def _node(gpu_type, index, gpu):
    name = f"{gpu_type}-{index}"
    labels = {"kubernetes.io/hostname": name}
    capacity = {"cpu": "96", "memory": "1Ti", "pods": "110"}
    if gpu:
        labels |= {"nvidia.com/gpu.product": gpu["product"], "nvidia.com/gpu.present": "true"}
        capacity["nvidia.com/gpu"] = str(gpu["perNode"])
    status = {"capacity": capacity, "allocatable": capacity, "conditions": [{"type": "Ready", "status": "True"}]}
    spec = {"taints": [_GPU_TAINT] if gpu else []}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": spec,
        "status": status,
    }


class Nodes:
    """A few nodes of each GPU type, named like `b200-0`, and of `none`. Those with GPUs are tainted, as clouds do."""

    def __init__(self, server):
        self._server = server
        self._addresses = (f"10.244.0.{number}" for number in itertools.count(1))  # nothing connects to these
        gpus = yaml.safe_load((CHART / "files" / "gpus.yaml").read_text()) | {"none": None}
        del gpus["other"]
        nodes = [_node(name, index, gpu) for name, gpu in gpus.items() for index in range(_NODES_PER_TYPE)]
        server.kubectl("create", objects=nodes)

    def run(self, namespace, pods):
        """Creates the pods, and marks them ready once they are placed. Returns each one's node, by name."""
        self._server.kubectl("create", f"--namespace={namespace}", objects=pods)
        names = {pod["metadata"]["name"] for pod in pods}

        def placed():
            ours = [pod for pod in self._server.get("pods", namespace) if pod["metadata"]["name"] in names]
            return ours if all("nodeName" in pod["spec"] for pod in ours) else None

        pods = wait_for(placed, "the scheduler", 60)
        for pod in pods:
            address = next(self._addresses)
            pod["status"] |= {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}
            pod["status"]["conditions"] = [{"type": "Ready", "status": "True"}]
        self._server.kubectl("replace", "--subresource=status", objects=pods)
        return {pod["metadata"]["name"]: pod["spec"]["nodeName"] for pod in pods}

    def clear(self, namespace):
        self._server.kubectl("delete", "pods", "--all", "--force", "--grace-period=0", f"--namespace={namespace}")

    def wait_for_budgets(self, namespace, allowed):
        """Waits until the controller allows these numbers of evictions, by component."""

        def current():
            budgets = self._server.get("poddisruptionbudgets", namespace)
            seen = [each for each in budgets if each["status"]["currentHealthy"]]
            return {each["metadata"]["name"].rpartition("-")[2]: each["status"]["disruptionsAllowed"] for each in seen}

        wait_for(lambda: current() == allowed, f"budgets of {allowed}", 60)

    def evict(self, namespace, pod):
        """Returns whether the budgets let the pod be evicted."""
        path = self._server.folder / "eviction.json"
        path.write_text(json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}))
        url = f"/api/v1/namespaces/{namespace}/pods/{pod}/eviction"
        result = self._server.try_kubectl("create", f"--raw={url}", f"--filename={path}")
        assert not result.returncode or "disruption budget" in result.stderr, result.stderr
        return not result.returncode

    def endpoints(self, namespace, service):
        """Returns the pods to which a Service sends new connections."""
        return {
            endpoint["targetRef"]["name"]
            for each in self._server.get("endpointslices", namespace)
            if each["metadata"]["labels"]["kubernetes.io/service-name"] == service and each["ports"]
            for endpoint in each["endpoints"] or ()
            if endpoint["conditions"]["ready"]
        }
