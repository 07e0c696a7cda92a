"""Files that b0f650f wrote still open. The README beside them says how each was made."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

from raydec import LLM, SamplingParams
from tests.compatibility import internals
from tests.compatibility.shapes import STORED, json_fields

SMALL = {"kernels": "reference", "kv_cache_tokens": 1024, "threads": 1}
PLAN = "plan target --gpu h100 --context 256 --price 2 --json"
SIMULATE = (
    "simulate target --gpu h100 --tp 1 --drafter drafter --rounds rounds --policy 3 --minutes 0.1 --price 2"
    " --goal 5 --max-replicas 2 --bursts prompt=16 --bursts output=16 --json"
)
BENCH = "bench --prompts prompts.txt --rounds 1 --max-tokens 4 --json today.json --url"
TRAIN = "train-drafter target --prompts prompts.txt --out unfinished --max-tokens 16 --layers 1 --kernels reference"
SELFTEST = "selftest --kernels reference --tp 1 --shape qwen3.5 --json today.json"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    """Commands may write beside the stored files, and may set environment variables."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    with mock.patch.dict(os.environ):
        yield


def raydec(words, *more):
    result = CliRunner().invoke(internals.command_line, [*words.split(), *more], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def read(path):
    return json.loads(Path(path).read_text())


def assert_has_the_fields_of(stored, report):
    """A stored null asks only that its key is still there."""
    assert sorted(set(json_fields("report", stored)) - set(json_fields("report", report))) == []
    assert report["version"] == stored["version"]


def answer_the_prompts(drafter):
    """Returns the answers, and fails if the drafter is taken for that of another target."""
    chats = [[{"role": "user", "content": line}] for line in Path("prompts.txt").read_text().splitlines()]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*trained for other weights")
        llm = LLM("target", drafter=drafter, depth=3, **SMALL)
    return llm.generate_batch(chats, SamplingParams(max_tokens=16, temperature=0))


def accepted_share(answers):
    return sum(each.speculation.accepted for each in answers) / sum(each.speculation.drafted for each in answers)


def test_a_config_file_gives_the_same_settings():
    stored = read("settings.json")
    settings = internals.read_config(Path("config.yaml"))
    assert {key: settings[key] for key in stored} == stored


def test_a_command_takes_a_config_file():
    stored = read("tokens.json")[0]
    result = raydec("generate target --config config.yaml --raw --max-tokens 12", stored["prompt"])
    assert result.stdout == stored["text"] + "\n"


def test_greedy_and_seeded_requests_give_the_same_tokens():
    llm = LLM("target", drafter="none", **SMALL)
    for stored in read("tokens.json"):
        assert llm.generate(stored["prompt"], SamplingParams(**stored["sampling"])).tokens == stored["tokens"]


def test_a_trained_drafter_knows_its_target_and_is_accepted():
    answers = answer_the_prompts("drafter")
    assert [each.tokens for each in answers] == [each.tokens for each in answer_the_prompts("none")]
    assert accepted_share(answers) > 0.35


@pytest.mark.slow
def test_unfinished_training_resumes_and_finishes(monkeypatch):
    """The clock ticks when it is read, so that a busy machine trains for as many steps as an idle one."""
    ticks = itertools.count(time.time(), 0.05)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: next(ticks))
        said = raydec(TRAIN, "--minutes", "1").output
    report = read("unfinished/report.json")
    stored = read("drafter/report.json")
    assert "Resuming after step 86" in said
    assert "Answering prompts" not in said
    assert report["curve"][0] == stored["curve"][0]
    assert report["training_steps"] > 86
    assert report["answers"] == 6
    assert not Path("unfinished.work").exists()
    assert_has_the_fields_of(stored, report)
    assert accepted_share(answer_the_prompts("unfinished")) > 0.2


def test_simulate_reads_recorded_rounds_and_keeps_its_fields():
    stored = read("simulate.json")
    report = json.loads(raydec(SIMULATE).stdout)
    assert report["acceptance"] == stored["acceptance"]
    assert report["policies"][0]["acceptance_length"] == pytest.approx(stored["policies"][0]["acceptance_length"], 0.1)
    assert_has_the_fields_of(stored, report)


def test_plan_keeps_its_fields():
    assert_has_the_fields_of(read("plan.json"), json.loads(raydec(PLAN).stdout))


def test_bench_keeps_its_fields():
    with internals.local_server("target", served_model_name="tiny", **SMALL) as server:
        raydec(BENCH, f"tiny={server.url}")
    assert_has_the_fields_of(read("bench.json"), read("today.json"))


@pytest.mark.slow
def test_selftest_keeps_its_fields():
    """A whole run takes minutes. The report is saved after each finding, so the first few are enough."""
    command = [sys.executable, "-m", "raydec", *SELFTEST.split()]
    report = {"findings": []}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as run:
        try:
            while len(report["findings"]) < 3:
                assert run.poll() is None
                time.sleep(0.1)
                with suppress(FileNotFoundError, json.JSONDecodeError):
                    report = read("today.json")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
    stored = read("selftest-report.json")
    assert_has_the_fields_of(stored | {"findings": stored["findings"][:3]}, report)
    assert all(finding["passed"] for finding in report["findings"])


@pytest.mark.parametrize("version", [1, 2])
def test_a_tile_table_gives_its_tiles(version, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "raydec").mkdir()
    shutil.copy(f"gpu-tiles-{version}.json", tmp_path / "raydec" / "gpu-tiles.json")
    assert internals.chosen_tile(tokens=1) == (16, 128, 8, 3)
    assert internals.chosen_tile(tokens=512) == (64, 128, 4, 5)
