"""A learned drafter's drafts depend only on the request, and one that doesn't suit its target is refused."""

import json
import shutil
from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from raydec import LLM, SamplingParams
from raydec.core.errors import RequestError, SetupError
from raydec.drafters.learned import LearnedDrafter
from raydec.engine.startup.drafters import build_inline_drafter
from raydec.engine.startup.model_runner import build_kernels
from raydec.worker import cpu_draft_runner
from tests.checkpoints import edit_config
from tests.drafters import upstream
from tests.drafters.logit_comparison import assert_logits_match
from tests.drafters.upstream import DRAFTER_FORMATS
from tests.engine.workload import JOBS, generate_together, output_of
from tests.gpu.fake_cuda_graph import FakeCudaGraph
from tests.models.passes import TOKENS, our_pass

slow = pytest.mark.slow
SMALL_RINGS = {"depth": 3, "draft_context": 32}  # a short context, so that the drafter's ring buffers wrap around


@pytest.fixture(scope="module")
def target_and_drafter(tiny, tmp_path_factory):
    """Gives the `model` and `drafter` settings for a named drafter format. Each is saved only once."""

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("drafter")
        if name == "mtp":
            upstream.make_mtp(folder, "deepseek_v3")
            return str(folder), "mtp"
        target = tiny(**upstream.TARGET)
        DRAFTER_FORMATS[name](folder, target)
        return target, str(folder)

    return make


@pytest.fixture
def proposals_by_input(monkeypatch):
    """Collects every proposal, grouped by everything that a draft is allowed to depend on."""
    groups = defaultdict(list)
    propose = LearnedDrafter.propose

    def propose_and_record(self, draft_requests, timeout):
        result = propose(self, draft_requests, timeout)
        requests = {request.request_id: request for request in draft_requests}
        for proposal in result.proposals:
            request = requests[proposal.request_id]
            groups[repr(request.sampling), request.prompt_length, request.depth, *request.tokens].append(proposal)
        return result

    monkeypatch.setattr(LearnedDrafter, "propose", propose_and_record)
    return groups


def outputs(answers):
    return [output_of(answer) for answer in answers]


def restart_drafter_mid_run(llm, num_waiting):
    """Replaces the drafter the first time that `num_waiting` requests wait. Returns a list that records it."""
    engine = llm._engine
    step = engine.step
    restarts = []

    def restart_and_step():
        if not restarts and len(engine.scheduler.waiting) == num_waiting:
            engine.drafter = build_inline_drafter(llm._resolved, engine.executor.runner)
            restarts.append(engine.drafter)
        return step()

    engine.step = restart_and_step
    return restarts


@pytest.mark.parametrize(
    "name", ["dflash", *(pytest.param(name, marks=slow) for name in ("dflash2", "dspark", "eagle", "mtp"))]
)
def test_drafts_are_the_same_alone_batched_after_a_prefix_hit_and_after_a_restart(
    target_and_drafter, proposals_by_input, name
):
    target, drafter = target_and_drafter(name)
    jobs = [(prompt, replace(sampling, max_tokens=24)) for prompt, sampling in JOBS]
    expected = outputs(generate_together(LLM(target, drafter="none"), jobs))

    llm = LLM(target, drafter=drafter, prefix_cache=False, **SMALL_RINGS)
    alone = [llm.generate(*job) for job in jobs]
    assert outputs(alone) == expected
    assert sum(answer.speculation.accepted for answer in alone) > 0

    llm = LLM(target, drafter=drafter, max_batch_tokens=200, **SMALL_RINGS)
    for _ in range(2):  # the second time, the prompts are in the prefix cache
        batched = generate_together(llm, jobs)
        assert [answer.speculation for answer in batched] == [answer.speculation for answer in alone]
    assert any(answer.cached_tokens for answer in batched)

    llm = LLM(target, drafter=drafter, kv_cache_tokens=176, max_batch_tokens=23, max_running=5, **SMALL_RINGS)
    restarts = restart_drafter_mid_run(llm, num_waiting=6)
    assert outputs(generate_together(llm, jobs)) == expected
    assert restarts
    assert llm._engine.scheduler.num_preemptions

    assert sum(len(proposals) > 3 for proposals in proposals_by_input.values()) > 100
    for first, *repeats in proposals_by_input.values():
        for repeat in repeats:
            assert repeat.tokens == first.tokens
            assert repeat.confidences == pytest.approx(first.confidences, abs=1e-4)


