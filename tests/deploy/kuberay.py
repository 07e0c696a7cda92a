"""Replays what KubeRay 1.7's operator does with a RayService, as read from its source."""

import copy
import json

from tests.deploy.tools import run, tool


def _through_go_types(template):
    """Returns a pod template as Go's own types write it. kubectl decodes a workload into them to edit it."""
    workload = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "any"}}
    workload["spec"] = {"template": template}
    edit = "set", "env", "--local", "--filename=-", "--output=json", "--kubeconfig=/dev/null", "MARKER=1"
    written = json.loads(run(tool("kubectl"), *edit, input=json.dumps(workload)))["spec"]["template"]
    for container in written["spec"]["containers"]:
        assert container["env"].pop() == {"name": "MARKER", "value": "1"}
    return written


def with_finalizer(service):
    """Returns the object that the operator sends when it adds its finalizer: all of it, through its Go types."""
    service = copy.deepcopy(service)
    service["metadata"]["finalizers"] = ["ray.io/rayservice-finalizer"]
    cluster = service["spec"]["rayClusterConfig"]
    for group in cluster["workerGroupSpecs"]:
        group.setdefault("scaleStrategy", {})  # omitempty doesn't leave out a struct
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        group["template"] = _through_go_types(group["template"])
    if "serveService" in service["spec"]:
        service["spec"]["serveService"].setdefault("status", {"loadBalancer": {}})
    return service


def compared_part(cluster):
    """Returns the part of a cluster's spec in which a change makes the operator start a new one."""
    cluster = copy.deepcopy(cluster)
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        group["template"]["spec"].pop("tolerations", None)
        for name in ("replicas", "minReplicas", "maxReplicas"):
            group.pop(name, None)
    return cluster


def _added_container(name, ray, cpu, memory, security):
    amounts = {"cpu": cpu, "memory": memory}
    resources = {"requests": amounts, "limits": amounts}
    return {"name": name, "image": ray["image"], "resources": resources, "securityContext": security}


def build_pods(cluster, cluster_name):
    """Returns a cluster's first pods, with the labels and the containers that the operator adds."""
    pods = []
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        is_head = "groupName" not in group
        for index in range(group.get("replicas", 1) * group.get("numOfHosts", 1)):
            pod = {"apiVersion": "v1", "kind": "Pod"} | copy.deepcopy(group["template"])
            pod["metadata"]["name"] = f"{cluster_name}-{group.get('groupName', 'head')}-{index}"
            pod["metadata"]["labels"] |= {"ray.io/cluster": cluster_name, "ray.io/serve": str(not is_head).lower()}
            pod["spec"]["restartPolicy"] = "Never"
            (ray,) = pod["spec"]["containers"]
            if is_head:
                security = cluster["autoscalerOptions"]["securityContext"]
                pod["spec"]["containers"].append(_added_container("autoscaler", ray, "500m", "512Mi", security))
            else:
                waiter = _added_container("wait-gcs-ready", ray, "200m", "256Mi", ray["securityContext"])
                pod["spec"]["initContainers"] = [waiter | {name: ray[name] for name in ("env", "volumeMounts")}]
            pods.append(pod)
    return pods


def build_serve_service(service, cluster_name):
    """Returns the Service that the operator points at the active cluster."""
    spec = service["spec"]["serveService"]["spec"] | {
        "selector": {"ray.io/cluster": cluster_name, "ray.io/serve": "true"}
    }
    metadata = {"name": f"{service['metadata']['name']}-serve-svc"}
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}
