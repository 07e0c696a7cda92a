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
from raydec.planner.assumptions import GPUS
from raydec.planner.catalog import CATALOG
from raydec.planner.configs import read_subject
from tests.deploy.chart import CHART, Release, helm
from tests.drafters.makers import TARGET, make_dflash
from tests.models.test_full_size import CONFIGS, needs_configs

PUBLISHED_TAX_MS = 0.397
FREE = ["kernel_us=0,step_us=0,stream_us=0,row_us=0,draft_call_us=0,bandwidth_efficiency=1,compute_efficiency=1"]
REAL = ["moonshotai--Kimi-K2.5", "Qwen--Qwen3.5-122B-A10B", "Qwen--Qwen3-235B-A22B", "openai--gpt-oss-120b"]


def real(name):
    return CONFIGS / f"{name}_config.json"


def test_kimi_fits_four_b200s_and_not_two(plan, kimi):
    four, two = plan(kimi, gpu="B200", tp=4), plan(kimi, tp=2)
    assert (four["fits"], two["fits"], two["tokens_per_second"], two["max_streams"]) == (True, False, None, 0)
    assert four["weights_gb_per_rank"] == pytest.approx(150, abs=2)
    assert four["verify_ms_per_token"] == pytest.approx(PUBLISHED_TAX_MS, rel=0.25)
    assert four["kv_bytes_per_token"] == two["kv_bytes_per_token"] == 61 * (512 + 64) * 2  # a latent is never split
    assert (four["basis"], four.keys()) == ("predicted", two.keys())


@needs_configs
@pytest.mark.parametrize("name", ["moonshotai--Kimi-K2.5", "nvidia--Kimi-K2.6-NVFP4"])
def test_kimis_real_configs(plan, name):
    four = plan(real(name), tp=4)
    assert (four["fits"], plan(real(name), tp=2)["fits"]) == (True, False)
    assert four["weights_gb_per_rank"] == pytest.approx(150, abs=2)
    assert four["verify_ms_per_token"] == pytest.approx(PUBLISHED_TAX_MS, rel=0.25)


@needs_configs
@pytest.mark.parametrize(("name", "listed"), [*zip(REAL, CATALOG.values(), strict=True)], ids=REAL)
def test_the_catalog_counts_as_the_real_configs_do(name, listed):
    spec, shard = read_subject(EngineSettings(model=str(real(name))), 1).spec, Shard(0, 4)
    assert weight_bytes(listed, shard) == weight_bytes(spec, shard)
    assert rank_work(listed, (shard,), 2) == rank_work(spec, (shard,), 2)
    assert listed.max_positions == spec.max_positions


def test_only_full_attention_grows_and_heads_are_replicated_past_their_count():
    _, hybrid, qwen, sliding = CATALOG.values()
    assert [kv_bytes_per_token(qwen, Shard(0, tp), 2) for tp in (2, 4, 8)] == [94 * 2 * 128 * 2 * n for n in (2, 1, 1)]
    assert kv_bytes_per_token(hybrid, Shard(), 2) == 12 * 2 * 2 * 256 * 2
    assert rank_work(hybrid, (Shard(),), 2).recurrent_bytes == 2 * 36 * 64 * 128 * 128 * 4
    assert kv_bytes_per_token(sliding, Shard(), 2) == 18 * 2 * 8 * 64 * 2


def test_a_step_by_hand(plan, tiny):
    """Two layers of 8 query and 2 KV heads of 20, an MLP of 52, a width of 72 and 323 words, in bf16 but for norms."""
    model, matrices = tiny("qwen3"), 2 * 72 * (2 * 160 + 2 * 40 + 3 * 52) + 323 * 72
    norms, cache = 2 * (2 * 72 + 2 * 20) + 72, 100 * 2 * 2 * 40 * 2
    figures = [*FREE, "memory_gb=4,bandwidth_gb=1,tflops=1000"]
    reading = plan(model, gpu="custom", assume=figures, tp=1, context=100, drafter="none")
    assert reading["step_ms"] == pytest.approx((2 * matrices + 4 * norms + cache) / 1e6)
    figures.append("bandwidth_gb=1e9,tflops=0.001")
    computing = plan(model, gpu="custom", assume=figures, tp=1, context=100, drafter="none")
    assert computing["step_ms"] == pytest.approx((2 * (matrices + norms) + 100 * 2 * 4 * 160) / 1e6)


def test_the_simple_rule_holds_for_a_dense_model_and_fails_for_experts(plan, tiny, kimi):
    dense = plan(tiny("qwen3"), drafter="ngram", tp=1, depth=3, acceptance=0.5, assume=FREE)
    assert dense["acceptance_length"] == 1.875
    assert dense["speedup"] == pytest.approx(1.875, rel=0.01)
    sparse = plan(kimi, drafter="ngram", tp=4, assume=FREE, price=9)
    assert sparse["speedup"] < 0.7 * sparse["acceptance_length"]
    assert sparse["by_batch"][0]["rule_holds_to_depth"] < sparse["depth"] < 16
    assert sparse["tokens_per_second"] == max(row["tokens_per_second"] for row in sparse["by_depth"])
    assert sparse["cost_per_million_tokens"] == pytest.approx(4 * 9 / (3600 * sparse["tokens_per_second"] / 1e6))


def test_hopeless_drafts_are_left_out(plan, kimi):
    assert [plan(kimi, tp=4, acceptance=chance)["best_depth"] for chance in (0, 1)] == [0, 15]


