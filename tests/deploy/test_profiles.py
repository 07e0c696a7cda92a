"""The profiles fit their hardware, and the chart's facts about their models and GPUs match the code's."""

import json
from dataclasses import replace

import pytest
import yaml
from typer.testing import CliRunner

from deploy.generate import DEPLOY
from loadtests.full_size import load_on_meta_device, read_spec_from_config
from raydec.cli.main import app
from raydec.cli.options import merge_settings
from raydec.cluster import ray_environment
from raydec.core.errors import SetupError
from raydec.core.setting_spec import setting_specs
from raydec.core.settings import ServeSettings
from raydec.models.sharding import Shard, all_shards, check_layout
from raydec.models.sizes import weight_bytes
from raydec.models.weights.source import locate_model
from raydec.planner.assumptions import GPUS
from tests.deploy.chart import CHART, GPU_PROFILES, PROFILES, render
from tests.models.published_configs import save_config, save_laguna_config

MODELS = yaml.safe_load((CHART / "files" / "models.yaml").read_text())


def config_of(model, folder):
    """Returns the path of a model's config.json."""
    if "SmolLM" in model:
        return locate_model(model).small_files() / "config.json"
    if "Laguna" in model:
        save_laguna_config(folder)
    else:
        save_config(model, folder)
    return folder / "config.json"


def test_the_plain_profiles_are_exactly_the_charts():
    assert sorted(path.stem for path in (DEPLOY / "profiles").iterdir()) == PROFILES


@pytest.mark.slow
@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_runs_the_same_engine_without_kubernetes(profile):
    plain = merge_settings(ServeSettings, DEPLOY / "profiles" / f"{profile}.yaml", {})
    from_chart = ServeSettings.from_mapping(render(profile).settings)
    differing = {name for name, value in vars(plain).items() if getattr(from_chart, name) != value}
    assert differing <= {
        "routers",
        "router_resource",
        "ranks_per_host",
        "threads",
        "drain_seconds",
        "previous_deployment",
    }
    assert (plain.ranks_per_host or plain.num_ranks) == from_chart.ranks_per_host
    assert plain.model in MODELS


@pytest.mark.slow
@pytest.mark.parametrize("profile", GPU_PROFILES)
def test_a_profile_fits_its_gpus(profile, tmp_path):
    settings = ServeSettings.from_mapping(render(profile).settings)
    gpu = yaml.safe_load((CHART / "profiles" / f"{profile}.yaml").read_text())["gpu"]["type"]
    config = config_of(settings.model, tmp_path)
    # The published DFlash config isn't available, so the planner's assumed block drafter stands in for it.
    drafter = "block" if "DFlash" in settings.drafter else settings.drafter

    def plan(batch, context):
        words = [str(config), f"--config={DEPLOY}/profiles/{profile}.yaml", f"--drafter={drafter}", f"--gpu={gpu}"]
        load = [f"--tp={settings.tp}", f"--batch={batch}", f"--context={context}"]
        return json.loads(CliRunner().invoke(app, ["plan", *words, *load, "--json"], catch_exceptions=False).stdout)

    longest = plan(batch=1, context=settings.max_model_len)
    busiest = plan(batch=settings.max_running, context=2048)
    if profile == "kimi-k2.6-4xb200":
        assert plan(batch=8, context=settings.max_model_len)["fits"]
    assert longest["fits"] and busiest["fits"]
    assert busiest["max_context"] == settings.max_model_len  # even with a state slot for every request
    spec = read_spec_from_config(config).quantized_on_load(settings.quantize)
    largest_shard_bytes = max(weight_bytes(spec, shard) for shard in all_shards(settings.tp, settings.pp, False))
    assert longest["weights_gb_per_rank"] == pytest.approx(largest_shard_bytes / 1e9)


@pytest.mark.slow
def test_the_counted_size_of_int4_weights_matches_a_build_on_the_meta_device(tmp_path):
    """test_full_size covers checkpoints that come quantised. Quantising is slow even here, so this keeps 4 experts."""
    spec = read_spec_from_config(config_of("poolside/Laguna-XS-2.1", tmp_path)).quantized_on_load("int4")
    layer = replace(spec.layers[1], mlp=replace(spec.layers[1].mlp, num_experts=4, top_k=2))
    spec = replace(spec, layers=(spec.layers[0], layer), vocab_size=64)
    assert load_on_meta_device(spec, Shard())[0] == pytest.approx(weight_bytes(spec, Shard()), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_the_charts_model_table_matches_the_models_config(model, tmp_path):
    spec = read_spec_from_config(config_of(model, tmp_path))
    with pytest.raises(SetupError, match=f"sizes that do: {', '.join(map(str, MODELS[model]['tp']))}$"):
        check_layout(spec, 1000, 1, False)
    methods = setting_specs(ServeSettings)["quantize"].choices
    weights = {method: weight_bytes(spec.quantized_on_load(method), Shard()) // 10**9 for method in methods}
    known = MODELS[model]
    assert (known["layers"], known["context"], known["weights"]) == (
        len(spec.layers),
        spec.max_position_embeddings,
        weights,
    )


def test_the_chart_and_the_planner_know_the_same_gpus():
    known = yaml.safe_load((CHART / "files" / "gpus.yaml").read_text())
    memory = {name: gpu.memory_gb for name, gpu in GPUS.items()}
    assert {name: gpu.get("memory") for name, gpu in known.items()} == memory | {"other": None}


def test_cluster_nodes_get_the_same_ray_settings_as_a_private_ray(monkeypatch):
    private = {}
    monkeypatch.setattr(ray_environment.os, "environ", private)
    ray_environment.configure_ray(local=True)
    lines = (DEPLOY / "ray.env").read_text().splitlines()[1:]
    nodes = dict(line.split("=") for line in lines)
    monkeypatch.undo()
    assert nodes.items() <= private.items() and nodes.items() <= render().variables("worker").items()
