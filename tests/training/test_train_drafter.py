"""`raydec train-drafter`, as a user runs it, for a small random target. Time here bounds runs, and is never judged."""

import json
import random
import re
import shutil
import subprocess
import sys
import time

import dflash.model
import pytest
import torch
from safetensors.torch import load_file, save_file

from loadtests.server import wait_for
from raydec import LLM, SamplingParams
from raydec.core.errors import SetupError
from raydec.core.settings import EngineSettings
from raydec.drafters import learned
from raydec.engine.startup.build import build_kernels
from raydec.engine.startup.resolve import resolve_config
from raydec.models.learned.config import read_learned
from raydec.models.weights.source import locate
from raydec.training.capture import Capture
from raydec.training.job import TrainingJob
from raydec.training.network import Student
from raydec.training.prompts import read_prompts
from raydec.training.setup import set_up
from tests.checkpoints import oracle, save_model
from tests.drafters.makers import dflash_reference
from tests.drafters.test_against_makers import compare
from tests.models.passes import TOKENS

GREEDY = SamplingParams(max_tokens=24, temperature=0)
UNSEEN = [[{"role": "user", "content": f"unseen {index}"}] for index in range(40)]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its layers are quiet beside its embedding, so that its next token can be learnt in a minute."""
    folder = save_model(tmp_path_factory.mktemp("target"), "qwen3", num_hidden_layers=5, hidden_size=64)
    tensors = load_file(folder / "model.safetensors")
    save_file({k: v * 12 if "embed" in k else v.clone() for k, v in tensors.items()}, folder / "model.safetensors")
    return str(folder)


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    chance, path = random.Random(0), tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_text("\n".join("".join(chance.choices("abcdefghijklmnop", k=8)) for _ in range(400)))
    return path


def command(target, prompts, out, minutes, *more):
    flags = ["--prompts", prompts, "--out", out, "--minutes", minutes, "--max-tokens", 24, *more]
    return [sys.executable, "-m", "raydec", "train-drafter", target, *map(str, flags)]


def finish(words, out):
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not out.with_name(f"{out.name}.work").exists()
    return done.stdout + done.stderr, json.loads((out / "report.json").read_text())


@pytest.fixture(scope="module")
def trained(target, prompts, tmp_path_factory):
    """Killed once on the way."""
    out = tmp_path_factory.mktemp("trained") / "drafter"
    with subprocess.Popen(words := command(target, prompts, out, 1, "--disk-gb", 0.005)) as first:
        wait_for((out.with_suffix(".work") / "checkpoint.pt").exists, "a checkpoint")
        first.kill()
    assert not out.exists()
    assert 3e6 < sum(path.stat().st_size for path in out.with_suffix(".work").glob("examples/*")) <= 5e6
    return out, *finish(words, out)


def test_acceptance_rises_through_a_kill(trained):
    out, said, report = trained
    assert 0 < int(re.search(r"Resuming after step (\d+)", said)[1]) <= report["training_steps"]
    assert "Answering prompts" not in said and "acceptance by position" in said
    assert report["tokens_a_step_before"] < 1.05 and report["tokens_a_step"] > 1.25  # even on a busy machine
    assert (out / "report.png").read_bytes().startswith(b"\x89PNG")


def test_it_serves_as_it_was_judged_and_a_shifted_tap_raises_the_alarm(target, trained, monkeypatch):
    out, _, report = trained
    llm = LLM(target, drafter=str(out), depth=3)
    llm.generate_batch(UNSEEN, GREEDY)
    assert llm._engine.health.acceptance["default"] == pytest.approx(report["acceptance"][0], abs=0.15)
    assert not llm._engine.health.is_suspect("default")
    batch = learned.LearnedDrafter._batch

    def stale(self, rows):
        return batch(self, [(ask, at, [ask.tokens[-2], *tokens[1:]]) for ask, at, tokens in rows])

    monkeypatch.setattr(learned.LearnedDrafter, "_batch", stale)
    with pytest.warns(UserWarning, match="of its first drafts are accepted, against"):
        LLM(target, drafter=str(out), depth=3).generate_batch(UNSEEN, GREEDY)


def test_another_target_of_the_same_shape_is_warned_of(tiny, trained):
    with pytest.warns(UserWarning, match="trained for other weights"):
        LLM(tiny("qwen3", num_hidden_layers=5, hidden_size=64, seed=1), drafter=str(trained[0]))


@torch.no_grad()
def test_without_its_extras_dflash_loads_it_and_agrees_with_serving_and_training(
    target, trained, tmp_path, monkeypatch
):
    shutil.copytree(trained[0], folder := tmp_path / "bare", ignore=shutil.ignore_patterns("raydec.*"))
    theirs, loading = dflash.model.DFlashDraftModel.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading.values())
    reference = dflash_reference(theirs, model := oracle(target))
    compare(monkeypatch, target, folder, reference)

    resolved, _ = resolve_config(EngineSettings(model=target, drafter="none"))
    network, sizes = read_learned(locate(str(folder)), resolved.target.spec)
    capture = Capture(resolved, build_kernels(resolved), sizes.taps, 6)
    capture.add(0, TOKENS[:20])
    ((_, example),) = [done for _ in range(6) if capture.busy for done in capture.step(False)]
    student = Student(network, sizes, model.get_input_embeddings().weight, model.lm_head.weight)
    student.start_from(load_file(folder / "model.safetensors"))
    hidden = student(example.tokens, example.states[:, :-1], example.anchors)
    for anchor, ours in zip(example.anchors.tolist(), hidden, strict=True):
        states = model(example.tokens[None, :anchor], output_hidden_states=True).hidden_states
        rounded = [each.bfloat16().float() for each in states]
        torch.testing.assert_close(example.states[:anchor, -1].float(), rounded[-1][0], rtol=0.01, atol=0.001)
        expected = reference(rounded, example.tokens[: anchor + 1].tolist(), [])
        torch.testing.assert_close(ours @ student.head.T, expected, rtol=0, atol=0.01)


def test_two_workers_on_ray_train_go_on_from_it(target, prompts, trained, tmp_path):
    said, report = finish(
        command(target, prompts, out := tmp_path / "more", 0.6, "--init", trained[0], "--workers", 2), out
    )
    assert said.count("Loading the target") == 1
    assert min(report["tokens_a_step_before"], report["tokens_a_step"]) > 1.15
    before, after = (load_file(folder / "model.safetensors")["fc.weight"].float() for folder in (trained[0], out))
    assert 0 < (after - before).norm() < before.norm()


def test_a_run_never_takes_over_other_files(target, prompts, trained, tmp_path):
    def begin(out, count=20, **options):
        engine = EngineSettings(model=target, drafter="none")
        return set_up(
            TrainingJob(
                engine=engine, prompts=read_prompts(prompts)[:count], out=out, minutes=1, began=time.time(), **options
            )
        )

    def refused(words, *arguments, **options):
        with pytest.raises(SetupError, match=words), begin(*arguments, **options):
            pass

    refused("is not empty", trained[0])
    refused("needs 8 different prompts", tmp_path / "a", 7)
    refused("only a plain, unquantised drafter", tmp_path / "a", init=target)
    assert not any(tmp_path.iterdir())
    with begin(tmp_path / "a"):
        refused("another run is training", tmp_path / "a")
        (kept := tmp_path / "a.work/examples/0.safetensors").touch()
    refused("holds a run with another target, prompts or options", tmp_path / "a", layers=3)
    (tmp_path / "a.work/lock").unlink()
    refused("is in the way", tmp_path / "a")
    assert kept.exists()
