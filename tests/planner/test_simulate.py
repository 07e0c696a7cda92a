import json

import pytest

from raydec.core.errors import SetupError
from raydec.planner.simulator import study

BURST = {"bursts": "rate=0.3,peak=12,every=40,length=8,prompt=3000,output=12", "minutes": 0.6, "policy": "off"}


@pytest.fixture
def simulate(printed, kimi, tmp_path):
    """`rows` are each request's seconds, prompt tokens and answer tokens."""

    def run(rows=None, **flags):
        if rows:
            lines = ["Seconds,ContextTokens,GeneratedTokens", *(",".join(map(str, row)) for row in rows)]
            flags["trace"] = tmp_path / "trace.csv"
            flags["trace"].write_text("\n".join(lines))
        report = json.loads(printed("simulate", kimi, "--json", **{"tp": 4} | flags))
        return report | {row["policy"]: row for row in report["policies"]}

    return run


@pytest.mark.parametrize("layout", [{"tp": 4}, {"tp": 8, "pp": 2, "gpu": "h100"}])
def test_one_request_takes_what_the_plan_says(simulate, plan, kimi, layout):
    found = simulate([(0, 512, 1500)], acceptance=0.8, policy=["off", 3], price=2, **layout)
    planned = plan(kimi, context=512 + 750, **layout)["by_depth"]
    first_token = plan(kimi, context=512, **layout)["prefill_ms"] / 1000
    assert found["off"]["first_token_seconds"]["p50"] == pytest.approx(first_token)
    assert found["off"]["decode_tokens_per_second"] == pytest.approx(planned[0]["tokens_per_second"], rel=0.001)
    assert found[3]["acceptance_length"] == pytest.approx(planned[3]["acceptance_length"], rel=0.05)
    assert found[3]["decode_tokens_per_second"] == pytest.approx(planned[3]["tokens_per_second"], rel=0.05)
    gpus = layout["tp"] * layout.get("pp", 1)
    assert (found["basis"], found[3]["cost"]) == ("simulated", pytest.approx(2 * gpus * found[3]["seconds"] / 3600))


def test_stages_overlap(simulate, plan, kimi):
    found = simulate([(0, 16, 200)] * 8, tp=8, pp=2, gpu="h100", policy="off")["off"]
    planned = plan(kimi, tp=8, pp=2, gpu="h100", batch=8, context=116, depth=0)
    assert found["decode_tokens_per_second"] == pytest.approx(planned["stream_tokens_per_second"], rel=0.03)


@pytest.mark.parametrize("drafter", ["block", "ngram", "a model"])
@pytest.mark.parametrize("acceptance", ["0.05", "0.5-0.95"])
def test_the_gate_lies_between_off_and_the_oracle(simulate, tiny, drafter, acceptance):
    rows = [(4 * index, 600, 400) for index in range(4)]
    found = simulate(rows, acceptance=acceptance, drafter=tiny() if drafter == "a model" else drafter)
    off, fixed, auto, oracle = (row["decode_tokens_per_second"] for row in found["policies"])
    assert 0.96 * off <= auto <= oracle >= fixed  # it may spend 1.5% each on copies and a model, and an opening credit
    assert fixed < 0.9 * off if acceptance == "0.05" else auto > 1.5 * off


def test_recorded_rounds_set_the_acceptance(simulate, tmp_path):
    every_third = [[at, "copied", False, 2, [0.9] * 4] for at in range(1, 300, 3)]
    (path := tmp_path / "rounds-a.jsonl").write_text(json.dumps({"version": 1, "tokens": 301, "rounds": every_third}))
    found = simulate([(0, 10, 301)], rounds=tmp_path, policy=[1, 4, "oracle"])
    assert [row["acceptance_length"] for row in found["policies"]] == [1.5, 3, 3]
    assert found["drafter"] == "ngram"
    path.write_text(path.read_text().replace("copied", "modelled"))
    with pytest.raises(SetupError, match="came from a model"):
        simulate([(0, 10, 301)], rounds=path, drafter="ngram")


