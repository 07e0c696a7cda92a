"""Compares the logits that a learned drafter computes inside a running engine with those of a reference."""

from collections import defaultdict

import pytest
import torch

from raydec import LLM, SamplingParams
from raydec.drafters.draft_sampler import DraftSampler
from tests.checkpoints import oracle
from tests.models.passes import TOKENS


@torch.no_grad()
def assert_logits_match(
    monkeypatch, target, drafter, reference, num_drafts=5, prompt=TOKENS[:37], tolerance=2e-3, **settings
):
    """Generates enough tokens for up to `num_drafts` drafts, and checks the logits of every one."""
    llm = LLM(target, drafter=str(drafter), depth=4, max_batch_tokens=16, **settings)
    drafts_by_length = {}  # by the length of the sequence that the draft extends
    logits_by_length = defaultdict(list)
    sample = DraftSampler.sample

    def record_and_sample(self, logits, drafts, sampling_inputs):
        length = len(drafts[0].request.tokens)
        drafts_by_length[length] = drafts[0]
        logits_by_length[length].append(self._to_target_vocab(logits.clone()).cpu())
        return sample(self, logits, drafts, sampling_inputs)

    monkeypatch.setattr(DraftSampler, "sample", record_and_sample)
    sampling = SamplingParams(max_tokens=num_drafts + 2, temperature=0, ignore_eos=True)
    tokens = prompt + llm.generate(prompt, sampling).tokens

    target_model = oracle(target)
    assert len(drafts_by_length) >= min(num_drafts, 3)
    for length, draft in drafts_by_length.items():
        hidden_states = target_model(torch.tensor([tokens[: length - 1]]), output_hidden_states=True).hidden_states
        actual = torch.cat(logits_by_length[length])
        expected = reference(hidden_states, tokens[:length], draft.tokens)[: len(actual)]
        assert len(actual) == len(draft.tokens) > 0
        torch.testing.assert_close(actual.log_softmax(-1), expected.log_softmax(-1), rtol=1e-3, atol=tolerance)
        if hasattr(reference, "confidences"):
            assert draft.confidences == pytest.approx(reference.confidences[: len(actual)].tolist(), abs=tolerance)
