"""Checks the rendered chart: what it derives from the values, what it refuses, and what KubeRay expects of it."""

import json
import re

import pytest
import typer
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.serve.schema import ServeDeploySchema

from raydec.cli.main import app
from raydec.cli.options import merge_settings
from raydec.core.setting_spec import setting_specs
from raydec.core.settings import ServeSettings
from tests.deploy.chart import CHART, EVERY_OPTION, KIMI, KIMI_ON_TWO_NODES, PROFILES, HelmError, helm, render
from tests.deploy.kuberay import compared_part
from tests.deploy.tools import run
from tests.programs import need

NODES = ("head", "router", "worker")
SPECIAL_CHARACTERS = [
    'it\'s "$(touch x)" `id` $HOME $$ \\n {{ .Values }} # a: [b, é😀\u2028<&>',
    "{% for m in messages %}\n\t{{ m }}\n---\n  {% endfor %}",
    "--no",
    "1e3",
    "yes",
]


@pytest.fixture(scope="module")
def full():
    """A release with every optional part of the chart turned on."""
    return render(KIMI, **EVERY_OPTION)


@pytest.mark.slow
def test_the_chart_passes_helm_lint():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, profile=KIMI, values=EVERY_OPTION)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "gpus", "hosts", "shared_memory"),
    [
        ({"tp": 4}, 4, 1, "5Gi"),
        ({"tp": 4, "pp": 2}, 8, 1, "9Gi"),
        ({"tp": 4, "pp": 3}, 4, 3, "5Gi"),
        ({"tp": 16}, 8, 2, "9Gi"),
        ({"tp": 8, "pp": 2, "ranks_per_host": 4}, 4, 4, "5Gi"),
        ({"tp": 4, "gpu": {"perNode": 3}}, 2, 2, "3Gi"),
    ],
)
@pytest.mark.parametrize(("min_replicas", "max_replicas"), [(0, 1), (2, 5)])
def test_rays_autoscaler_bounds_match_the_pods_that_the_replicas_need(
    values, gpus, hosts, shared_memory, min_replicas, max_replicas
):
    release = render(KIMI, **values, min_replicas=min_replicas, max_replicas=max_replicas)
    cluster = {"metadata": {"name": "chat", "namespace": "llm"}, "spec": release.cluster}
    node_types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    worker = node_types["worker"]
    router = node_types["router"]
    group = release.groups["worker"]
    assert (release.settings["min_replicas"], release.settings["max_replicas"]) == (min_replicas, max_replicas)
    assert (worker["min_workers"], worker["max_workers"]) == (min_replicas * hosts, max_replicas * hosts)
    assert group["replicas"] * group["numOfHosts"] == max(min_replicas, 1) * hosts
    # With several replicas in multi-host groups, scaling down could take a pod from a replica that stays.
    assert group["numOfHosts"] == (hosts if max_replicas == 1 else 1)
    assert worker["resources"]["GPU"] == release.settings["ranks_per_host"] == gpus
    assert release.container("worker")["resources"]["limits"]["nvidia.com/gpu"] == str(gpus)
    assert release.pods["worker"]["spec"]["volumes"][0]["emptyDir"] == {"medium": "Memory", "sizeLimit": shared_memory}
    assert router["min_workers"] == router["max_workers"] == release.settings["routers"] == 2
    assert router["resources"][release.settings["router_resource"]] == 1
    assert not any(node_types[name]["resources"][each] for name in ("headgroup", "router") for each in ("CPU", "GPU"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"max_replica": 2}, "'max_replica' not allowed"),
        ({"gpu": {"typ": "b200"}}, "'typ' not allowed"),
        ({"gpu": {"type": "b2000"}}, "/gpu/type.*must be one of .*'b200'"),
        ({"verifier": "exact"}, "/verifier.*'coupled', 'rejection'"),
        ({"revision": 1.10}, "/revision.*want null or string"),
        ({"tp": 0}, "/tp.*minimum"),
        ({"model": None}, "model"),
        ({"tp": 3}, "tp 3 doesn't divide this model's heads; sizes that do: 1, 2, 4"),
        ({"pp": 62}, "more than this model's 61 layers"),
        ({"tp": 2}, "595 GB of weights, and a replica of 2 b200 has 360 GB"),
        ({"max_model_len": 1000000}, "1000000 is past the model's 262144"),
        ({"kv_cache_tokens": 4096}, "doesn't fit kv_cache_tokens 4096"),
        ({"ranks_per_host": 3}, r"ranks_per_host \(3\) must divide"),
        ({"tp": 16, "ranks_per_host": 16}, "above a node's GPUs"),
        ({"min_replicas": 3}, r"max_replicas \(2\) is below min_replicas \(3\)"),
        ({"kernels": "cpu"}, "kernels cpu can't be used with gpu.type b200"),
        ({"drafters": "ngram"}, "drafters takes NAME=DRAFTER"),
        ({"drafters": "a=ngram", "drafter": "none"}, "a drafter of none"),
        ({"cors_origins": "https://a.example, b.example"}, 'origins such as https://example.com, not "b.example"'),
        ({"host": "0.0.0.0"}, "host is for a server outside Kubernetes"),
        ({"cache": {"fetch": True, "size": None}}, "needs a volume"),
        ({"cache": {"accessMode": "ReadWriteOnce"}, "max_replicas": 3}, "to one node, and their 12 GPUs"),
        ({"secrets": {"redisPassword": "keys"}}, "needs redis.address"),
        ({"volumes": [{"name": "cache", "emptyDir": {}}]}, "the name cache is taken"),
        ({"volumeMounts": [{"name": "data", "mountPath": "/data"}]}, "there is no volume data"),
        ({"volumeMounts": [{"name": "cache", "mountPath": "/dev/shm"}]}, "the path /dev/shm is taken"),
        ({"router": {"labels": {"app.kubernetes.io/component": "api"}}}, "router.labels can't set"),
        ({"name": "1st"}, "must start with a letter"),
        ({"name": "x" * 34}, "at most 40 characters long"),
        ({"api_key": "hunter2"}, "secrets.apiKey"),
        ({"secrets": {"apiKeys": "keys"}}, "need secrets.apiKey"),
        ({"secrets": {"apiKeys": "keys", "apiKey": "keys"}, "api_keys_file": "/keys"}, "only one"),
        ({"admin_key": "hunter2"}, "secrets.adminKey"),
        ({"learn": "/tmp/learnt", "drafter_mode": "actor"}, "a folder that every pod shares"),
        ({"learn": "/cache/../learnt", "drafter_mode": "actor"}, "a folder that every pod shares"),
        ({"learn": "/cache/learnt", "drafter_mode": "inline"}, "need drafter_mode actor"),
        ({"learn": "/cache/learnt", "drafter_mode": "actor", "depth": 0}, "needs depth auto"),
        ({"env": {"HF_TOKEN": "hunter2"}}, "secrets.hubToken"),
        ({"redis": {"address": "redis://:hunter2@redis:6379"}}, "secrets.redisPassword"),
        ({"tracing": {"endpoint": "https://me:hunter2@collector"}}, "secrets.otlpHeaders"),
    ],
    ids=lambda value: None if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_with_its_cause(values, cause):
    with pytest.raises(HelmError, match=cause) as refusal:
        render(KIMI, **values)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.slow
