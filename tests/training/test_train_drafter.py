"""Trains drafters for a small random target.

The everyday tests train in this process, on a simulated clock. The slow ones run `raydec train-drafter` as a user
does. There the real clock limits how long a run takes, but no test asserts on a time.
"""

import itertools
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

from loadtests.server import wait_for
from raydec import LLM, SamplingParams
from raydec.core.errors import SetupError
from raydec.core.settings import EngineSettings
from raydec.engine.startup.resolve import resolve_config
from raydec.models.learned.dflash import DFlashSpec
from raydec.models.learned.networks import DraftNetwork
from raydec.models.weights.source import locate_model
from raydec.training.generation import ExampleGenerator
from raydec.training.job import TrainingJob
from raydec.training.prompts import read_prompts
from raydec.training.report import summarize_report
from raydec.training.run import TrainingRun
from raydec.training.setup import set_up
from raydec.training.students import build_student
from tests.checkpoints import oracle
from tests.drafters.logit_comparison import assert_logits_match
from tests.drafters.upstream import dflash_reference
from tests.models.passes import TOKENS
from tests.training.targets import TARGET_SIZES, random_prompts, save_learnable_target

MAX_TOKENS = 24
GREEDY = SamplingParams(max_tokens=MAX_TOKENS, temperature=0)
UNSEEN_CHATS = [[{"role": "user", "content": f"unseen {index}"}] for index in range(40)]


class FinishedJob(NamedTuple):
    folder: Path
    output: str
    report: dict


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_learnable_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_text("\n".join(random_prompts(400)))
    return path


def new_job(target, prompts, out, num_prompts=20, began=None, **options):
    return TrainingJob(
        engine=EngineSettings(model=target, drafter="none", kv_cache_tokens=4096),
        prompts=read_prompts(prompts)[:num_prompts],
        out=out,
        minutes=1,
        started_at=time.time() if began is None else began,
        **options,
    )


def working_folder(out):
    return out.with_name(f"{out.name}.work")


def finished_job(out, output):
    assert not working_folder(out).exists()
    return FinishedJob(out, output, json.loads((out / "report.json").read_text()))


@pytest.fixture(scope="module")
def briefly_trained(target, prompts, tmp_path_factory):
    """The job's clock advances only when it is read, so the job takes the same few steps on any machine."""
    job = new_job(target, prompts, tmp_path_factory.mktemp("brief") / "drafter", 48, began=0, max_tokens=MAX_TOKENS)
    statuses = []
    with pytest.MonkeyPatch.context() as patch, set_up(job) as setup:
        patch.setattr("raydec.training.job.time", SimpleNamespace(time=itertools.count(step=0.15).__next__))
        TrainingRun(job, setup, lambda share, status: statuses.append(status)).run()
    return finished_job(job.out, "\n".join(statuses))


def train_command(target, prompts, out, minutes, *more_flags):
    flags = ["--prompts", prompts, "--out", out, "--minutes", minutes, "--max-tokens", MAX_TOKENS, *more_flags]
    return [sys.executable, "-m", "raydec", "train-drafter", target, *map(str, flags)]


def run_to_completion(command, out):
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return finished_job(out, process.stdout + process.stderr)


@pytest.fixture(scope="module")
def trained(target, prompts, tmp_path_factory):
    """A one-minute job that is killed after its first checkpoint, and then resumed by the same command."""
    out = tmp_path_factory.mktemp("trained") / "drafter"
    command = train_command(target, prompts, out, 1, "--disk-gb", 0.005)
    with subprocess.Popen(command) as first_attempt:
        wait_for((working_folder(out) / "checkpoint.pt").exists, "a checkpoint")
        first_attempt.kill()
    assert not out.exists()
    assert 3e6 < sum(path.stat().st_size for path in working_folder(out).glob("examples/*")) <= 5e6
    return run_to_completion(command, out)


def test_a_brief_job_raises_acceptance_and_measures_speed(briefly_trained):
    report = briefly_trained.report
    assert "Answering prompts: 48 of 48" in briefly_trained.output
    assert report["tokens_a_step"] > report["tokens_a_step_before"]
    assert "a speed-up of" in summarize_report(report)


