"""Compares the logits that a learned drafter computes inside a running engine with those of a reference."""

import pytest
import torch

from raydec import LLM, SamplingParams
from raydec.drafters.draft_sampler import DraftSampler, PartialDraft
from raydec.drafters.learned import LearnedDrafter
from tests.checkpoints import oracle
from tests.models.passes import TOKENS


class HiddenStates(list):
    """transformers' hidden states. In `of_engines` the last is from before the final norm, as in vLLM."""


def generate_in_one_process(target, prompt, sampling, **settings):
    return LLM(target, **settings).generate(prompt, sampling).tokens


def record_drafts(monkeypatch):
    """Returns a dictionary that gets each draft and its logits, by the length of the sequence that it extends."""
    # A CPU quantises the drafters that raydec trained, which no reference does.
    unquantised = {"chain": "none", "block": "none"}
    monkeypatch.setattr("raydec.engine.startup.drafter_kinds.learned._TRAINED_CPU_FORMATS", unquantised)
    drafts = {}
    unclaimed_logits = []  # a block that is drafted ahead is sampled before its `propose`
    start = DraftSampler._start
    likeliest = DraftSampler._likeliest
    to_proposal = PartialDraft.to_proposal
    propose = LearnedDrafter.propose

    def record_and_start(self, logits, *arguments):
        unclaimed_logits.append(self._to_target_vocab(logits.clone()).cpu())
        return start(self, logits, *arguments)

    def record_and_choose(self, row):
        unclaimed_logits.append(self._to_target_vocab(torch.tensor(row)[None]))
        return likeliest(self, row)

    def claim_logits(draft):
        if draft.request.sampling.max_tokens:  # the warm-up's requests have none
            drafts[len(draft.request.tokens)] = (draft, torch.cat(unclaimed_logits)[: len(draft.tokens)])
        return to_proposal(draft)

    def propose_and_forget(self, *arguments, **options):
        result = propose(self, *arguments, **options)
        unclaimed_logits.clear()
        return result

    monkeypatch.setattr(DraftSampler, "_start", record_and_start)
    monkeypatch.setattr(DraftSampler, "_likeliest", record_and_choose)
    monkeypatch.setattr(PartialDraft, "to_proposal", claim_logits)
    monkeypatch.setattr(LearnedDrafter, "propose", propose_and_forget)
    return drafts


@torch.no_grad()
def assert_logits_match(
    monkeypatch,
    target,
    drafter,
    reference,
    num_drafts=5,
    prompt=TOKENS[:37],
    tolerance=2e-3,
    generate=generate_in_one_process,
    **settings,
):
    """Generates enough tokens for up to `num_drafts` drafts, and checks the logits of every one."""
    drafts = record_drafts(monkeypatch)
    sampling = SamplingParams(max_tokens=num_drafts + 2, temperature=0, ignore_eos=True)
    tokens = prompt + generate(target, prompt, sampling, drafter=str(drafter), depth=4, max_batch_tokens=16, **settings)

    target_model = oracle(target)
    last_outputs = []
    target_model.model.norm.register_forward_pre_hook(lambda module, inputs: last_outputs.append(inputs[0]))
    assert len(drafts) >= min(num_drafts, 3)
    for length, (draft, actual) in drafts.items():
        hidden_states = target_model(torch.tensor([tokens[: length - 1]]), output_hidden_states=True).hidden_states
        hidden_states = HiddenStates(hidden_states)
        hidden_states.of_engines = [*hidden_states[:-1], last_outputs[-1]]
        expected = reference(hidden_states, tokens[:length], draft.tokens)[: len(actual)]
        assert len(actual) == len(draft.tokens) > 0
        torch.testing.assert_close(actual.log_softmax(-1), expected.log_softmax(-1), rtol=1e-3, atol=tolerance)
        if hasattr(reference, "confidences"):
            assert draft.confidences == pytest.approx(reference.confidences[: len(actual)].tolist(), abs=tolerance)
