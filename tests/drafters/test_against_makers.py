"""Through the whole engine, round after round, a learned drafter's logits are those of its makers' code."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import pytest
import torch

from raydec import LLM, SamplingParams
from raydec.drafters import learned
from raydec.drafters.draft_sampler import DraftSampler
from raydec.engine.startup import resolve
from tests.checkpoints import oracle
from tests.drafters import makers
from tests.models.passes import TOKENS

DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 6, "selector_top_k": 5}
SCALED = {"input_embedding_scale": 3.0, "output_multiplier": 0.7, "final_logit_softcapping": 2.0}
MAKERS = {
    "dflash": partial(makers.make_dflash, target_layer_ids=[4, 0, 5]),
    "dflash, with the usual taps and a window": partial(makers.make_dflash, layer=makers.SLIDING, **SCALED),
    "dflash, causal and with biases": partial(makers.make_dflash, layer={"is_causal": True, "attention_bias": True}),
    "dflash2": partial(makers.make_dflash, kind="DFlash2DraftModel", **DFLASH2),
    "laguna": makers.make_laguna,
    "dspark": makers.make_dspark,
    "dspark, from DeepSpec": partial(makers.make_dspark, deepspec=True),
    "eagle": partial(makers.make_eagle, taps=[1, 2, 5], fc_norm=True, norm_before_residual=True, qwen=True),
    "eagle, normed": partial(makers.make_eagle, taps=[0, 4], norm_before_fc=True, norm_output=True),
    "eagle, from SpecForge": partial(makers.make_eagle, specforge=True, taps=[1, 2, 5]),
    "eagle, with the usual taps": partial(makers.make_eagle, specforge=True),
}


@torch.no_grad()
def compare(monkeypatch, target, drafter, reference, tokens=5, prompt=TOKENS[:37], tolerance=2e-3, **settings):
    llm, rounds, pick = (
        LLM(target, drafter=str(drafter), depth=4, max_batch_tokens=16, **settings),
        {},
        DraftSampler.__call__,
    )
    heard = defaultdict(list)

    def listen(self, logits, drafts, draws):
        rounds[len(drafts[0].draft_request.tokens)] = drafts[0]
        heard[len(drafts[0].draft_request.tokens)].append(self._widened(logits.clone()).cpu())
        return pick(self, logits, drafts, draws)

    monkeypatch.setattr(DraftSampler, "__call__", listen)
    whole = prompt + llm.generate(prompt, SamplingParams(max_tokens=tokens + 2, temperature=0, ignore_eos=True)).tokens
    model = oracle(target)
    assert len(rounds) >= min(tokens, 3)
    for length, draft in rounds.items():
        states = model(torch.tensor([whole[: length - 1]]), output_hidden_states=True).hidden_states
        ours, theirs = torch.cat(heard[length]), reference(states, whole[:length], draft.tokens)
        assert len(ours) == len(draft.tokens) > 0
        torch.testing.assert_close(ours.log_softmax(-1), theirs[: len(ours)].log_softmax(-1), rtol=1e-3, atol=tolerance)
        if hasattr(reference, "confidences"):
            assert draft.confidences == pytest.approx(reference.confidences[: len(ours)].tolist(), abs=tolerance)


@pytest.mark.parametrize("kind", MAKERS)
def test_logits(tiny, tmp_path, monkeypatch, kind):
    compare(monkeypatch, target := tiny(**makers.TARGET), tmp_path, MAKERS[kind](tmp_path, target))


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe_text"])
def test_mtp_logits(tmp_path, monkeypatch, family):
    compare(monkeypatch, str(tmp_path), "mtp", makers.make_mtp(tmp_path, family))


@pytest.mark.parametrize("kind", ["dflash", "eagle"])
@pytest.mark.parametrize("shift", ["layer", "position"])
def test_a_tap_that_is_off_by_one_is_caught(tiny, tmp_path, monkeypatch, kind, shift):
    read, slots_of = resolve.read_learned, learned.slots_of

    def misread(*arguments):
        network, sizes = read(*arguments)
        return network, replace(sizes, taps=(sizes.taps[0] - 1, *sizes.taps[1:]))

    if shift == "layer":
        monkeypatch.setattr(resolve, "read_learned", misread)
    else:
        monkeypatch.setattr(learned, "slots_of", lambda pages, span: slots_of(pages, [max(at - 1, 0) for at in span]))
    with pytest.raises(AssertionError, match="not close"):
        compare(monkeypatch, target := tiny(**makers.TARGET), tmp_path, MAKERS[kind](tmp_path, target))
