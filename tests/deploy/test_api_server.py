"""The chart against a real API server that has KubeRay's CRD."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from loadtests.server import wait_for
from tests.deploy.api_server import api_server
from tests.deploy.chart import CHART, EVERY_OPTION, KIMI, PROFILES, Refused, Release, helm
from tests.deploy.tools import ROOT

CRDS = ROOT.parent / "shared" / "data" / "kubernetes"
KINDS = "rayservices,services,networkpolicies,poddisruptionbudgets,ingresses,podmonitors,prometheusrules,configmaps,pvc"
# Its real CRD isn't at hand, so promtool checks the rules instead, in test_chart.
ANY_RULES = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "prometheusrules.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"plural": "prometheusrules", "kind": "PrometheusRule"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}
pytestmark = pytest.mark.skipif(not CRDS.is_dir(), reason="KubeRay's CRD is not part of the project")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        server.kubectl("create", f"--filename={CRDS}")
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}}
        server.kubectl("create", objects=[ANY_RULES, runtime | {"handler": "nvidia"}])
        wait_for(lambda: server.attempt("get", KINDS).returncode == 0, "the CRDs")
        yield server


class Namespace:
    """One that admits only pods that meet the restricted security standard."""

    count = 0

    def __init__(self, server):
        Namespace.count += 1
        self.server, self.name = server, f"llm-{Namespace.count}"
        metadata = {"name": self.name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        server.kubectl("create", objects=[{"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}])

    def helm(self, verb, *words, **options):
        return helm(verb, "chat", *words, f"--namespace={self.name}", environment=self.server.environment, **options)

    def deploy(self, verb, **options):
        release = json.loads(self.helm(verb, CHART, "--output=json", **options))
        return Release("\n---\n".join([release["manifest"], *(hook["manifest"] for hook in release["hooks"])]))

    def get(self, kinds):
        return self.server.get(kinds, self.name)

    def try_pods(self, release):
        pods = [
            {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": name}, "spec": pod["spec"]}
            for name, pod in release.pods.items()
        ]
        return self.server.attempt("create", "--dry-run=server", f"--namespace={self.name}", objects=pods)

    def end_the_job(self, *conditions):
        """As its controller would. Returns what else existed while it ran."""
        (job,) = wait_for(lambda: self.get("jobs"), "the fetch Job", 30)
        existing, now = [each["kind"] for each in self.get(KINDS)], job["metadata"]["creationTimestamp"]
        status = {"startTime": now, "conditions": [{"type": name, "status": "True"} for name in conditions]}
        status |= {"completionTime": now, "succeeded": 1} if "Complete" in conditions else {"failed": 1}
        patch = "--subresource=status", "--type=merge", f"--patch={json.dumps({'status': status})}"
        self.server.kubectl("patch", "job", job["metadata"]["name"], f"--namespace={self.name}", *patch)
        return existing


@pytest.fixture
def namespace(server):
    return Namespace(server)


@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_installs_upgrades_and_uninstalls(namespace, profile):
    release = namespace.deploy("install", profile=profile)
    pods = namespace.try_pods(release)
    assert (pods.returncode, pods.stderr) == (0, "")
    namespace.deploy("upgrade", profile=profile, values={"max_replicas": 7})
    (service,) = namespace.get("rayservices")
    assert service["metadata"]["generation"] == 2 and "max_replicas: 7" in service["spec"]["serveConfigV2"]
    namespace.helm("uninstall")
    assert [each["kind"] for each in namespace.get(KINDS)] == ["PersistentVolumeClaim"] * (profile != "cpu-small")


def test_with_every_option_the_weights_are_fetched_before_any_gpu_is_held(namespace):
    claims = set()
    for verb, before in (("install", 0), ("upgrade", 1)):
        with ThreadPoolExecutor(1) as thread:
            deploying = thread.submit(namespace.deploy, verb, profile=KIMI, values=EVERY_OPTION)
            existing = namespace.end_the_job("SuccessCriteriaMet", "Complete")
        assert (existing.count("RayService"), existing.count("PersistentVolumeClaim")) == (before, 1)
        (claim,) = namespace.get("pvc")
        claims.add((claim["metadata"]["uid"], claim["metadata"].get("deletionTimestamp")))
        assert len({each["kind"] for each in namespace.get(KINDS)}) == len(KINDS.split(","))
    pods = namespace.try_pods(deploying.result())
    assert (pods.returncode, pods.stderr) == (0, "")
    namespace.helm("uninstall")
    (claim,) = namespace.get(KINDS)
    assert claims == {(claim["metadata"]["uid"], None)} and "deletionTimestamp" not in claim["metadata"]


def test_a_failed_fetch_stops_the_install_and_keeps_what_it_got(namespace):
    with ThreadPoolExecutor(1) as thread:
        deploying = thread.submit(namespace.deploy, "install", profile=KIMI, values={"cache": {"fetch": True}})
        namespace.end_the_job("FailureTarget", "Failed")
    with pytest.raises(Refused, match="fetch"):
        deploying.result()
    (claim,) = namespace.get(KINDS)
    assert claim["kind"] == "PersistentVolumeClaim" and "deletionTimestamp" not in claim["metadata"]
    assert namespace.get("jobs")  # for its log


def test_in_place_only_other_pods_replace_the_rayservice(namespace):
    identities = []
    for verb, values in (("install", {}), ("upgrade", {"max_depth": 4}), ("upgrade", {"image": {"tag": "next"}})):
        namespace.deploy(verb, profile=KIMI, values=values | {"upgrade": {"strategy": "InPlace"}})
        (service,) = namespace.get("rayservices")
        identities.append(service["metadata"]["uid"])
    assert identities[0] == identities[1] != identities[2]


def test_these_checks_catch_a_misspelt_field_and_a_root_pod(namespace, tmp_path):
    template = shutil.copytree(CHART, tmp_path / "raydec") / "templates" / "_ray_cluster.tpl"
    template.write_text(template.read_text().replace("numOfHosts", "numOfHost"))
    with pytest.raises(Refused, match="numOfHost: field not declared"):
        namespace.helm("install", tmp_path / "raydec", profile=KIMI)
    release = Release(namespace.helm("template", CHART, profile=KIMI))
    release.pods["worker"]["spec"]["securityContext"]["runAsUser"] = 0
    assert "runAsUser=0" in namespace.try_pods(release).stderr
