"""Learning from live traffic, with a replica's engine and the trainer both in this process."""

import errno
import itertools
import json
import shutil
import sys
import threading
import time
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from safetensors.torch import load_file

from loadtests.server import wait_for
from raydec import LLM, SamplingParams
from raydec.core.errors import SetupError
from raydec.core.request import EngineRequest
from raydec.core.settings import ServeSettings
from raydec.core.speculation.cost_model import DraftCostModel
from raydec.engine.startup.build import build_local_engine
from raydec.engine.startup.drafter_swap import with_drafters
from raydec.engine.startup.resolve import resolve_config
from raydec.training.live import buffer, recorder, versions
from raydec.training.live.folder import BusySignal, LearningFolder
from raydec.training.live.judge import Draft, judge
from raydec.training.live.learner import Learner
from raydec.training.live.recorder import Recorder, check_learning
from raydec.training.live.request_file import read_request
from tests.checkpoints import oracle
from tests.drafters.logit_comparison import record_drafts
from tests.training.targets import TARGET_SIZES, random_prompts, save_counting_target

GREEDY = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
# A tiny target's step is as quick as its drafter's, so the judge is given the costs of a larger one.
COSTS = {"step_seconds": [0.02 + 0.002 * depth for depth in range(9)], "draft_seconds": [0.0005] * 8}


class Replica:
    """Rank 0's engine and recorder."""

    def __init__(self, target, folder, **settings):
        settings = ServeSettings(model=target, learn=str(folder), kv_cache_tokens=4096, **settings)
        self.resolved, self.tokenizer = resolve_config(settings)
        self.folder = LearningFolder(str(folder))
        check_learning(self.resolved)
        self.engine = build_local_engine(self.resolved)
        self.recorder = Recorder(self.resolved, self.engine, self.engine.executor.runner.hidden_states)
        serving_state = self.recorder._serving_state
        self.recorder._serving_state = lambda sequence: serving_state(sequence)._replace(**COSTS)
        self._ids = itertools.count()

    def add(self, prompt, **fields):
        tokens = self.tokenizer.encode(prompt)
        request = EngineRequest(
            str(next(self._ids)), tokens, self.resolved.limits.resolve_sampling(tokens, GREEDY), **fields
        )
        self.engine.add(request)
        return request.id

    def answer(self, prompts, **fields):
        for first in range(0, len(prompts), 8):
            for prompt in prompts[first : first + 8]:
                self.add(prompt, **fields)
            while self.engine.busy:
                self.engine.step()
            self.wait_for_the_disk()

    def wait_for_the_disk(self):
        self.recorder._unwritten.join()

    def inbox(self):
        return sorted(self.folder.inbox.iterdir())


def learn(learner):
    """Runs until there is nothing left to take or to learn."""
    while learner.advance() or any(learner._folder.inbox.iterdir()):
        pass


@pytest.fixture(autouse=True)
def several_trainers_in_one_process(monkeypatch):
    monkeypatch.setattr(LearningFolder, "lock_for_trainer", lambda self: None)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_counting_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def learnt_folder(target, tmp_path_factory):
    replica = Replica(target, tmp_path_factory.mktemp("learnt"))
    replica.answer(random_prompts(96))
    learn(Learner(replica.resolved))
    return replica.folder


@pytest.fixture
def replica(target, learnt_folder, tmp_path):
    """One that has a copy of the learnt folder."""
    shutil.copytree(learnt_folder.path, tmp_path / "copy", symlinks=True)
    return Replica(target, tmp_path / "copy")


@pytest.mark.parametrize("layout", [{}, pytest.param({"tp": 2, "pp": 2}, marks=pytest.mark.slow)])
@torch.no_grad()
def test_a_capture_has_the_targets_states_after_prefix_hits_rejected_drafts_and_a_cancel(target, tmp_path, layout):
    replica = Replica(target, tmp_path, max_batch_tokens=16, **layout)
    replica.answer(["abcd" * 12 + "e"])
    replica.answer(["abcd" * 12 + "f", "ab" * 9], max_depth=3)
    cancelled = replica.add("hello")
    for _ in range(12):
        replica.engine.step()
    replica.engine.cancel(cancelled)
    replica.answer(["no"], learn=False)

    assert len(replica.inbox()) == 4
    for captured in map(read_request, replica.inbox()):
        states = oracle(target)(torch.tensor([captured.tokens[:-1]]), output_hidden_states=True).hidden_states
        expected = torch.stack([states[tap][0] for tap in replica.resolved.captured_taps], dim=1)
        torch.testing.assert_close(captured.states.float(), expected, rtol=0.01, atol=0.002)


