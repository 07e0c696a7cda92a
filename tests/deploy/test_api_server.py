"""Installs, upgrades and uninstalls the chart on a real Kubernetes API server.

The server gets the published CRDs where this machine has them, and otherwise those in `tests/deploy/crds.py`.
"""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from loadtests.server import wait_for
from tests.deploy.api_server import api_server
from tests.deploy.chart import CHART, EVERY_OPTION, KIMI, PROFILES, HelmError, Release, helm
from tests.deploy.crds import OWN_CRDS, published_crd_file

KINDS = "rayservices,services,networkpolicies,poddisruptionbudgets,ingresses,podmonitors,prometheusrules,configmaps,pvc"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        for kind, own_crd in OWN_CRDS.items():
            if path := published_crd_file(kind):
                server.kubectl("create", f"--filename={path}")
            else:
                server.kubectl("create", objects=[own_crd])
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}}
        server.kubectl("create", objects=[runtime | {"handler": "nvidia"}])
        wait_for(lambda: server.try_kubectl("get", KINDS).returncode == 0, "the CRDs")
        yield server


class Namespace:
    """A new namespace that admits only pods that meet the `restricted` security standard."""

    count = 0

    def __init__(self, server):
        Namespace.count += 1
        self.server = server
        self.name = f"llm-{Namespace.count}"
        metadata = {"name": self.name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        server.kubectl("create", objects=[{"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}])

    def helm(self, verb, *arguments, **options):
        return helm(
            verb, "chat", *arguments, f"--namespace={self.name}", environment=self.server.environment, **options
        )

    def deploy(self, verb, **options):
        """Runs `helm install` or `helm upgrade`, and returns the release with its hooks."""
        release = json.loads(self.helm(verb, CHART, "--output=json", **options))
        return Release("\n---\n".join([release["manifest"], *(hook["manifest"] for hook in release["hooks"])]))

    def get(self, kinds):
        return self.server.get(kinds, self.name)

    def dry_run_pods(self, release):
        """Asks the server to validate each pod that KubeRay or Helm would create. Returns kubectl's process."""
        pods = [
            {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": name}, "spec": pod["spec"]}
            for name, pod in release.pods.items()
        ]
        return self.server.try_kubectl("create", "--dry-run=server", f"--namespace={self.name}", objects=pods)

    def finish_fetch_job(self, *conditions):
        """Sets the Job's final status, as its controller would. Returns the kinds that existed while it ran."""
        (job,) = wait_for(lambda: self.get("jobs"), "the fetch Job", 30)
        existing = [each["kind"] for each in self.get(KINDS)]
        now = job["metadata"]["creationTimestamp"]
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
    pods = namespace.dry_run_pods(release)
    assert (pods.returncode, pods.stderr) == (0, "")
    namespace.deploy("upgrade", profile=profile, values={"max_replicas": 7})
    (service,) = namespace.get("rayservices")
    assert service["metadata"]["generation"] == 2 and "max_replicas: 7" in service["spec"]["serveConfigV2"]
    namespace.helm("uninstall")
    kept = [] if profile == "cpu-small" else ["PersistentVolumeClaim"]
    assert [each["kind"] for each in namespace.get(KINDS)] == kept


def test_with_every_option_the_weights_are_fetched_before_any_gpu_is_reserved(namespace):
    claims = set()
    for verb, num_services in (("install", 0), ("upgrade", 1)):
        with ThreadPoolExecutor(1) as thread:
            deploying = thread.submit(namespace.deploy, verb, profile=KIMI, values=EVERY_OPTION)
            existing = namespace.finish_fetch_job("SuccessCriteriaMet", "Complete")
        assert (existing.count("RayService"), existing.count("PersistentVolumeClaim")) == (num_services, 1)
        (claim,) = namespace.get("pvc")
        claims.add((claim["metadata"]["uid"], claim["metadata"].get("deletionTimestamp")))
        assert len({each["kind"] for each in namespace.get(KINDS)}) == len(KINDS.split(","))
    pods = namespace.dry_run_pods(deploying.result())
    assert (pods.returncode, pods.stderr) == (0, "")
    namespace.helm("uninstall")
    (claim,) = namespace.get(KINDS)
    assert claims == {(claim["metadata"]["uid"], None)} and "deletionTimestamp" not in claim["metadata"]


def test_a_failed_fetch_stops_the_install_and_keeps_the_cache_volume(namespace):
    with ThreadPoolExecutor(1) as thread:
        deploying = thread.submit(namespace.deploy, "install", profile=KIMI, values={"cache": {"fetch": True}})
        namespace.finish_fetch_job("FailureTarget", "Failed")
    with pytest.raises(HelmError, match="fetch"):
        deploying.result()
    (claim,) = namespace.get(KINDS)
    assert claim["kind"] == "PersistentVolumeClaim" and "deletionTimestamp" not in claim["metadata"]
    assert namespace.get("jobs")  # kept, so that its log can be read


def test_an_in_place_upgrade_replaces_the_rayservice_only_if_the_pods_change(namespace):
    identities = []
    for verb, values in (("install", {}), ("upgrade", {"max_depth": 4}), ("upgrade", {"image": {"tag": "next"}})):
        namespace.deploy(verb, profile=KIMI, values=values | {"upgrade": {"strategy": "InPlace"}})
        (service,) = namespace.get("rayservices")
        identities.append(service["metadata"]["uid"])
    assert identities[0] == identities[1] != identities[2]


def test_the_server_refuses_a_misspelt_field_and_a_root_pod(namespace, tmp_path):
    template = shutil.copytree(CHART, tmp_path / "raydec") / "templates" / "_ray_cluster.tpl"
    template.write_text(template.read_text().replace("numOfHosts", "numOfHost"))
    with pytest.raises(HelmError, match="numOfHost: field not declared"):
        namespace.helm("install", tmp_path / "raydec", profile=KIMI)
    release = Release(namespace.helm("template", CHART, profile=KIMI))
    release.pods["worker"]["spec"]["securityContext"]["runAsUser"] = 0
    assert "runAsUser=0" in namespace.dry_run_pods(release).stderr
