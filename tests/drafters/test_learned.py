"""A learned drafter drafts the same whatever else happens, and one that doesn't suit its target is refused."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from raydec import LLM, SamplingParams
from raydec.core.errors import RequestError, SetupError
from raydec.drafters.learned import LearnedDrafter
from raydec.engine.startup.build import build_inline_drafter
from tests.checkpoints import edit_config
from tests.drafters import makers
from tests.drafters.test_against_makers import MAKERS, compare
from tests.engine.test_same_tokens import JOBS, essence, together
from tests.models.passes import TOKENS, our_pass

KINDS = ["dflash", "dflash2", "dspark", "eagle", "mtp"]
SETTINGS = {"depth": 3, "draft_context": 32}  # so that the rings go round


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    @cache
    def make(kind):
        folder = tmp_path_factory.mktemp("drafter")
        if kind == "mtp":
            makers.make_mtp(folder, "deepseek_v3")
            return str(folder), "mtp"
        MAKERS[kind](folder, tiny(**makers.TARGET))
        return tiny(**makers.TARGET), str(folder)

    return make


@pytest.fixture
def drafts(monkeypatch):
    """Every draft that is made, by all that it may depend on."""
    made, propose = {}, LearnedDrafter.propose

    def listen(self, draft_requests, timeout):
        drafted, by_id = propose(self, draft_requests, timeout), {ask.request_id: ask for ask in draft_requests}
        for proposal in drafted.proposals:
            ask = by_id[proposal.request_id]
            key = repr(ask.sampling), ask.prompt_length, ask.depth, *ask.tokens
            made.setdefault(key, []).append((proposal.tokens, pytest.approx(proposal.confidences, abs=1e-4)))
        return drafted

    monkeypatch.setattr(LearnedDrafter, "propose", listen)
    return made


@pytest.mark.parametrize("kind", KINDS)
def test_drafts_are_the_same_alone_in_a_crowd_from_the_cache_and_after_a_restart(pair, drafts, kind):
    (target, drafter), jobs = pair(kind), [(prompt, replace(options, max_tokens=24)) for prompt, options in JOBS]
    plain = together(LLM(target, drafter="none"), jobs)
    llm = LLM(target, drafter=drafter, prefix_cache=False, **SETTINGS)
    alone = [llm.generate(*job) for job in jobs]
    assert [*map(essence, alone)] == [*map(essence, plain)]
    assert sum(done.speculation.accepted for done in alone) > 0

    llm = LLM(target, drafter=drafter, max_batch_tokens=200, **SETTINGS)
    for _ in range(2):
        crowd = together(llm, jobs)
        assert [done.speculation for done in crowd] == [done.speculation for done in alone]
    assert any(done.cached_tokens for done in crowd)

    llm = LLM(target, drafter=drafter, kv_cache_tokens=176, max_batch_tokens=23, max_running=5, **SETTINGS)
    engine, step = llm._engine, llm._engine.step

    def restart_once():
        if len(engine.scheduler.waiting) == 6 == restart_once.left:
            engine.drafter, restart_once.left = build_inline_drafter(llm._resolved, engine.executor.runner), 0
        return step()

    restart_once.left, engine.step = 6, restart_once
    assert [*map(essence, together(llm, jobs))] == [*map(essence, plain)]
    assert engine.scheduler.preemptions and not restart_once.left
    assert sum(len(made) > 3 for made in drafts.values()) > 100
    assert all(again[0] == made[0][0] and again[1].expected == made[0][1] for made in drafts.values() for again in made)


@pytest.mark.parametrize("layout", [{"tp": 2}, {"tp": 2, "pp": 3}, {"resident_tokens": 256}], ids=str)
def test_any_layout_stores_the_same_states(pair, layout):
    def stored(**layout):
        _, runner = our_pass(target, chunk=40, drafter=drafter, threads=1, **layout)
        runner.hidden_states.publish()
        return runner.hidden_states.readers["default"].table.rows

    target, drafter = pair("dspark")  # which taps the first stage, the second and the final state
    expected = stored()
    assert expected.any(1).sum() == len(TOKENS)
    torch.testing.assert_close(stored(**layout), expected, rtol=1e-3, atol=1e-3)


def test_on_the_gpu_kernels(tiny, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    target = tiny(**makers.TARGET | {"num_attention_heads": 2})
    reference, tolerance = MAKERS["dflash"](tmp_path, target), 0.3 if torch.cuda.is_available() else 2e-3
    settings = {"kernels": "gpu", "max_running": 1, "kv_cache_tokens": 32, "tolerance": tolerance}
    compare(monkeypatch, target, tmp_path, reference, 1, TOKENS[:3], **settings)


@pytest.mark.parametrize("kind", ["dflash2", "eagle"])
def test_under_the_rejection_rule(pair, kind):
    target, drafter = pair(kind)
    done = LLM(target, drafter=drafter, verifier="rejection", depth=3).generate(
        TOKENS[:9], SamplingParams(max_tokens=200, temperature=2, seed=0, ignore_eos=True)
    )
    assert 0 < done.speculation.accepted < done.speculation.drafted


def test_a_request_names_its_drafter_or_gets_the_one_that_gains_most(pair):
    (target, block), (_, chain), options = pair("dflash"), pair("eagle"), JOBS[0][1]
    llm = LLM(target, drafter=block, drafters=f"chain={chain}, copies=NGRAM", depth=3)
    for name, drafter in (("default", block), ("chain", chain), ("copies", "ngram")):
        alone = LLM(target, drafter=drafter, depth=3).generate(TOKENS[:20], options)
        assert llm.generate(TOKENS[:20], options, drafter=name).speculation == alone.speculation
    with pytest.raises(RequestError, match="'chian' is not a drafter here; these are: default, chain, copies"):
        llm.generate("a", drafter="chian")
    llm = LLM(target, drafter=block, drafters=f"chain={chain}")
    for _ in range(2):
        llm.generate(TOKENS[:20], options)
    assert llm._engine.gate.speedups.read().keys() == {"default", "chain"}


def _without(folder, name):
    tensors = load_file(path := Path(folder, "model.safetensors"))
    save_file({key: value.clone() for key, value in tensors.items() if key != name}, path)


def _with_own(folder, **changes):
    edit_config(folder, dflash_config=json.loads(Path(folder, "config.json").read_text())["dflash_config"] | changes)


@pytest.mark.parametrize(
    ("kind", "spoil", "words"),
    [
        ("dflash", lambda f: edit_config(f, vocab_size=400), "vocabulary size is 400, and this one's is 323"),
        ("dflash", lambda f: edit_config(f, hidden_size=32), "hidden size is 32, and this one's is 64"),
        ("dflash", lambda f: edit_config(f, num_target_layers=36), "layer count is 36"),
        ("dflash", lambda f: _with_own(f, target_layer_ids=[1, 6]), r"reads layers \[1, 6\], and the target has 6"),
        ("dflash", lambda f: _with_own(f, target_layer_ids=[1, 2]), r"fc.weight has shape \[64, 192\]"),
        ("dflash", lambda f: _with_own(f, mask_token_id=None), "mask_token_id must be an integer"),
        ("dflash", lambda f: edit_config(f, dflash_config=[1]), "a value of the wrong kind"),
        ("dflash", lambda f: edit_config(f, raydec={"version": 2}), "format version 2"),
        ("dflash", lambda f: _without(f, "hidden_norm.weight"), "hidden_norm.weight is missing"),
        ("dflash2", lambda f: edit_config(f, architectures=["DFlashDraftModel"]), "is not part of the drafter"),
        ("dspark", lambda f: edit_config(f, markov_head_type="rnn"), "'rnn' is not supported"),
        ("eagle", lambda f: _without(f, "d2t"), "needs a tensor d2t"),
        ("eagle", lambda f: edit_config(f, speculators_model_type="peagle"), "is of the kind peagle"),
    ],
)
def test_a_mismatch_is_refused(tiny, tmp_path, kind, spoil, words):
    MAKERS[kind](tmp_path, tiny(**makers.TARGET))
    spoil(tmp_path)
    with pytest.raises(SetupError, match=words):
        LLM(tiny(**makers.TARGET), drafter=str(tmp_path))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"drafter": "mtp"}, "has no MTP layer"),
        ({"drafters": "ngram"}, "takes NAME=DRAFTER"),
        ({"drafters": "a=ngram,a=mtp"}, "the name a is taken"),
        ({"drafters": "a=ngram", "drafter": "none"}, "can't be used with a drafter of none"),
    ],
)
def test_bad_settings(tiny, settings, words):
    with pytest.raises(SetupError, match=words):
        LLM(tiny(), **settings)