def test_current_is_an_ordinary_drafter_that_changes_no_token(target, learnt_folder):
    progress = learnt_folder.read_progress()
    assert progress.num_requests == 96
    assert [each.state for each in progress.versions][-2:] == ["replaced", "current"]
    assert progress.versions[-1].expected_gain > progress.versions[0].expected_gain
    assert len(learnt_folder.version_numbers()) <= 5
    private = (learnt_folder.inbox, learnt_folder.examples, learnt_folder.checkpoint, learnt_folder.path / "versions")
    assert not any(path.stat().st_mode & 0o077 for path in private)

    unseen = random_prompts(16, seed=1)
    plain = LLM(target, drafter="none").generate_batch(unseen, GREEDY)
    llm = LLM(target, drafter=str(learnt_folder.path / "current"), depth=1)
    assert [each.tokens for each in llm.generate_batch(unseen, GREEDY)] == [each.tokens for each in plain]
    assert llm._engine.health.acceptance["default"] == pytest.approx(progress.versions[-1].expected_acceptance, abs=0.2)
    assert llm._engine.health.acceptance["default"] > 0.3


@torch.no_grad()
def test_speculators_loads_it_and_agrees_with_training_and_with_a_replica_that_swapped_to_it(
    target, replica, monkeypatch
):
    sys.modules.setdefault("speculators.train.data", MagicMock())  # its data loader needs many more packages
    import speculators

    current = replica.folder.path / "current"
    config = speculators.Eagle3SpeculatorConfig(**json.loads((current / "config.json").read_text()))
    config.transformer_layer_config._attn_implementation = "eager"
    upstream = speculators.Eagle3DraftModel.from_pretrained(current, config=config, dtype=torch.float32).eval()
    upstream.embed_tokens.weight.data = oracle(target).get_input_embeddings().weight.data  # as an engine shares it
    upstream_logits = []
    upstream.lm_head.register_forward_hook(lambda module, args, output: upstream_logits.append(output[0]))

    drafts = record_drafts(monkeypatch)
    settings = replica.resolved.settings
    fixed, _ = resolve_config(
        ServeSettings(model=target, swap_drafters=True, depth=3, kv_cache_tokens=settings.kv_cache_tokens)
    )
    engine = build_local_engine(with_drafters(fixed, {"default": str(current)}, changed={"default"}))
    tokens = replica.tokenizer.encode("ponmlkji")
    engine.add(EngineRequest("0", list(tokens), fixed.limits.resolve_sampling(tokens, GREEDY)))
    while engine.busy:
        tokens += [token for update in engine.step() for token in update.tokens]

    student, vocabulary = Learner(replica.resolved)._students.load(str(current))
    assert len(drafts) >= 3
    for length, (draft, served) in drafts.items():
        states = oracle(target)(torch.tensor([tokens[: length - 1]]), output_hidden_states=True).hidden_states
        taps = torch.stack([states[tap][0] for tap in student.learned.taps], dim=1)
        drafted = torch.tensor(tokens[:length] + draft.tokens)
        depth = len(draft.tokens)
        trained = student(drafted, taps, torch.tensor([length - 1]), depth)[0] @ student.lm_head.float().T
        upstream_logits.clear()
        padded = torch.nn.functional.pad(taps.flatten(1), (0, 0, 0, depth))
        upstream(padded[None], drafted[None, 1:], drafted[None, 1:] * 0, ttt_steps=depth)
        expected = torch.stack([logits[length - 2] for logits in upstream_logits])
        torch.testing.assert_close(trained, expected, rtol=0, atol=1e-3)
        torch.testing.assert_close(served[:, vocabulary], expected[:, vocabulary], rtol=0, atol=0.03)  # bf16 taps