def test_without_a_profile_only_the_model_is_needed():
    with pytest.raises(HelmError, match="no model was named"):
        render(None)
    assert ServeSettings.from_mapping(render(None, model="/models/mine").settings).model == "/models/mine"


def fetch_job_settings(release):
    """Parses the fetch Job's command line as `raydec fetch` would."""
    program, name, *arguments = release.command("fetch")
    assert program == "raydec"
    flags = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    assert not flags.pop("shards")
    return merge_settings(ServeSettings, flags.pop("config"), flags)


@pytest.mark.parametrize(
    "left_out",
    [
        ("decode_context_parallel", "drafter_tp", "learn", "swap_drafters"),
        ("resident_tokens", "pp", "depth", "drafter_mode"),
    ],
)
def test_every_setting_reaches_the_server_and_the_fetch_job(left_out):
    """Some settings exclude each other, so it takes two releases to set them all."""
    given = {"model": "a/b", "drafters": "b=ngram", "max_replicas": 50, "kernels": "reference", "ranks_per_host": 1}
    given |= {"cors_origins": "*", "previous_deployment": "http://old", "disable_fast_paths": "pdl, wide_tiles"}
    given |= {} if "learn" in left_out else {"learn": "/cache/learnt"}
    set_by_the_chart = {
        "router_resource": "raydec-router",
        "learn_resource": "raydec-trainer" if "learn" in given else None,
    }
    for name, spec in setting_specs(ServeSettings).items():
        if name not in ("host", "port", "address", "api_key", "admin_key", *set_by_the_chart, *given, *left_out):
            number = spec.default + 1 if type(spec.default) is int else min(spec.maximum, 2_000_000)
            non_default = {bool: not spec.default, int: number, str: (spec.choices or ["text"])[-1]}
            given[name] = non_default[spec.value_type]
    release = render(None, **given, cache={"size": "1Gi", "fetch": True}, secrets={"apiKey": "keys"})
    expected = ServeSettings(**given, **set_by_the_chart)
    assert ServeSettings.from_mapping(release.settings) == fetch_job_settings(release) == expected


