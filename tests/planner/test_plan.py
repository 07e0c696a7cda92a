"""The predictions and outputs of `raydec plan`."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import yaml

from raydec.core.errors import SetupError
from raydec.core.settings import EngineSettings
from raydec.models.sharding import Shard
from raydec.models.sizes import kv_bytes_per_token, rank_work, weight_bytes
from raydec.planner import probe
from raydec.planner.assumptions import GPUS
from raydec.planner.catalog import CATALOG
from raydec.planner.configs import read_planned_model
from tests.deploy.chart import CHART, Release, helm
from tests.drafters.upstream import TARGET, make_dflash
from tests.models.published_configs import CONFIGS, needs_configs

PUBLISHED_VERIFY_MS_PER_TOKEN = 0.397  # for Kimi on four B200s
# Assumptions under which a step costs only its memory reads and its compute, at the device's peak rates.
NO_OVERHEADS = [
    "kernel_us=0,step_us=0,stream_us=0,row_us=0,draft_call_us=0,bandwidth_efficiency=1,compute_efficiency=1"
]
# The real configs of the catalog's models, in its order.
CATALOG_CONFIGS = ["moonshotai--Kimi-K2.5", "Qwen--Qwen3.5-122B-A10B", "Qwen--Qwen3-235B-A22B", "openai--gpt-oss-120b"]


def real_config(name):
    return CONFIGS / f"{name}_config.json"


def test_kimi_fits_four_b200s_and_not_two(plan, kimi):
    four = plan(kimi, gpu="B200", tp=4)
    two = plan(kimi, tp=2)
    assert four["fits"] is True
    assert (two["fits"], two["tokens_per_second"], two["max_streams"]) == (False, None, 0)
    assert four["weights_gb_per_rank"] == pytest.approx(150, abs=2)
    assert four["verify_ms_per_token"] == pytest.approx(PUBLISHED_VERIFY_MS_PER_TOKEN, rel=0.25)
    assert four["kv_bytes_per_token"] == two["kv_bytes_per_token"] == 61 * (512 + 64) * 2  # MLA's cache isn't sharded
    assert four["basis"] == "predicted"
    assert four.keys() == two.keys()


@pytest.mark.slow
@needs_configs
@pytest.mark.parametrize("name", ["moonshotai--Kimi-K2.5", "nvidia--Kimi-K2.6-NVFP4"])
def test_kimis_real_configs_give_the_same_predictions(plan, name):
    four = plan(real_config(name), tp=4)
    assert four["fits"] is True
    assert plan(real_config(name), tp=2)["fits"] is False
    assert four["weights_gb_per_rank"] == pytest.approx(150, abs=2)
    assert four["verify_ms_per_token"] == pytest.approx(PUBLISHED_VERIFY_MS_PER_TOKEN, rel=0.25)


@needs_configs
@pytest.mark.parametrize(
    ("name", "catalog_spec"), [*zip(CATALOG_CONFIGS, CATALOG.values(), strict=True)], ids=CATALOG_CONFIGS
)
def test_the_catalog_has_the_sizes_of_the_real_configs(name, catalog_spec):
    spec = read_planned_model(EngineSettings(model=str(real_config(name))), 1).spec
    shard = Shard(0, 4)
    assert weight_bytes(catalog_spec, shard) == weight_bytes(spec, shard)
    assert rank_work(catalog_spec, (shard,), 2) == rank_work(spec, (shard,), 2)
    assert catalog_spec.max_position_embeddings == spec.max_position_embeddings


def test_kv_bytes_count_only_full_attention_and_stop_shrinking_at_one_kv_head_per_rank():
    _, hybrid, qwen, sliding = CATALOG.values()
    assert [kv_bytes_per_token(qwen, Shard(0, tp), 2) for tp in (2, 4, 8)] == [94 * 2 * 128 * 2 * n for n in (2, 1, 1)]
    assert kv_bytes_per_token(hybrid, Shard(), 2) == 12 * 2 * 2 * 256 * 2
    assert rank_work(hybrid, (Shard(),), 2).recurrent_bytes == 2 * 36 * 64 * 128 * 128 * 4
    assert kv_bytes_per_token(sliding, Shard(), 2) == 18 * 2 * 8 * 64 * 2


def test_step_time_matches_a_calculation_by_hand(plan, tiny):
    """The model has 2 layers, 8 query and 2 KV heads of size 20, an MLP of 52, a hidden size of 72 and 323 tokens.

    Its matrices and KV cache are bf16, and its norm weights are float32.
    """
    model = tiny("qwen3")
    matrix_parameters = 2 * 72 * (2 * 160 + 2 * 40 + 3 * 52) + 323 * 72
    norm_parameters = 2 * (2 * 72 + 2 * 20) + 72
    cache_bytes = 100 * 2 * 2 * 40 * 2
    overrides = [*NO_OVERHEADS, "memory_gb=4,bandwidth_gb=1,tflops=1000"]
    memory_bound = plan(model, gpu="custom", assume=overrides, tp=1, context=100, drafter="none")
    assert memory_bound["step_ms"] == pytest.approx((2 * matrix_parameters + 4 * norm_parameters + cache_bytes) / 1e6)
    overrides.append("bandwidth_gb=1e9,tflops=0.001")
    compute_bound = plan(model, gpu="custom", assume=overrides, tp=1, context=100, drafter="none")
    flops = 2 * (matrix_parameters + norm_parameters) + 100 * 2 * 4 * 160
    assert compute_bound["step_ms"] == pytest.approx(flops / 1e6)


def test_the_speedup_equals_the_acceptance_length_for_a_dense_model_but_not_for_an_moe(plan, tiny, kimi):
    dense = plan(tiny("qwen3"), drafter="ngram", tp=1, depth=3, acceptance=0.5, assume=NO_OVERHEADS)
    assert dense["acceptance_length"] == 1.875
    assert dense["speedup"] == pytest.approx(1.875, rel=0.01)
    moe = plan(kimi, drafter="ngram", tp=4, assume=NO_OVERHEADS, price=9)
    assert moe["speedup"] < 0.7 * moe["acceptance_length"]
    assert moe["by_batch"][0]["rule_holds_to_depth"] < moe["depth"] < 16
    assert moe["tokens_per_second"] == max(row["tokens_per_second"] for row in moe["by_depth"])
    assert moe["cost_per_million_tokens"] == pytest.approx(4 * 9 / (3600 * moe["tokens_per_second"] / 1e6))


def test_the_best_depth_is_zero_with_no_acceptance_and_the_limit_with_full_acceptance(plan, kimi):
    assert [plan(kimi, tp=4, acceptance=acceptance)["best_depth"] for acceptance in (0, 1)] == [0, 15]


def test_drafts_beat_a_larger_batch_when_reading_the_kv_cache_dominates(plan, kimi):
    rows = plan(kimi, tp=8, drafter="ngram", assume=["memory_gb=2000"])["depth_against_width"]
    break_even = {(row["context"], row["batch"]): row["break_even_acceptance"] for row in rows}
    assert break_even[131072, 32] < 0.5 < 0.9 < break_even[1024, 1]
    load = {"context": 131072, "batch": 32, "depth": 1, "acceptance": break_even[131072, 32]}
    tied = plan(kimi, tp=8, drafter="ngram", assume=["memory_gb=2000"], **load)["same_tokens"][0]
    assert tied["deep"]["tokens_per_second"] == pytest.approx(tied["wide"]["tokens_per_second"])


def test_the_reported_limits_are_exactly_what_fits(plan, kimi):
    limits = plan(kimi, tp=4)
    assert [plan(kimi, tp=4, batch=limits["max_streams"] + more)["fits"] for more in (0, 1)] == [True, False]
    assert plan(kimi, tp=4, max_model_len=limits["max_context"])["max_streams"] == limits["max_streams"]
    too_long = plan(kimi, tp=4, max_model_len=262144)  # the server would refuse to start
    assert too_long["fits"] is False
    assert too_long["short_gb"] > 0
    assert plan(kimi, tp=4, kv_cache_dtype="fp8")["kv_bytes_per_token"] == limits["kv_bytes_per_token"] / 2


@pytest.mark.parametrize(
    ("flags", "tp_pp_fits"),
    [
        ({}, (4, 1, True)),
        ({"batch": 64}, (4, 1, True)),  # two of them take as many GPUs as one at tp 8, and are faster
        ({"batch": 64, "context": 8192}, (8, 1, True)),
        ({"gpu": "h100"}, (8, 2, True)),
        ({"gpu": "h100", "pp": 1}, (8, 1, False)),
        ({"gpu": "RTX 3090"}, (2, 8, False)),
    ],
)
def test_the_recommended_layout(plan, kimi, flags, tp_pp_fits):
    report = plan(kimi, **flags)
    assert (report["tp"], report["pp"], report["fits"]) == tp_pp_fits


def test_a_drafters_config_sets_its_depth_memory_and_time(plan, tiny, tmp_path):
    make_dflash(tmp_path, tiny(**TARGET))
    learned = plan(tiny(**TARGET), tp=1, drafter=tmp_path)
    assert learned["by_depth"][-1]["depth"] == 4  # its draft block has 5 rows
    self_drafting = plan(tiny(), tp=1, drafter=tiny())
    assert self_drafting["drafter_gb"] == self_drafting["weights_gb_per_rank"]
    quantized = plan(tiny(), tp=1, drafter=tiny(), quantize="int8")
    assert quantized["drafter_gb"] == quantized["weights_gb_per_rank"] < self_drafting["drafter_gb"]
    round_trip_ms = 0.3
    draft_ms = [row["draft_ms"] for row in self_drafting["by_depth"]]
    assert draft_ms[3] - round_trip_ms == pytest.approx(3 * (draft_ms[1] - round_trip_ms))  # a pass per token


def test_the_tables_agree_with_the_json(run_command, plan, kimi):
    table = run_command("plan", kimi, price=6)
    values = plan(kimi)
    assert table.startswith("PREDICTED, not measured")
    assert f"Speed: {values['tokens_per_second']:.0f} tokens per second at depth {values['depth']}" in table
    assert all(name in table for name in values["assumptions"])
    assert "It doesn't fit: a device is" in run_command("plan", kimi, tp=2)


def test_the_probe_measures_a_cpu(monkeypatch):
    monkeypatch.setattr(probe, "_WEIGHT_SET_BYTES", 1 << 25)  # one large matrix: quick, though it may fit in a cache
    monkeypatch.setattr(probe, "_REPEATS", 1)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)  # it would outlast this test
    measured = probe.measure_cpu(threads=1)
    assert (measured.name, measured.on_gpu) == ("cpu", False)
    assert measured.tflops > 0


@pytest.mark.slow
def test_gpu_cpu_plans_for_this_machine(tiny):
    command = [sys.executable, "-m", "raydec", "plan", tiny(), "--gpu", "cpu", "--json", "--assume", "row_us=7"]
    report = json.loads(subprocess.check_output(command))
    assert (report["gpu"], report["tp"], report["fits"], report["assumptions"]["row_us"]) == ("cpu", 1, True, 7)
    assert report["kv_bytes_per_token"] == 3 * 2 * 2 * 16 * 4  # in float32


def test_gpu_cpu_refuses_more_than_one_rank(plan, tiny, monkeypatch):
    monkeypatch.setattr(probe, "measure_cpu", lambda threads: replace(GPUS["h100"], on_gpu=False))
    with pytest.raises(SetupError, match="for one rank"):
        plan(tiny(), gpu="cpu", tp=2)


def test_the_helm_chart_accepts_the_planned_values(plan, kimi, tmp_path):
    name = 'yes: "no" # 1e3 é'  # YAML misreads it unless it is quoted
    config = tmp_path / "serve.yaml"
    values = tmp_path / "values.yaml"
    config.write_text(yaml.safe_dump({"served_model_name": name, "api_key": "secret", "host": "0.0.0.0"}))
    report = plan(kimi, gpu="h100", config=config, helm_values=values, context=65536, drafter="block")
    settings = Release(helm("template", "planned", CHART, f"--values={values}")).settings
    assert {key: settings[key] for key in ("tp", "pp", "ranks_per_host", "drafter", "served_model_name")} == {
        "tp": 8,
        "pp": 2,
        "ranks_per_host": 8,
        "drafter": "ngram",
        "served_model_name": name,
    }
    assert (settings["max_running"], settings["max_model_len"]) == (report["max_streams"], report["max_context"])
    assert "secret" not in values.read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"gpu": "v100"}, "--gpu must be b200"),
        ({"gpu": "custom", "assume": "tflops=1"}, "needs --assume memory_gb=N,bandwidth_gb=N"),
        ({"assume": "bandwith_gb=1"}, "did you mean bandwidth_gb"),
        ({"assume": "bandwidth_gb=7,700"}, "bandwidth_gb must be a number"),
        ({"assume": "compute_efficiency=nan"}, "from 0.01 to 1"),
        ({"acceptance": "nan"}, "--acceptance must be from 0 to 1"),
        ({"price": -1}, "--price must be"),
        ({"context": 10**9}, "past the limit of 262144"),
        ({"batch": 65}, "needs --max-running"),
        ({"tp": 3}, "3"),
        ({"html": "/no/such/folder/plan.html"}, "can't write"),
        ({"tp": 2, "helm_values": "/dev/null"}, "the load doesn't fit"),
    ],
)
def test_bad_input_is_refused_with_its_cause(plan, kimi, flags, message):
    with pytest.raises(SetupError, match=message):
        plan(kimi, **flags)


def test_a_config_is_read_under_any_name_and_in_utf16(plan, kimi, tmp_path):
    saved = tmp_path / "Kimi config.txt"
    saved.write_text((kimi / "config.json").read_text(), "utf-16")
    assert plan(saved, tp=4) | {"model": ""} == plan(kimi, tp=4) | {"model": ""}
    saved.write_text("{")
    with pytest.raises(SetupError, match=r"Kimi config\.txt is not valid JSON"):
        plan(saved)


@pytest.mark.slow
@needs_configs
def test_two_small_replicas_are_recommended_where_they_beat_one_large(plan):
    report = plan(real_config("Qwen--Qwen3-235B-A22B-FP8"), gpu="h100", batch=32, context=32768)
    assert (report["tp"], report["pp"], report["replicas"], report["batch"]) == (8, 1, 2, 16)


def test_a_fleets_load_gets_the_fewest_gpus_that_hold_it(plan, run_command, kimi, tmp_path):
    report = plan(kimi, streams=1000, context=32768, helm_values=tmp_path / "values.yaml")
    assert report["gpus"] == min(each["gpus"] for each in report["layouts"] if each["fits"])
    assert (report["replicas"] - 1) * min(report["max_streams"], 64) < 1000 <= report["replicas"] * report["batch"]
    assert yaml.safe_load((tmp_path / "values.yaml").read_text())["min_replicas"] == report["replicas"]
    assert f"1,000 streams need {report['replicas']} replicas" in run_command("plan", kimi, streams=1000, context=32768)
    pinned = plan(kimi, gpu="a100", tp=8, pp=2, streams=100)
    assert (pinned["replicas"], pinned["gpus"], pinned["batch"]) == (2, 32, 50)
    assert plan(kimi, tp=2, streams=100)["fits"] is False