def test_after_a_restart_learning_goes_on_even_from_a_damaged_checkpoint_and_damaged_requests(replica):
    before = replica.folder.read_progress()
    replica.answer(random_prompts(8, seed=2))
    learn(Learner(replica.resolved))
    resumed = replica.folder.read_progress()
    assert resumed.num_requests == 104
    assert 0 < resumed.num_training_steps - before.num_training_steps < before.num_training_steps / 4

    replica.folder.checkpoint.write_bytes(replica.folder.checkpoint.read_bytes()[:1000])
    replica.answer(random_prompts(2, seed=3))
    cut, _ = replica.inbox()
    cut.write_bytes(cut.read_bytes()[:-10])
    stored = min(replica.folder.examples.iterdir())
    stored.write_bytes(b"")
    learner = Learner(replica.resolved)
    assert learner.advance()
    assert not replica.inbox()
    assert learner._buffer.load(stored.name) is None
    assert not stored.exists()
    current = load_file(replica.folder.path / "current/model.safetensors")
    assert (
        torch.cosine_similarity(
            *(each["fc.weight"].float().flatten() for each in (current, learner._average.export_weights())), 0
        )
        > 0.99
    )


def test_a_worse_version_is_rolled_back_once_new_requests_show_it(replica, monkeypatch):
    learner = Learner(replica.resolved)
    good = replica.folder.current_version()
    assert learner._start()
    held_out = {name: learner._buffer.load(name) for name in learner._buffer.held_out}
    vocabulary = torch.arange(replica.resolved.limits.vocab_size)
    learner._versions.publish_if_better(learner._students.blank(), vocabulary, held_out)
    assert replica.folder.current_version() == good

    with monkeypatch.context() as patch:
        patch.setattr(versions, "_MIN_IMPROVEMENT", 0)
        learner._versions.publish_if_better(learner._students.blank(), vocabulary, held_out)
    learner._versions.roll_back_if_worse(held_out)
    bad = replica.folder.current_version()
    assert bad > good

    replica.answer(random_prompts(96, seed=4))
    while learner._buffer.take_new():
        pass
    learner._versions.roll_back_if_worse({name: learner._buffer.load(name) for name in learner._buffer.held_out})
    assert replica.folder.current_version() == good
    assert {each.number: each.state for each in learner._progress.versions[-2:]} == {
        good: "current",
        bad: "rolled back",
    }


def test_held_out_requests_are_never_trained_on(replica):
    learner = Learner(replica.resolved)
    stored = learner._buffer
    held_out = {tuple(stored.load(name).tokens.tolist()) for name in stored.held_out}
    replica.answer(random_prompts(96))  # the same prompts again
    while stored.take_new():
        pass
    assert len(stored.held_out) == 2 * len(held_out) > 0
    assert not held_out & {tuple(each.tokens.tolist()) for each in itertools.islice(stored.draws(), 400)}


def test_new_requests_are_drawn_most_until_they_have_caught_up(tmp_path):
    folder = LearningFolder(str(tmp_path))
    folder.create()

    def store(numbers):
        for number in numbers:
            (folder.examples / f"{number:04}-0.safetensors").touch()

    store(range(400))
    stored = buffer.ReplayBuffer(folder, 1e9, 8, torch.device("cpu"))
    stored._rng.seed(0)
    store(range(400, 440))
    stored.refresh()
    is_new = [int(stored._draw_name()[:4]) >= 400 for _ in range(4000)]
    assert sum(is_new[:60]) > 25  # uniform draws would give 5
    assert sum(is_new[2000:]) < 220  # and 182


def test_a_nan_reaches_no_weight_no_checkpoint_and_no_version(replica):
    replica.answer(random_prompts(8, seed=5))
    learner = Learner(replica.resolved)
    assert learner.advance()
    weights = {name: tensor.clone() for name, tensor in learner._student.state_dict().items()}
    poisoned = (each._replace(states=each.states * torch.nan) for each in learner._examples)
    learner._trainer.step(poisoned, 1.0)
    assert all(tensor.equal(weights[name]) for name, tensor in learner._student.state_dict().items())

    saved = (replica.folder.checkpoint.read_bytes(), replica.folder.current_version())
    learner._average.fc.weight.data[0, 0] = torch.nan
    with pytest.raises(FloatingPointError):
        learn(learner)
    assert (replica.folder.checkpoint.read_bytes(), replica.folder.current_version()) == saved