def test_drafting_ahead_changes_no_draft_and_its_time_is_charged_to_the_next_steps_drafts(
    target_and_drafter, proposals_by_input
):
    target, drafter = target_and_drafter("dflash")
    jobs = [(prompt, replace(sampling, max_tokens=24)) for prompt, sampling in JOBS]
    jobs = [(prompt, sampling) for prompt, sampling in jobs if not sampling.penalized]
    llm = LLM(target, drafter=drafter, **SMALL_RINGS)
    steps = []
    observe = llm._engine.gate.observe
    llm._engine.gate.observe = lambda step: steps.append(step) or observe(step)
    ahead = generate_together(llm, jobs)
    assert sum(answer.speculation.accepted for answer in ahead) > 0
    followed = [(step.result.draft_ahead, after) for step, after in pairwise(steps) if step.result.draft_ahead]
    assert len(followed) > len(steps) / 2
    assert all(after.draft_seconds >= cost.seconds and after.draft_result.num_passes for cost, after in followed)

    llm._engine.executor._drafter = None
    assert [answer.speculation for answer in generate_together(llm, jobs)] == [answer.speculation for answer in ahead]
    assert all(len(proposals) >= 2 for proposals in proposals_by_input.values() if proposals[0].sequence_length > 2)
    for first, *repeats in proposals_by_input.values():
        assert all((each.tokens, each.confidences) == (first.tokens, first.confidences) for each in repeats)


@slow
@pytest.mark.parametrize("settings", [{"tp": 2}, {"tp": 2, "pp": 3}, {"resident_tokens": 256}], ids=str)
def test_the_stored_hidden_states_are_the_same_with_sharding_or_offloading(target_and_drafter, settings):
    # With pp=3, this drafter taps the first stage, the second stage and the final hidden state.
    target, drafter = target_and_drafter("dspark")

    def stored_states(**settings):
        _, runner = our_pass(target, chunk=40, drafter=drafter, threads=1, **settings)
        runner.hidden_states.publish()
        return runner.hidden_states.projections["default"].table.rows

    expected = stored_states()
    assert expected.any(1).sum() == len(TOKENS)
    torch.testing.assert_close(stored_states(**settings), expected, rtol=1e-3, atol=1e-3)


def with_fake_graphs(resolved):
    kernels = build_kernels(resolved)
    kernels.mock_capture = FakeCudaGraph(kernels).capture
    return kernels


