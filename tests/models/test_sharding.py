"""Compares every family, on TP and PP layouts, with the unsharded model in transformers."""

import pytest
import torch

from tests.checkpoints import FAMILIES, FRONTIER
from tests.models.marks import slow_except
from tests.models.passes import TOKENS, assert_same_logits, our_logits, their_logits

CASES = [(family, {"tp": tp}) for family in FAMILIES for tp in (2, 4, 8)]
CASES += [(family, {"pp": 2}) for family in FAMILIES]
CASES += [(family, {"tp": 4, "expert_parallel": True}) for family in [*FRONTIER, "granitemoe"]]
CASES += [("laguna", {"tp": 2, "pp": 3}), ("qwen3_5_text", {"tp": 2, "pp": 2})]
EVERYDAY_CASES = [
    ("llama", {"tp": 4}),  # more ranks than KV heads, and biases that only one rank may add
    ("deepseek_v3", {"tp": 4, "expert_parallel": True}),
    ("gpt_oss", {"tp": 2}),  # interleaved expert rows, and a sliding window
    ("qwen3_5_text", {"tp": 2, "pp": 2}),  # recurrent layers, and a tied LM head on a stage without the embedding
]


@pytest.mark.parametrize("case", slow_except(CASES, EVERYDAY_CASES), ids=lambda case: f"{case[0]}-{case[1]}")
def test_sharded_logits_match_and_have_the_same_bits_however_the_prompt_is_chunked(tiny, case):
    family, layout = case
    prompt = TOKENS[:45]
    sharded = our_logits(tiny(family), prompt, **layout)
    assert_same_logits(sharded, their_logits(tiny(family), tokens=prompt))
    assert torch.equal(sharded, our_logits(tiny(family), prompt, chunk=7, max_batch_tokens=7, **layout))