def test_a_full_disk_costs_only_learning_and_leaves_no_partial_file(replica, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    replica.answer(random_prompts(8, seed=6))
    learner = Learner(replica.resolved)
    current = replica.folder.current_version()
    monkeypatch.setattr(versions, "_MIN_IMPROVEMENT", 0)
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        replica.answer(random_prompts(8, seed=7))
        learn(learner)
    assert replica.recorder.outcomes == {"captured": 8, "dropped": 8}
    assert "No space left" in learner._progress.problem
    assert replica.folder.current_version() == current
    assert not list(replica.folder.path.rglob("*.partial"))

    replica.answer(random_prompts(16, seed=7))
    learn(learner)
    assert replica.folder.current_version() > current
    assert replica.folder.read_progress().problem is None


def test_capture_drops_requests_rather_than_wait_for_the_disk_or_the_trainer(target, tmp_path, monkeypatch):
    replica = Replica(target, tmp_path)
    monkeypatch.setattr(recorder, "_MAX_INBOX_FILES", 3)
    disk_answers = threading.Event()
    write_request = recorder.write_request
    monkeypatch.setattr(recorder, "write_request", lambda *arguments: disk_answers.wait() and write_request(*arguments))
    for prompt in random_prompts(20):
        replica.add(prompt)
    while replica.engine.busy:
        replica.engine.step()
    assert replica.recorder.outcomes["dropped"] >= 11
    disk_answers.set()
    replica.wait_for_the_disk()
    assert replica.recorder.outcomes == {"captured": 3, "dropped": 17}


def test_the_buffer_keeps_the_newest_within_its_size_and_age(replica, monkeypatch):
    paths = sorted(replica.folder.examples.iterdir())
    max_bytes = sum(path.stat().st_size for path in paths[-10:])
    stored = buffer.ReplayBuffer(replica.folder, max_bytes, replica.resolved.limits.vocab_size, torch.device("cpu"))
    stored.take_new()
    assert sorted(replica.folder.examples.iterdir()) == paths[-10:]

    next_week = time.time() + buffer.MAX_AGE_SECONDS
    monkeypatch.setattr(buffer.time, "time", lambda: next_week)
    stored.take_new()
    assert not any(replica.folder.examples.iterdir())


def test_the_trainer_stops_within_a_pass_when_a_replica_gets_busy_but_still_takes_requests(replica):
    replica.answer(random_prompts(8, seed=8))
    learner = Learner(replica.resolved)
    assert learner.advance()
    student = learner._student
    hook = student.fc.register_forward_hook(lambda *_: replica.recorder.signal_busy(True))
    thread = threading.Thread(target=learner.advance, daemon=True)
    thread.start()
    wait_for(lambda: replica.recorder._busy._is_raised, "the pass to start")
    assert BusySignal(replica.folder).any_replica_is_busy()
    replica.answer(random_prompts(8, seed=9))
    wait_for(lambda: learner._progress.num_requests == 112, "the trainer to take the requests")
    assert thread.is_alive()
    assert student.norm.weight.grad is None
    hook.remove()
    replica.recorder.signal_busy(False)
    thread.join()


def test_the_judge_prices_drafts_by_the_step_times():
    always_right = [[Draft([0.99] * 3, 3, from_model=True)] * 400]
    flat = judge(always_right, [1.0] * 4, [0.1, 0.2, 0.3])
    assert flat == (pytest.approx(4 / 1.3), [1, 1, 1])
    assert judge(always_right, [1.0, 2.1, 3.2, 4.3], [0.1, 0.2, 0.3]).gain == pytest.approx(1 / 1.1)


def test_the_judge_prices_a_first_version_as_a_replica_will(target, replica):
    served, _ = resolve_config(ServeSettings(model=target, drafter=str(replica.folder.path / "current")))
    judged = DraftCostModel(Learner(replica.resolved)._students.cost)
    assert judged.round_seconds(1, 3) == DraftCostModel(served.model_drafters["default"].cost).round_seconds(1, 3)


def test_a_folder_or_a_drafter_that_doesnt_suit_is_refused(target, tiny, replica, tmp_path):
    def assert_refused(message, model, folder, **settings):
        with pytest.raises(SetupError, match=message):
            check_learning(resolve_config(ServeSettings(model=model, learn=str(folder), **settings))[0])

    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").touch()
    assert_refused("holds other files", target, tmp_path / "mine")
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["notes.txt"]
    assert_refused("started for other weights", tiny("qwen3", seed=1, **TARGET_SIZES), replica.folder.path)
    assert_refused("can be trained further", target, tmp_path / "new", drafter=target)
    assert_refused("needs depth auto", target, tmp_path / "new", depth=2)
    assert_refused("need drafter_mode actor", target, tmp_path / "new", drafter_mode="inline")
    identity = Path(replica.folder.path, "identity.json")
    identity.write_text(json.dumps(json.loads(identity.read_text()) | {"version": 2}))
    assert_refused("format version 2", target, replica.folder.path)
