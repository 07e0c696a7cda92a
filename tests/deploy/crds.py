"""Small CRDs for the custom resources that the chart creates, for a clone that doesn't have the published ones.

Each declares only the fields that the chart uses, so an API server refuses a misspelt field or a wrong type. The
contents of a pod template are not declared: the tests check those by creating the pod in a dry run.
"""

from tests.deploy.tools import ROOT

PUBLISHED_CRDS = ROOT.parent / "shared" / "data" / "kubernetes"

# In these outlines, a dictionary is an object, a list of one item is an array, and a type is a scalar.
_STRING_MAP = "string map"
_ANY_OBJECT = "any object"
_SECRET_KEY = {"name": str, "key": str}
_RAY_GROUP = {"rayStartParams": _STRING_MAP, "template": _ANY_OBJECT}
_WORKER_GROUP = {"groupName": str, "numOfHosts": int, "replicas": int, "minReplicas": int, "maxReplicas": int}
_WORKER_GROUP |= {"scaleStrategy": {}}
_RAY_SERVICE = {
    "upgradeStrategy": {"type": str},
    "rayClusterDeletionDelaySeconds": int,
    "excludeHeadPodFromServeSvc": bool,
    "serveConfigV2": str,
    "serveService": _ANY_OBJECT,
    "rayClusterConfig": {
        "rayVersion": str,
        "authOptions": {"mode": str, "secretName": str},
        "enableInTreeAutoscaling": bool,
        "autoscalerOptions": {
            "version": str,
            "idleTimeoutSeconds": int,
            "securityContext": {"allowPrivilegeEscalation": bool, "capabilities": {"drop": [str]}},
        },
        "gcsFaultToleranceOptions": {
            "redisAddress": str,
            "redisPassword": {"valueFrom": {"secretKeyRef": _SECRET_KEY}},
        },
        "headGroupSpec": _RAY_GROUP,
        "workerGroupSpecs": [_WORKER_GROUP | _RAY_GROUP],
    },
}
_RELABELING = {"action": str, "sourceLabels": [str], "regex": str, "targetLabel": str, "replacement": str}
_POD_MONITOR = {
    "selector": {"matchLabels": _STRING_MAP},
    "podMetricsEndpoints": [
        {"port": str, "path": str, "authorization": {"credentials": _SECRET_KEY}, "relabelings": [_RELABELING]}
    ],
}
_ALERT = {"alert": str, "expr": str, "for": str, "labels": _STRING_MAP, "annotations": _STRING_MAP}
_PROMETHEUS_RULE = {"groups": [{"name": str, "rules": [_ALERT]}]}


def _schema(outline):
    """Expands an outline into an OpenAPI schema."""
    if isinstance(outline, dict):
        return {"type": "object", "properties": {name: _schema(inner) for name, inner in outline.items()}}
    if isinstance(outline, list):
        return {"type": "array", "items": _schema(outline[0])}
    if outline == _STRING_MAP:
        return {"type": "object", "additionalProperties": {"type": "string"}}
    if outline == _ANY_OBJECT:
        return {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {"type": {str: "string", int: "integer", bool: "boolean"}[outline]}


def _crd(group, kind, spec_outline):
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": _schema({"spec": spec_outline})}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"plural": plural, "kind": kind},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


OWN_CRDS = {
    "RayService": _crd("ray.io", "RayService", _RAY_SERVICE),
    "PodMonitor": _crd("monitoring.coreos.com", "PodMonitor", _POD_MONITOR),
    "PrometheusRule": _crd("monitoring.coreos.com", "PrometheusRule", _PROMETHEUS_RULE),
}


def published_crd_file(kind):
    """Returns the file of a kind's published CRD, or None if this machine doesn't have it."""
    spec = OWN_CRDS[kind]["spec"]
    path = PUBLISHED_CRDS / f"{spec['group']}_{spec['names']['plural']}.yaml"
    return path if path.exists() else None


def spec_schema(crd):
    """Returns the schema of `spec` in a CRD's version v1."""
    (version,) = [each for each in crd["spec"]["versions"] if each["name"] == "v1"]
    return version["schema"]["openAPIV3Schema"]["properties"]["spec"]
