"""The profiles fit their hardware, and what is written from them or about them is current."""

import json
from dataclasses import replace

import pytest
import yaml
from typer.testing import CliRunner

from deploy.generate import DEPLOY, generated
from loadtests.full_size import build, spec_of
from raydec.cli.main import app
from raydec.cli.options import merge_settings
from raydec.cluster import ray_environment
from raydec.core.errors import SetupError
from raydec.core.settings import ServeSettings
from raydec.models.sharding import Shard, all_shards, check_layout
from raydec.models.sizes import weight_bytes
from raydec.models.weights.source import locate
from raydec.planner.assumptions import GPUS
from tests.deploy.chart import CHART, GPU_PROFILES, PROFILES, render
from tests.models.test_full_size import CONFIGS, save_laguna_config

MODELS = yaml.safe_load((CHART / "files" / "models.yaml").read_text())


def config_of(model, folder):
    if "Laguna" in model:
        save_laguna_config(folder)
        return folder / "config.json"
    if "SmolLM" in model:
        return locate(model).small_files() / "config.json"
    if not CONFIGS.is_dir():
        pytest.skip("the real configs are not part of the project")
    return CONFIGS / f"{model.replace('/', '--')}_config.json"


def quantized(spec, how):
    return replace(spec, quantization=replace(spec.quantization, on_load=how == "int4"))


def test_the_generated_files_are_current():
    stale = [path.name for path, text in generated().items() if not path.exists() or path.read_text() != text]
    assert not stale, "run ./run python deploy/generate.py"
    assert sorted(path.stem for path in (DEPLOY / "profiles").iterdir()) == PROFILES


@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_runs_the_same_engine_without_kubernetes(profile):
    plain = merge_settings(ServeSettings, DEPLOY / "profiles" / f"{profile}.yaml", {})
    charted = ServeSettings.from_mapping(render(profile).settings)
    differing = {name for name, value in vars(plain).items() if getattr(charted, name) != value}
    assert differing <= {"routers", "router_resource", "ranks_per_host", "threads", "drain_seconds"}
    assert (plain.ranks_per_host or plain.ranks) == charted.ranks_per_host
    assert plain.model in MODELS


@pytest.mark.parametrize("profile", GPU_PROFILES)
def test_a_profile_fits_its_gpus(profile, tmp_path):
    settings = ServeSettings.from_mapping(render(profile).settings)
    gpu = yaml.safe_load((CHART / "profiles" / f"{profile}.yaml").read_text())["gpu"]["type"]
    config = config_of(settings.model, tmp_path)
    drafter = "block" if "DFlash" in settings.drafter else settings.drafter  # the planner's, as its config isn't here

    def plan(batch, context):
        words = [str(config), f"--config={DEPLOY}/profiles/{profile}.yaml", f"--drafter={drafter}", f"--gpu={gpu}"]
        load = [f"--tp={settings.tp}", f"--batch={batch}", f"--context={context}"]
        return json.loads(CliRunner().invoke(app, ["plan", *words, *load, "--json"], catch_exceptions=False).stdout)

    longest, busiest = plan(1, settings.max_model_len), plan(settings.max_running, 2048)
    assert longest["fits"] and busiest["fits"]
    assert busiest["max_context"] == settings.max_model_len  # with every stream's slot reserved
    spec = quantized(spec_of(config), settings.quantize)
    fullest = max(weight_bytes(spec, shard) for shard in all_shards(settings.tp, settings.pp, False))
    assert longest["weights_gb_per_rank"] == pytest.approx(fullest / 1e9)


def test_weights_that_are_quantised_as_they_load_are_counted_as_built_on_the_meta_device(tmp_path):
    """test_full_size has the checkpoints' own formats. Quantising is slow even there, so few experts are kept."""
    spec = quantized(spec_of(config_of("poolside/Laguna-XS-2.1", tmp_path)), "int4")
    layer = replace(spec.layers[1], mlp=replace(spec.layers[1].mlp, count=4, top_k=2))
    spec = replace(spec, layers=(spec.layers[0], layer), vocab_size=64)
    assert build(spec, Shard())[0] == pytest.approx(weight_bytes(spec, Shard()), rel=0.01)


@pytest.mark.parametrize("model", MODELS)
def test_what_the_chart_knows_of_a_model(model, tmp_path):
    spec = spec_of(config_of(model, tmp_path))
    with pytest.raises(SetupError, match=f"sizes that do: {', '.join(map(str, MODELS[model]['tp']))}$"):
        check_layout(spec, 1000, 1, False)
    weights = {how: weight_bytes(quantized(spec, how), Shard()) // 10**9 for how in ("none", "int4")}
    known = MODELS[model]
    assert (known["layers"], known["context"], known["weights"]) == (len(spec.layers), spec.max_positions, weights)


def test_the_chart_and_the_planner_know_the_same_gpus():
    known = yaml.safe_load((CHART / "files" / "gpus.yaml").read_text())
    memory = {name: gpu.memory_gb for name, gpu in GPUS.items()}
    assert {name: gpu.get("memory") for name, gpu in known.items()} == memory | {"other": None}


def test_a_clusters_nodes_are_set_up_as_a_private_ray_is(monkeypatch):
    monkeypatch.setattr(ray_environment.os, "environ", private := {})
    ray_environment.configure_ray(local=True)
    lines = (DEPLOY / "ray.env").read_text().splitlines()[1:]
    nodes = dict(line.split("=") for line in lines)
    monkeypatch.undo()
    assert nodes.items() <= private.items() and nodes.items() <= render().variables("worker").items()