@pytest.mark.slow
@pytest.mark.parametrize("text", SPECIAL_CHARACTERS, ids=range(len(SPECIAL_CHARACTERS)))
def test_special_characters_survive_yaml_kubernetes_and_shell_quoting(text):
    text_settings = dict.fromkeys(("model", "revision", "drafter", "chat_template", "served_model_name"), text)
    notes = {"annotations": {"note": text}}
    values = text_settings | {
        "env": {"NOTE": text},
        "worker": notes,
        "service": notes,
        "ingress": notes | {"host": "a.b"},
    }
    release = render(**values, cache={"size": "1Gi", "fetch": True})
    assert text_settings.items() <= release.settings.items()
    assert text_settings.items() <= vars(fetch_job_settings(release)).items()
    assert all(release.variables(pod)["NOTE"] == text for pod in (*NODES, "fetch"))
    for each in (release.pods["worker"], release.one("Service"), release.one("Ingress")):
        assert each["metadata"]["annotations"]["note"] == text
    assert json.loads(release.command("test")[-1])["model"] == text

    printed = helm("install", "chat", CHART, "--dry-run=client", "--output=json", profile="cpu-small", values=values)
    curl = re.search(r"curl .*?-d .*", json.loads(printed)["info"]["notes"], re.DOTALL)[0].split("\n\n")[0]
    assert run("sh", "-c", f'curl() {{ printf "%s\\n" "$@"; }}; {curl}').split("\n")[-2] == release.command("test")[-1]


def test_secrets_are_referenced_and_never_rendered(full):
    for pod in NODES:
        for name in ("HF_TOKEN", "RAYDEC_API_KEY", "OTEL_EXPORTER_OTLP_HEADERS"):
            assert full.variables(pod)[name] == ("keys", name)
    assert full.variables("fetch")["HF_TOKEN"] == ("keys", "HF_TOKEN")
    assert full.cluster["authOptions"] == {"mode": "token", "secretName": "keys"}
    assert render().cluster["authOptions"] == {"mode": "token"}
    assert list(full.cluster["gcsFaultToleranceOptions"]["redisPassword"]) == ["valueFrom"]
    assert not full.all("Secret")


def test_only_routers_mount_the_named_keys_and_in_a_way_that_follows_the_secret():
    release = render(secrets={"apiKey": "keys", "apiKeys": "named"})
    for pod in NODES:
        volumes = [each for each in release.pods[pod]["spec"]["volumes"] if "secret" in each]
        assert [each["secret"]["secretName"] for each in volumes] == ["named"] * (pod == "router")
    (mount,) = (each for each in release.container("router")["volumeMounts"] if each["name"] == "api-keys")
    assert "subPath" not in mount
    assert release.settings["api_keys_file"] == mount["mountPath"] + "/keys.yaml"


def test_trainers_get_pods_gpus_and_the_folder_and_no_replica_fits_on_one():
    values = {"learn": "/cache/learnt", "learn_workers": 2, "drafter_mode": "actor", "secrets": {"adminKey": "keys"}}
    release = render(KIMI, **values)
    cluster = {"metadata": {"name": "chat", "namespace": "llm"}, "spec": release.cluster}
    trainers = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]["trainer"]
    assert (trainers["min_workers"], trainers["max_workers"]) == (2, 2)
    assert {name: amount for name, amount in trainers["resources"].items() if amount and name != "memory"} == {
        "GPU": 1,
        release.settings["learn_resource"]: 1,
    }
    assert release.pods["trainer"]["spec"]["nodeSelector"] == release.pods["worker"]["spec"]["nodeSelector"]
    for pod in ("trainer", "worker", "router"):
        assert any("persistentVolumeClaim" in volume for volume in release.pods[pod]["spec"]["volumes"])
        assert release.variables(pod)["RAYDEC_ADMIN_KEY"] == ("keys", "RAYDEC_ADMIN_KEY")
    protected = [each["spec"]["podSelector"]["matchLabels"] for each in release.all("NetworkPolicy")]
    assert {"trainer"} in [release.selected_by(labels) for labels in protected]
    assert "trainer" not in render(KIMI).groups


