"""The CPU's short cut for greedy drafts agrees with the kernels."""

import pytest
import torch

from raydec.core.sampling import SamplingParams
from raydec.core.scheduling.step_plan import SamplingInput
from raydec.drafters.draft_sampler import DraftSampler
from raydec_kernels import load_kernels

GREEDY = SamplingParams(temperature=0, seed=0)
THREE_ROWS = [SamplingInput(sampling=GREEDY, choice=0, prompt_length=1, position=1, history=[], drafts=[0, 0])]


@pytest.mark.parametrize(("width", "target_ids"), [(64, None), (48, None), (80, None), (32, torch.arange(32) * 2)])
def test_greedy_drafts_are_the_same_either_way(width, target_ids):
    sampler = DraftSampler(load_kernels("reference", threads=1), 64, False, target_ids)
    logits = 3 * torch.randn(3, width, generator=torch.Generator().manual_seed(0))
    logits[:, 64:] = 100  # the target has no such tokens
    unread = sampler.start(logits.clone(), [], THREE_ROWS)
    expected = sampler.read(unread, list(unread.tensors.values()))
    actual = sampler.sample(logits, [], THREE_ROWS)
    assert [each.token for each in actual] == [each.token for each in expected]
    assert [each.confidence for each in actual] == pytest.approx([each.confidence for each in expected], abs=1e-5)


def test_logits_that_are_not_numbers_give_no_confidence():
    sampler = DraftSampler(load_kernels("reference", threads=1), 64, False)
    assert [each.confidence for each in sampler.sample(torch.full((3, 64), torch.nan), [], THREE_ROWS)] == [0, 0, 0]