def test_depth_beats_width_where_the_cache_is_most_of_a_step(plan, kimi):
    rows = plan(kimi, tp=8, drafter="ngram", assume=["memory_gb=2000"])["depth_against_width"]
    least = {(row["context"], row["batch"]): row["break_even_acceptance"] for row in rows}
    assert least[131072, 32] < 0.5 < 0.9 < least[1024, 1]
    tied = plan(kimi, tp=8, drafter="ngram", assume=["memory_gb=2000"], context=131072, batch=32, depth=1,
                acceptance=least[131072, 32])["same_tokens"][0]  # fmt: skip
    assert tied["deep"]["tokens_per_second"] == pytest.approx(tied["wide"]["tokens_per_second"])


def test_what_fits_is_exact(plan, kimi):
    most = plan(kimi, tp=4)
    assert [plan(kimi, tp=4, batch=most["max_streams"] + more)["fits"] for more in (0, 1)] == [True, False]
    assert plan(kimi, tp=4, max_model_len=most["max_context"])["max_streams"] == most["max_streams"]
    too_long = plan(kimi, tp=4, max_model_len=262144)  # the server would refuse to start
    assert (too_long["fits"], too_long["short_gb"] > 0) == (False, True)
    assert plan(kimi, tp=4, kv_cache_dtype="fp8")["kv_bytes_per_token"] == most["kv_bytes_per_token"] / 2


@pytest.mark.parametrize(
    ("flags", "layout"),
    [({}, (4, 1, True)), ({"batch": 64}, (8, 1, True)), ({"gpu": "h100"}, (8, 2, True)),
     ({"gpu": "h100", "pp": 1}, (8, 1, False)), ({"gpu": "RTX 3090"}, (2, 8, False))],
)  # fmt: skip
def test_the_layout_that_is_recommended(plan, kimi, flags, layout):
    found = plan(kimi, **flags)
    assert (found["tp"], found["pp"], found["fits"]) == layout


def test_a_real_drafters_config_is_counted(plan, tiny, tmp_path):
    make_dflash(tmp_path, tiny(**TARGET))
    learned, model = plan(tiny(**TARGET), tp=1, drafter=tmp_path), plan(tiny(), tp=1, drafter=tiny())
    assert learned["by_depth"][-1]["depth"] == 4  # its block is 5
    assert model["drafter_gb"] == model["weights_gb_per_rank"]
    call, one, three = 0.3, model["by_depth"][1]["draft_ms"], model["by_depth"][3]["draft_ms"]
    assert three - call == pytest.approx(3 * (one - call))


def test_the_table_says_what_the_json_does(printed, plan, kimi):
    table, values = printed("plan", kimi, price=6), plan(kimi)
    assert table.startswith("PREDICTED, not measured")
    assert f"Speed: {values['tokens_per_second']:.0f} tokens a second at depth {values['depth']}" in table
    assert all(name in table for name in values["assumptions"])
    assert "It doesn't fit: a device is" in printed("plan", kimi, tp=2)


def test_this_machine_is_measured(tiny):
    command = [sys.executable, "-m", "raydec", "plan", tiny(), "--gpu", "cpu", "--json", "--assume", "row_us=7"]
    found = json.loads(subprocess.check_output(command))
    assert (found["gpu"], found["tp"], found["fits"], found["assumptions"]["row_us"]) == ("cpu", 1, True, 7)
    assert found["kv_bytes_per_token"] == 3 * 2 * 2 * 16 * 4  # in float32


def test_ranks_that_would_share_this_machine_are_refused(plan, tiny, monkeypatch):
    monkeypatch.setattr("raydec.planner.probe.measure_cpu", lambda threads: replace(GPUS["h100"], on_gpu=False))
    with pytest.raises(SetupError, match="for one rank"):
        plan(tiny(), gpu="cpu", tp=2)


def test_the_chart_takes_the_helm_values(plan, kimi, tmp_path):
    name, config, values = 'yes: "no" # 1e3 é', tmp_path / "serve.yaml", tmp_path / "values.yaml"
    config.write_text(yaml.safe_dump({"served_model_name": name, "api_key": "secret", "host": "0.0.0.0"}))
    found = plan(kimi, gpu="h100", config=config, helm_values=values, context=65536, drafter="block")
    settings = Release(helm("template", "planned", CHART, f"--values={values}")).settings
    assert {key: settings[key] for key in ("tp", "pp", "ranks_per_host", "drafter", "served_model_name")} == {
        "tp": 8, "pp": 2, "ranks_per_host": 8, "drafter": "ngram", "served_model_name": name,
    }  # fmt: skip
    assert (settings["max_running"], settings["max_model_len"]) == (found["max_streams"], found["max_context"])
    assert "secret" not in values.read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"gpu": "a100"}, "--gpu must be b200"),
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
def test_bad_input(plan, kimi, flags, words):
    with pytest.raises(SetupError, match=words):
        plan(kimi, **flags)


def test_a_config_under_any_name_as_windows_saves_it(plan, kimi, tmp_path):
    (saved := tmp_path / "Kimi config.txt").write_text((kimi / "config.json").read_text(), "utf-16")
    assert plan(saved, tp=4) | {"model": ""} == plan(kimi, tp=4) | {"model": ""}
    saved.write_text("{")
    with pytest.raises(SetupError, match=r"Kimi config\.txt is not valid JSON"):
        plan(saved)
