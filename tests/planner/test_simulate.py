"""The results and outputs of `raydec simulate`."""

import json

import pytest

from raydec.core.errors import SetupError
from raydec.planner.simulator import experiment

BURST = {"bursts": "rate=0.3,peak=12,every=40,length=8,prompt=3000,output=12", "minutes": 0.6, "policy": "off"}


@pytest.fixture
def simulate(run_command, kimi, tmp_path):
    """Runs `raydec simulate --json` for Kimi. Returns its report, with each policy's results also under its name.

    `rows` is a trace, with each request's arrival time, prompt tokens and output tokens.
    """

    def run(rows=None, **flags):
        if rows:
            lines = ["Seconds,ContextTokens,GeneratedTokens", *(",".join(map(str, row)) for row in rows)]
            flags["trace"] = tmp_path / "trace.csv"
            flags["trace"].write_text("\n".join(lines))
        report = json.loads(run_command("simulate", kimi, "--json", **{"tp": 4} | flags))
        return report | {row["policy"]: row for row in report["policies"]}

    return run


@pytest.mark.parametrize("layout", [pytest.param({"tp": 4}, marks=pytest.mark.slow), {"tp": 8, "pp": 2, "gpu": "h100"}])
def test_a_single_request_runs_at_the_speed_that_plan_predicts(simulate, plan, kimi, layout):
    report = simulate([(0, 512, 1500)], acceptance=0.8, policy=["off", 3], price=2, **layout)
    planned = plan(kimi, context=512 + 750, **layout)["by_depth"]
    first_token = plan(kimi, context=512, **layout)["prefill_ms"] / 1000
    assert report["off"]["first_token_seconds"]["p50"] == pytest.approx(first_token)
    assert report["off"]["decode_tokens_per_second"] == pytest.approx(planned[0]["tokens_per_second"], rel=0.001)
    assert report[3]["acceptance_length"] == pytest.approx(planned[3]["acceptance_length"], rel=0.05)
    assert report[3]["decode_tokens_per_second"] == pytest.approx(planned[3]["tokens_per_second"], rel=0.05)
    gpus = layout["tp"] * layout.get("pp", 1)
    assert report["basis"] == "simulated"
    assert report[3]["cost"] == pytest.approx(2 * gpus * report[3]["seconds"] / 3600)


def test_pipeline_stages_overlap(simulate, plan, kimi):
    report = simulate([(0, 16, 200)] * 8, tp=8, pp=2, gpu="h100", policy="off")["off"]
    planned = plan(kimi, tp=8, pp=2, gpu="h100", batch=8, context=116, depth=0)
    assert report["decode_tokens_per_second"] == pytest.approx(planned["stream_tokens_per_second"], rel=0.03)


@pytest.mark.parametrize(
    ("drafter", "acceptance"),
    [
        ("block", "0.05"),
        ("a model", "0.5-0.95"),
        pytest.param("block", "0.5-0.95", marks=pytest.mark.slow),
        pytest.param("a model", "0.05", marks=pytest.mark.slow),
        pytest.param("ngram", "0.05", marks=pytest.mark.slow),
        pytest.param("ngram", "0.5-0.95", marks=pytest.mark.slow),
    ],
)
def test_the_adaptive_gates_speed_is_between_off_and_the_oracle(simulate, tiny, drafter, acceptance):
    rows = [(4 * index, 600, 400) for index in range(4)]
    report = simulate(rows, acceptance=acceptance, drafter=tiny() if drafter == "a model" else drafter)
    off, fixed, auto, oracle = (row["decode_tokens_per_second"] for row in report["policies"])
    # The regret budget lets the gate lose 1.5% on n-gram drafts, 1.5% on a model's, and its initial credit.
    assert 0.96 * off <= auto <= oracle
    assert fixed <= oracle
    if acceptance == "0.05":
        assert fixed < 0.9 * off
    else:
        assert auto > 1.5 * off


def test_recorded_rounds_set_the_acceptance(simulate, tmp_path):
    every_third = [[at, "copied", False, 2, [0.9] * 4] for at in range(1, 300, 3)]
    path = tmp_path / "rounds-a.jsonl"
    path.write_text(json.dumps({"version": 1, "tokens": 301, "rounds": every_third}))
    report = simulate([(0, 10, 301)], rounds=tmp_path, policy=[1, 4, "oracle"])
    assert [row["acceptance_length"] for row in report["policies"]] == [1.5, 3, 3]
    assert report["drafter"] == "ngram"
    path.write_text(path.read_text().replace("copied", "modelled"))
    with pytest.raises(SetupError, match="came from a model"):
        simulate([(0, 10, 301)], rounds=path, drafter="ngram")