def test_a_fleet_at_zero_waits_for_a_cold_start_and_goes_back(simulate):
    flags = {"min_replicas": 0, "cold_start": 50, "scale_down_seconds": 20, "policy": "off"}
    found = simulate([(0, 10, 2), (1000, 10, 2)], **flags)["off"]
    assert 50 < found["first_token_seconds"]["p50"] < 51
    assert found["gpu_hours"] * 3600 / 4 == pytest.approx(50 + 20 + 50, abs=2)


def test_refusals(simulate):
    found = simulate([(0, 10, 2)] * 9 + [(0, 10**6, 2)], min_replicas=0, max_queue=5, max_wait_seconds=30, policy="off")
    assert (found["off"]["refused"], found["too_long"]) == ({"queue_full": 4, "no_replica": 5}, 1)
    assert (found["off"]["answered"], found["off"]["first_token_seconds"]["p50"]) == (0, None)


def test_a_burst_adds_replicas_which_help_only_if_they_start_in_time(simulate):
    one, quick, slow = (simulate(**BURST, max_replicas=n, cold_start=s)["off"] for n, s in ((1, 1), (8, 1), (8, 99)))
    assert (one["most_replicas"], quick["most_replicas"] > 1, slow["gpu_hours"] > one["gpu_hours"]) == (1, True, True)
    assert quick["first_token_seconds"]["p90"] < one["first_token_seconds"]["p90"] / 2
    assert slow["first_token_seconds"] == one["first_token_seconds"]


def test_a_stream_that_outlasts_a_drain_ends_elsewhere(simulate, tmp_path):
    (config := tmp_path / "serve.yaml").write_text("drain_seconds: 1\nscale_down_seconds: 1\nmax_running: 4")
    rows = [(0, 10, 400)] * 4 + [(1.5, 10, 2000)]
    found = simulate(rows, config=config, max_replicas=2, cold_start=0.1, policy="off")["off"]
    assert (found["answered"], found["most_replicas"]) == (5, 2)
    assert found["gpu_hours"] * 3600 / 4 < found["seconds"] + 6  # the second didn't stay for the long answer


def test_the_range_that_meets_a_goal_is_the_least(simulate):
    def waits(fewest, most):
        return simulate(**BURST, cold_start=2, min_replicas=fewest, max_replicas=most)["off"]["first_token_seconds"]

    found = simulate(**BURST, cold_start=2, goal=3)
    fewest, most = found["min_replicas"], found["max_replicas"]
    assert (found["goal"]["met"], 0 < fewest <= most > 1) == (True, True)
    assert found["off"]["first_token_seconds"]["p99"] <= 3 < waits(most - 1, most - 1)["p99"]
    assert waits(fewest - 1, most)["p99"] > 3
    assert simulate(**BURST, goal=0.01, max_replicas=3)["goal"]["met"] is False


def test_policies_in_processes_give_the_same(simulate, monkeypatch):
    here = simulate([(0, 100, 50), (1, 100, 50)])
    monkeypatch.setattr(study, "WORTH_PROCESSES", 0)
    monkeypatch.setattr(study, "usable_cores", lambda: 2)
    assert simulate([(0, 100, 50), (1, 100, 50)]) == here


def test_the_table_and_the_chart(printed, kimi, tmp_path):
    table = printed("simulate", kimi, **BURST, max_queue=2, goal=0.01, max_replicas=1, chart=tmp_path / "chart.svg")
    assert table.startswith("SIMULATED, not measured")
    assert "MISSED even by --max-replicas 1" in table
    assert all(words in (tmp_path / "chart.svg").read_text() for words in ("SIMULATED", "refused, off"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"policy": "best"}, "--policy must be off, auto, oracle or a depth"),
        ({"acceptance": "0.9-0.5"}, "--acceptance must be a chance"),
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
def test_bad_input(simulate, flags, words):
    with pytest.raises(SetupError, match=words):
        simulate(**flags)