def test_clients_reach_only_routers_which_hold_no_gpu(full):
    service, ingress = full.one("Service"), full.one("Ingress")
    assert full.selected_by(service["spec"]["selector"]) == {"router"}
    assert "nvidia.com/gpu" not in full.container("router")["resources"]["limits"]
    (port,) = service["spec"]["ports"]
    listening = {"name": port["targetPort"], "containerPort": full.serve_config["http_options"]["port"]}
    assert listening in full.container("router")["ports"]
    backend = ingress["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]
    assert backend == {"name": service["metadata"]["name"], "port": {"name": port["name"]}}
    assert ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-buffering"] == "off"


@pytest.mark.slow
def test_the_network_policy_opens_only_the_api_the_metrics_and_the_operators_port(full):
    clients, scrapers = EVERY_OPTION["networkPolicy"]["apiFrom"], EVERY_OPTION["networkPolicy"]["metricsFrom"]
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kuberay"}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/component": "kuberay-operator"}},
    }
    opened = {}
    for policy in full.all("NetworkPolicy"):
        (pod,) = full.selected_by(policy["spec"]["podSelector"]["matchLabels"])
        within_release, *others = policy["spec"]["ingress"]
        (peer,) = within_release["from"]
        assert list(peer) == ["podSelector"] and full.selected_by(peer["podSelector"]["matchLabels"]) == set(full.pods)
        assert not render(name="other").selected_by(peer["podSelector"]["matchLabels"])
        opened[pod] = {port["port"]: rule["from"] for rule in others for port in rule["ports"]}
    assert opened == {
        "head": {8000: scrapers, 8080: scrapers, 8265: [operator]},
        "router": {8000: clients, 8080: scrapers},
        "worker": {8080: scrapers},
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "kept"),
    [
        ({"min_replicas": 2, "routers": 3}, {"head": 1, "router": 2, "worker": 3}),
        ({"routers": 1}, {"head": 1, "router": 1, "worker": 2}),
        ({"min_replicas": 0, "redis": {"address": "redis:6379"}}, {"router": 1}),
        ({"routers": 1, "disruptionBudget": {"allowOutage": True}}, {"worker": 1}),
    ],
)
def test_one_pod_of_each_group_may_be_evicted_at_a_time_unless_that_stops_the_service(values, kept):
    release = render(KIMI_ON_TWO_NODES, **values)
    budgets = [budget["spec"] for budget in release.all("PodDisruptionBudget")]
    assert {
        release.selected_by(each["selector"]["matchLabels"]).pop(): each["minAvailable"] for each in budgets
    } == kept