@slow
def test_logits_match_upstream_on_the_gpu_kernels(tiny, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    target = tiny(**upstream.TARGET | {"num_attention_heads": 2})
    reference = DRAFTER_FORMATS["dflash"](tmp_path, target)
    tolerance = 0.3 if torch.cuda.is_available() else 2e-3  # a GPU computes in bf16, and the interpreter in float32
    settings = {"kernels": "gpu", "max_running": 1, "kv_cache_tokens": 32}
    if not torch.cuda.is_available():  # every pass and sampler then replays a graph, by a CUDA graph's rules
        monkeypatch.setattr("raydec.engine.startup.build.build_kernels", with_fake_graphs)
    assert_logits_match(
        monkeypatch, target, tmp_path, reference, num_drafts=2, prompt=TOKENS[:3], tolerance=tolerance, **settings
    )


@pytest.mark.parametrize("name", [pytest.param("dflash2", marks=slow), "eagle"])
def test_the_rejection_verifier_accepts_some_drafts_and_rejects_others(target_and_drafter, name):
    target, drafter = target_and_drafter(name)
    llm = LLM(target, drafter=drafter, verifier="rejection", depth=3)
    answer = llm.generate(TOKENS[:9], SamplingParams(max_tokens=200, temperature=2, seed=0, ignore_eos=True))
    assert 0 < answer.speculation.accepted < answer.speculation.drafted


def test_a_request_can_name_its_drafter_and_otherwise_each_is_tried(target_and_drafter):
    target, dflash = target_and_drafter("dflash")
    _, eagle = target_and_drafter("eagle")
    prompt = TOKENS[:20]
    _, sampling = JOBS[0]

    llm = LLM(target, drafter=dflash, drafters=f"chain={eagle}, copies=NGRAM", depth=3)
    for name, drafter in (("default", dflash), ("chain", eagle), ("copies", "ngram")):
        alone = LLM(target, drafter=drafter, depth=3).generate(prompt, sampling)
        assert llm.generate(prompt, sampling, drafter=name).speculation == alone.speculation
    with pytest.raises(RequestError, match="'chian' is not a drafter here; these are: default, chain, copies"):
        llm.generate("a", drafter="chian")

    llm = LLM(target, drafter=dflash, drafters=f"chain={eagle}")
    for _ in range(2):
        llm.generate(prompt, sampling)
    assert llm._engine.gate.speedups.read().keys() == {"default", "chain"}


def without_tensor(name):
    def damage(folder):
        path = Path(folder, "model.safetensors")
        save_file({key: tensor.clone() for key, tensor in load_file(path).items() if key != name}, path)

    return damage


def with_config(**changes):
    return lambda folder: edit_config(folder, **changes)


def with_dflash_config(**changes):
    def damage(folder):
        config = json.loads(Path(folder, "config.json").read_text())
        edit_config(folder, dflash_config=config["dflash_config"] | changes)

    return damage


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("dflash", with_config(vocab_size=400), "vocabulary size is 400, and this one's is 323"),
        ("dflash", with_config(hidden_size=32), "hidden size is 32, and this one's is 64"),
        ("dflash", with_config(num_target_layers=36), "layer count is 36"),
        ("dflash", with_dflash_config(target_layer_ids=[1, 6]), r"reads layers \[1, 6\], and the target has 6"),
        ("dflash", with_dflash_config(target_layer_ids=[1, 2]), r"fc.weight has shape \[64, 192\]"),
        ("dflash", with_dflash_config(mask_token_id=None), "mask_token_id must be an integer"),
        ("dflash", with_config(dflash_config=[1]), "a value of the wrong kind"),
        ("dflash", with_config(raydec={"version": 2}), "format version 2"),
        ("dflash", without_tensor("hidden_norm.weight"), "hidden_norm.weight is missing"),
        ("dflash2", with_config(architectures=["DFlashDraftModel"]), "is not part of the drafter"),
        ("dspark", with_config(markov_head_type="rnn"), "'rnn' is not supported"),
        ("eagle", without_tensor("d2t"), "needs a tensor d2t"),
        ("eagle", with_config(speculators_model_type="peagle"), "is of the kind peagle"),
    ],
)
def test_a_mismatched_checkpoint_is_refused(target_and_drafter, tmp_path, name, damage, message):
    target, drafter = target_and_drafter(name)
    copy = shutil.copytree(drafter, tmp_path / "drafter")
    damage(copy)
    with pytest.raises(SetupError, match=message):
        LLM(target, drafter=str(copy))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"drafter": "mtp"}, "has no MTP layer"),
        ({"drafters": "ngram"}, "takes NAME=DRAFTER"),
        ({"drafters": "a=ngram,a=mtp"}, "the name a is taken"),
        ({"drafters": "a=ngram", "drafter": "none"}, "can't be used with a drafter of none"),
    ],
)
def test_bad_drafter_settings_are_refused(tiny, settings, message):
    with pytest.raises(SetupError, match=message):
        LLM(tiny(), **settings)


@pytest.mark.parametrize("name", ["eagle", pytest.param("mtp", marks=slow)])
def test_a_replayed_chain_pass_drafts_what_an_eager_one_does(target_and_drafter, proposals_by_input, monkeypatch, name):
    model, drafter = target_and_drafter(name)
    for max_recorded_rows in (8, 0):
        monkeypatch.setattr(cpu_draft_runner, "_MAX_RECORDED_ROWS", max_recorded_rows)
        generate_together(LLM(model, drafter=drafter, **SMALL_RINGS), JOBS)
    assert proposals_by_input
    for proposals in proposals_by_input.values():
        assert len(proposals) >= 2
        assert len({(*each.tokens, *each.confidences) for each in proposals}) == 1