@pytest.mark.slow
def test_a_killed_job_resumes_and_raises_acceptance(trained):
    report = trained.report
    resumed_at = int(re.search(r"Resuming after step (\d+)", trained.output)[1])
    assert 0 < resumed_at <= report["training_steps"]
    assert "Answering prompts" not in trained.output
    assert "acceptance by position" in trained.output
    assert report["tokens_a_step_before"] < 1.05
    assert report["tokens_a_step"] > 1.25  # even on a busy machine
    assert (trained.folder / "report.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_serving_gets_the_reported_acceptance_and_warns_if_it_does_not(target, trained, monkeypatch):
    llm = LLM(target, drafter=str(trained.folder), depth=3)
    llm.generate_batch(UNSEEN_CHATS, GREEDY)
    assert llm._engine.health.acceptance["default"] == pytest.approx(trained.report["acceptance"][0], abs=0.15)
    assert not llm._engine.health.is_suspect("default")

    embed = DraftNetwork._embed
    monkeypatch.setattr(DraftNetwork, "_embed", lambda self, tokens, scale: embed(self, tokens.roll(1), scale))
    with pytest.warns(UserWarning, match="of its first drafts are accepted, against"):
        LLM(target, drafter=str(trained.folder), depth=3).generate_batch(UNSEEN_CHATS, GREEDY)


def test_serving_warns_of_a_target_with_the_same_shape_and_other_weights(tiny, briefly_trained):
    with pytest.warns(UserWarning, match="trained for other weights"):
        LLM(tiny("qwen3", seed=1, **TARGET_SIZES), drafter=str(briefly_trained.folder))


@pytest.mark.parametrize("job_fixture", ["briefly_trained", pytest.param("trained", marks=pytest.mark.slow)])
def test_the_dflash_package_loads_it_and_agrees_with_serving_and_training(
    target, job_fixture, request, tmp_path, monkeypatch
):
    from dflash.model import DFlashDraftModel

    folder = tmp_path / "without extras"
    shutil.copytree(request.getfixturevalue(job_fixture).folder, folder, ignore=shutil.ignore_patterns("raydec.*"))
    upstream, loading_problems = DFlashDraftModel.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(loading_problems.values())
    reference = dflash_reference(upstream, oracle(target))
    assert_logits_match(monkeypatch, target, folder, reference)
    assert_training_matches(reference, target, folder)


@torch.no_grad()
def assert_training_matches(reference, target, drafter_folder):
    """Checks the captured hidden states against transformers, and the student's logits against the reference."""
    resolved, _ = resolve_config(EngineSettings(model=target, drafter="none"))
    spec, learned = DFlashSpec.read(locate_model(str(drafter_folder)), resolved.target.spec)
    generator = ExampleGenerator(resolved, learned.taps, max_tokens=6)
    generator.add(0, TOKENS[:20])
    examples = []
    while generator.busy:
        examples += generator.step(is_last=False)
    ((_, example),) = examples

    target_model = oracle(target)
    student = build_student(spec, learned, target_model.get_input_embeddings().weight, target_model.lm_head.weight)
    student.load_weights(load_file(drafter_folder / "model.safetensors"))
    hidden_by_anchor = student(example.tokens, example.tap_states, example.anchors)
    for anchor, hidden in zip(example.anchors.tolist(), hidden_by_anchor, strict=True):
        target_states = target_model(example.tokens[None, :anchor], output_hidden_states=True).hidden_states
        as_stored = [states.bfloat16().float() for states in target_states]
        torch.testing.assert_close(example.final_states[:anchor].float(), as_stored[-1][0], rtol=0.01, atol=0.001)
        expected = reference(as_stored, example.tokens[: anchor + 1].tolist(), [])
        torch.testing.assert_close(hidden @ student.lm_head.T, expected, rtol=0, atol=0.01)


@pytest.mark.slow
def test_two_ray_train_workers_fine_tune_an_existing_drafter(target, prompts, trained, tmp_path):
    out = tmp_path / "more"
    tuned = run_to_completion(train_command(target, prompts, out, 0.6, "--init", trained.folder, "--workers", 2), out)
    assert tuned.output.count("Loading the target") == 1
    assert tuned.report["tokens_a_step_before"] > 1.15
    assert tuned.report["tokens_a_step"] > 1.15
    before = load_file(trained.folder / "model.safetensors")["fc.weight"].float()
    after = load_file(out / "model.safetensors")["fc.weight"].float()
    assert 0 < (after - before).norm() < before.norm()


@pytest.mark.slow
def test_it_trains_an_eagle3_drafter_for_a_sharded_target(target, prompts, tmp_path):
    out = tmp_path / "chain"
    flags = ("--architecture", "eagle3", "--tp", 2, "--pp", 2)
    report = run_to_completion(train_command(target, prompts, out, 1.5, *flags), out).report
    assert report["tokens_a_step"] > report["tokens_a_step_before"] + 0.2
    assert json.loads((out / "config.json").read_text())["speculators_model_type"] == "eagle3"


def test_a_bad_job_is_refused_and_never_touches_other_files(target, prompts, briefly_trained, tmp_path):
    def assert_refused(message, out, **options):
        with pytest.raises(SetupError, match=message), set_up(new_job(target, prompts, out, **options)):
            pass

    out = tmp_path / "a"
    assert_refused("is not empty", briefly_trained.folder)
    assert_refused("needs 8 different prompts", out, num_prompts=7)
    assert_refused("only a plain, unquantised drafter", out, init=target)
    assert_refused("are for DFlash", out, architecture="eagle3", layers=2)
    assert not any(tmp_path.iterdir())

    example = working_folder(out) / "examples/0.safetensors"
    with set_up(new_job(target, prompts, out)):
        assert_refused("another run is training", out)
        example.touch()
    assert_refused("holds a run with another target, prompts or options", out, layers=3)
    (working_folder(out) / "lock").unlink()
    assert_refused("is in the way", out)
    assert example.exists()