@pytest.mark.slow
def test_each_group_passes_on_its_pod_options():
    apart = {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone", "labelSelector": {}}]}
    names = {"priorityClassName": "high", "schedulerName": "volcano", "serviceAccountName": "reader"}
    options = names | {"labels": {"team": "llm"}, "affinity": {"podAntiAffinity": apart}}
    release = render(KIMI, learn="/cache/learnt", drafter_mode="actor", **dict.fromkeys((*NODES, "trainer"), options))
    for group in release.groups:
        pod = release.pods[group]
        assert names.items() <= pod["spec"].items()
        assert pod["metadata"]["labels"]["team"] == "llm"
        assert pod["spec"]["affinity"]["podAntiAffinity"] == apart
        assert ("nodeAffinity" in pod["spec"]["affinity"]) == (group in ("head", "router"))


@pytest.mark.slow
def test_a_new_cluster_asks_the_service_how_many_replicas_to_start():
    assert render(KIMI).settings["previous_deployment"] == "http://chat-raydec.llm.svc:8000/v1"
    assert "previous_deployment" not in render(KIMI, upgrade={"strategy": "InPlace"}).settings


@pytest.mark.slow
def test_every_shutdown_timeout_allows_for_drain_seconds():
    release = render(drain_seconds=900)
    assert release.settings["drain_seconds"] == 900
    for pod in NODES:
        ray_timeout = int(release.variables(pod)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        pre_stop = int(release.container(pod)["lifecycle"]["preStop"]["exec"]["command"][-1])
        assert 900 < ray_timeout < release.pods[pod]["spec"]["terminationGracePeriodSeconds"] - pre_stop
    start = release.container("router")["startupProbe"]
    assert start["periodSeconds"] * start["failureThreshold"] >= 4 * 3600


@pytest.mark.slow
@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_meets_kuberays_expectations(profile):
    release = render(profile, name="x" * 33, upgrade={"strategy": "InPlace"})
    ServeDeploySchema.model_validate(release.serve_config)
    assert len(release.one("RayService")["metadata"]["name"]) <= 47
    ports = {port["name"]: port["containerPort"] for port in release.container("head")["ports"]}
    assert ports == {"gcs-server": 6379, "dashboard": 8265, "serve": 8000, "metrics": 8080}
    for pod in NODES:
        assert {"livenessProbe", "readinessProbe"} <= set(release.container(pod))  # or KubeRay adds its own
        assert not {"command", "args"} & set(release.container(pod))
        assert "restartPolicy" not in release.pods[pod]["spec"]
        assert "app.kubernetes.io/name" not in release.pods[pod]["metadata"]["labels"]
        assert release.pods[pod]["spec"]["automountServiceAccountToken"] == (pod == "head")


def compared_by_kuberay(release):
    """Returns the RayService's name and the part of its cluster in which a change makes KubeRay start a new one."""
    return release.one("RayService")["metadata"]["name"], compared_part(release.cluster)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "updates_in_place"),
    [
        ({"drafter": "a/b"}, True),
        ({"max_replicas": 9}, False),
        ({"head": {"tolerations": [{"operator": "Exists"}]}}, False),
        ({"image": {"tag": "next"}}, False),
        ({"model": "a/b"}, False),  # in place, the old routers would wait for replicas that never come
    ],
)
def test_a_change_either_updates_in_place_or_replaces_the_cluster(change, updates_in_place):
    (name, cluster), (new_name, new_cluster) = (compared_by_kuberay(render(**values)) for values in ({}, change))
    assert name == new_name and cluster != new_cluster
    before, after = (render(**values, upgrade={"strategy": "InPlace"}) for values in ({}, change))
    assert before.spec["upgradeStrategy"] == {"type": "None"}
    assert (before.one("RayService")["metadata"] == after.one("RayService")["metadata"]) == updates_in_place
    assert (before.cluster == after.cluster) == updates_in_place


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "pods"), [("ReadWriteMany", {*NODES, "fetch"}), ("ReadWriteOnce", {"worker", "fetch"})]
)
def test_weights_and_kernels_are_kept_on_the_cache_volume(mode, pods):
    release = render(KIMI, cache={"accessMode": mode, "fetch": True})
    claim = {"claimName": release.one("PersistentVolumeClaim")["metadata"]["name"]}
    volume = {"name": "cache", "persistentVolumeClaim": claim}
    assert {name for name, pod in release.pods.items() if volume in pod["spec"].get("volumes", [])} == pods
    for pod in pods:
        assert {"name": "cache", "mountPath": "/cache"} in release.container(pod)["volumeMounts"]
        assert all(release.variables(pod)[name].startswith("/cache") for name in ("HF_HOME", "TRITON_CACHE_DIR"))
        assert release.variables(pod)["XDG_CACHE_HOME"] == "/cache"
    assert "nvidia.com/gpu" not in release.container("fetch")["resources"]["limits"]
    on_a_gpu_node = release.pods["fetch"]["spec"].get("nodeSelector") == {"nvidia.com/gpu.product": "NVIDIA-B200"}
    assert on_a_gpu_node == (mode == "ReadWriteOnce")


def test_workers_get_their_nodes_and_devices(full):
    spec = full.pods["worker"]["spec"]
    assert spec["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-B200"}
    assert [toleration["key"] for toleration in spec["tolerations"]] == ["nvidia.com/gpu"]
    assert full.container("worker")["resources"]["limits"] == {"memory": "96Gi", "nvidia.com/gpu": "4", "rdma/ib": "1"}
    assert render(KIMI, worker={"nodeSelector": {"a": "b"}}).pods["worker"]["spec"]["nodeSelector"] == {"a": "b"}


@pytest.mark.slow
def test_alerts_and_panels_read_only_this_releases_series(full, tmp_path):
    job = full.one("PodMonitor")["spec"]["podMetricsEndpoints"][0]["relabelings"][-1]["replacement"]
    (group,) = full.one("PrometheusRule")["spec"]["groups"]
    (dashboard,) = map(json.loads, full.one("ConfigMap")["data"].values())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    group["rules"] += [{"record": f"q{i}", "expr": q.replace("$__rate_interval", "1m")} for i, q in enumerate(queries)]
    for rule in group["rules"]:
        assert set(re.findall(r'(?:raydec:\w+|\bup)\b(?:\{job="(.*?)")?', rule["expr"])) == {job}, rule
    (tmp_path / "rules.yaml").write_text(yaml.dump({"groups": [group]}))
    need("promtool")
    run("promtool", "check", "rules", tmp_path / "rules.yaml")