def test_a_fleet_scales_from_zero_after_a_cold_start_and_back_to_zero(simulate):
    flags = {"min_replicas": 0, "cold_start": 50, "scale_down_seconds": 20, "policy": "off"}
    report = simulate([(0, 10, 2), (1000, 10, 2)], **flags)["off"]
    assert 50 < report["first_token_seconds"]["p50"] < 51
    assert report["gpu_hours"] * 3600 / 4 == pytest.approx(50 + 50 + 50, abs=2)  # it is held for one cold start


def test_refused_and_too_long_requests_are_counted(simulate):
    report = simulate(
        [(0, 10, 2)] * 9 + [(0, 10**6, 2)], min_replicas=0, max_queue=5, max_wait_seconds=30, policy="off"
    )
    assert (report["off"]["refused"], report["too_long"]) == ({"queue_full": 4, "no_replica": 5}, 1)
    assert (report["off"]["answered"], report["off"]["first_token_seconds"]["p50"]) == (0, None)


def test_a_burst_adds_replicas_which_help_only_if_they_start_in_time(simulate):
    one = simulate(**BURST, max_replicas=1, cold_start=1)["off"]
    quick = simulate(**BURST, max_replicas=8, cold_start=1)["off"]
    slow = simulate(**BURST, max_replicas=8, cold_start=99)["off"]
    assert one["most_replicas"] == 1
    assert quick["most_replicas"] > 1
    assert slow["gpu_hours"] > one["gpu_hours"]
    assert quick["first_token_seconds"]["p90"] < one["first_token_seconds"]["p90"] / 2
    assert slow["first_token_seconds"] == one["first_token_seconds"]


def test_a_stream_that_outlasts_a_drain_finishes_on_another_replica(simulate, tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text("drain_seconds: 1\nscale_down_seconds: 1\nmax_running: 4")
    rows = [(0, 10, 400)] * 4 + [(1.5, 10, 2000)]
    report = simulate(rows, config=config, max_replicas=2, cold_start=0.1, policy="off")["off"]
    assert (report["answered"], report["most_replicas"]) == (5, 2)
    assert report["gpu_hours"] * 3600 / 4 < report["seconds"] + 6  # the second replica didn't wait for the long request


@pytest.mark.slow
def test_goal_finds_the_smallest_replica_range_that_meets_it(simulate):
    def first_token_p99(low, high):
        report = simulate(**BURST, cold_start=2, min_replicas=low, max_replicas=high)
        return report["off"]["first_token_seconds"]["p99"]

    report = simulate(**BURST, cold_start=2, goal=3)
    low = report["min_replicas"]
    high = report["max_replicas"]
    assert report["goal"]["met"] is True
    assert 0 < low <= high
    assert high > 1
    assert report["off"]["first_token_seconds"]["p99"] <= 3
    assert first_token_p99(high - 1, high - 1) > 3
    assert first_token_p99(low - 1, high) > 3
    assert simulate(**BURST, goal=0.01, max_replicas=3)["goal"]["met"] is False


@pytest.mark.slow
def test_worker_processes_give_the_same_results(simulate, monkeypatch):
    in_one_process = simulate([(0, 100, 50), (1, 100, 50)])
    monkeypatch.setattr(experiment, "MIN_REQUESTS_FOR_PROCESSES", 0)
    monkeypatch.setattr(experiment, "usable_cores", lambda: 2)
    assert simulate([(0, 100, 50), (1, 100, 50)]) == in_one_process


def test_the_table_and_the_chart_are_labelled_as_simulated(run_command, kimi, tmp_path):
    table = run_command("simulate", kimi, **BURST, max_queue=2, goal=0.01, max_replicas=1, chart=tmp_path / "chart.svg")
    assert table.startswith("SIMULATED, not measured")
    assert "MISSED even by --max-replicas 1" in table
    assert all(text in (tmp_path / "chart.svg").read_text() for text in ("SIMULATED", "refused, off"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"policy": "best"}, "--policy must be off, auto, oracle or a depth"),
        ({"acceptance": "0.9-0.5"}, "--acceptance must be a probability"),
        ({"acceptance": "0.5", "rounds": "."}, "not both"),
        ({"bursts": "peek=3"}, "did you mean peak"),
        ({"bursts": "length=400"}, "is above every"),
        ({"bursts": "peak=1e9"}, "the limit is 2,000,000"),
        ({"scale": 1e8}, "the limit is 2,000,000"),
        ({"scale": 0}, "no request arrives"),
        ({"minutes": "inf"}, "--minutes must be from"),
        ({"max_replicas": 10**6}, "max_replicas must be from 1 to 1024"),
        ({"tp": 2}, "doesn't fit: a device is"),
        ({"chart": "chart.txt"}, "a chart is a .png"),
    ],
)
def test_bad_input_is_refused_with_its_cause(simulate, flags, message):
    with pytest.raises(SetupError, match=message):
        simulate(**flags)
