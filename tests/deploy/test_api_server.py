"""Installs, upgrades and uninstalls the chart on a real Kubernetes API server.

The server gets the published CRDs where this machine has them, and otherwise those in `tests/deploy/crds.py`.
"""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from loadtests.server import wait_for
from tests.deploy.api_server import api_server, scheduler_and_controllers
from tests.deploy.chart import CHART, EVERY_OPTION, KIMI, KIMI_ON_TWO_NODES, PROFILES, HelmError, Release, helm
from tests.deploy.crds import OWN_CRDS, published_crd_file
from tests.deploy.kuberay import build_pods, build_serve_service, compared_part, with_finalizer
from tests.deploy.nodes import Nodes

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
        pods = build_pods(release.cluster, "any") + [
            {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": name}, "spec": pod["spec"]}
            for name, pod in release.pods.items()
            if name not in release.groups
        ]
        return self.server.try_kubectl("create", "--dry-run=server", f"--namespace={self.name}", objects=pods)

    def add_finalizer(self):
        """Writes the RayService as the operator does. Returns it."""
        (service,) = self.get("rayservices")
        self.server.kubectl("replace", "--field-manager=kuberay-operator", objects=[with_finalizer(service)])
        return self.get("rayservices")[0]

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


# Values that the operator would write in another form than they are given in.
LOOSELY_WRITTEN = {
    "head": {"cpu": 0.5, "memory": "1.5Gi", "tolerations": [{"key": "a", "operator": "Exists", "value": ""}]},
    "router": {
        "cpu": "2000m",
        "memory": "4096Mi",
        "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": []}},
    },
    "worker": {"memory": "1000G", "rdma": {"rdma/ib": 1000}, "nodeSelector": {"spot": ""}},
    "env": {"EMPTY": ""},
    "volumes": [{"name": "scratch", "emptyDir": {"sizeLimit": "0.5Gi", "medium": ""}}],
    "volumeMounts": [{"name": "scratch", "mountPath": "/scratch", "readOnly": False}],
    "learn": "/cache/learnt",
    "drafter_mode": "actor",
}


@pytest.mark.parametrize("program", ["helm", "helm3"])
def test_it_upgrades_and_rolls_back_between_the_operators_writes(namespace, program):
    options = {"profile": KIMI, "program": program}
    namespace.deploy("install", values=LOOSELY_WRITTEN, **options)
    (installed,) = namespace.get("rayservices")
    assert namespace.add_finalizer()["spec"] == installed["spec"]
    namespace.deploy(
        "upgrade", values=LOOSELY_WRITTEN | {"router": {"tolerations": [{"operator": "Exists"}]}}, **options
    )
    clusters = [each["spec"]["rayClusterConfig"] for each in (installed, namespace.add_finalizer())]
    assert compared_part(clusters[0]) != compared_part(clusters[1])
    namespace.helm("rollback", program=program)
    assert namespace.add_finalizer()["spec"] == installed["spec"]


def test_a_release_whose_form_the_operator_has_changed_needs_force_conflicts_once(namespace, tmp_path):
    template = shutil.copytree(CHART, tmp_path / "raydec") / "templates" / "_ray_cluster.tpl"
    template.write_text(template.read_text().replace("scaleStrategy: {}", ""))
    namespace.helm("install", tmp_path / "raydec", profile=KIMI)
    namespace.add_finalizer()
    with pytest.raises(HelmError, match=r"conflict.*kuberay-operator"):
        namespace.deploy("upgrade", profile=KIMI, values={"max_depth": 3})
    namespace.helm("upgrade", CHART, "--force-conflicts", profile=KIMI, values={"max_depth": 3})
    namespace.add_finalizer()
    assert namespace.deploy("upgrade", profile=KIMI, values={"max_depth": 4}).settings["max_depth"] == 4


@pytest.fixture(scope="module")
def nodes(server):
    with scheduler_and_controllers(server):
        yield Nodes(server)


@pytest.fixture
def start_cluster(namespace, nodes):
    """Returns a function that creates a release's pods, waits until they are placed, and returns each one's node."""

    def start(release, name):
        return nodes.run(namespace.name, build_pods(release.cluster, name))

    yield start
    nodes.clear(namespace.name)


@pytest.mark.parametrize("profile", PROFILES)
def test_the_scheduler_puts_workers_on_their_gpus_and_nothing_else_there(namespace, start_cluster, profile):
    release = Release(namespace.helm("template", CHART, profile=profile, values={"cache": {"size": None}}))
    gpu_type = release_gpu_type(profile)
    placed = start_cluster(release, "a")
    assert {node.rpartition("-")[0] for pod, node in placed.items() if "worker" in pod} == {gpu_type}
    assert {node.rpartition("-")[0] for pod, node in placed.items() if "worker" not in pod} == {"none"}
    routers = [node for pod, node in placed.items() if "router" in pod]
    assert len(set(routers)) == len(routers)


def release_gpu_type(profile):
    return yaml.safe_load((CHART / "profiles" / f"{profile}.yaml").read_text()).get("gpu", {}).get("type", "none")


def test_budgets_hold_and_a_node_is_drained_by_moving_the_cluster(namespace, nodes, start_cluster):
    release = namespace.deploy("install", profile=KIMI_ON_TWO_NODES, values={"cache": {"size": None}})
    old = start_cluster(release, "old")
    nodes.wait_for_budgets(namespace.name, {"head": 0, "router": 1, "worker": 0})
    evicted = [nodes.evict(namespace.name, f"old-{pod}") for pod in ("head-0", "worker-1", "router-0", "router-1")]
    assert evicted == [False, False, True, False]

    node = old["old-worker-1"]
    namespace.server.kubectl("cordon", node)
    assert node not in start_cluster(release, "new").values()
    nodes.wait_for_budgets(namespace.name, {"head": 1, "router": 2, "worker": 2})
    assert nodes.evict(namespace.name, "old-worker-1")

    (service,) = namespace.get("rayservices")
    namespace.server.kubectl("create", f"--namespace={namespace.name}", objects=[build_serve_service(service, "new")])
    new_routers = {"new-router-0", "new-router-1"}
    wait_for(lambda: nodes.endpoints(namespace.name, "chat-raydec-serve-svc") == new_routers, "KubeRay's Service", 30)
    namespace.server.kubectl("delete", "pod", "old-router-1", "--wait=false", f"--namespace={namespace.name}")
    wait_for(lambda: nodes.endpoints(namespace.name, "chat-raydec") == new_routers, "the chart's Service", 30)


def test_with_two_replicas_one_worker_at_a_time_is_drained(namespace, nodes, start_cluster):
    release = namespace.deploy(
        "install",
        profile="gpt-oss-120b-h100",
        values={"min_replicas": 2, "cache": {"size": None}, "gpu": {"type": "rtx3090"}, "model": "a/b"},
    )
    placed = start_cluster(release, "a")
    nodes.wait_for_budgets(namespace.name, {"head": 0, "router": 1, "worker": 1})
    drain = "drain", "--force", "--delete-emptydir-data", "--grace-period=0", "--timeout=1s"
    namespace.server.kubectl(*drain[:-1], "--timeout=30s", placed["a-worker-0"])
    assert "disruption budget" in namespace.server.try_kubectl(*drain, placed["a-worker-1"]).stderr
