"""Every family's shards against transformers."""

import pytest
import torch

from tests.checkpoints import FAMILIES, FRONTIER
from tests.models.passes import TOKENS, assert_same_logits, our_logits, their_logits

LAYOUTS = [(family, {"tp": tp}) for family in FAMILIES for tp in (2, 4, 8)]
LAYOUTS += [(family, {"pp": 2}) for family in FAMILIES]
LAYOUTS += [(family, {"tp": 4, "expert_parallel": True}) for family in [*FRONTIER, "granitemoe"]]
LAYOUTS += [("laguna", {"tp": 2, "pp": 3}), ("qwen3_5_text", {"tp": 2, "pp": 2})]


@pytest.mark.parametrize(("family", "layout"), LAYOUTS, ids=str)
def test_shards_add_up_to_the_whole_whatever_the_chunks(tiny, family, layout):
    sharded = our_logits(tiny(family), TOKENS[:45], **layout)
    assert_same_logits(sharded, their_logits(tiny(family), tokens=TOKENS[:45]))
    assert torch.equal(sharded, our_logits(tiny(family), TOKENS[:45], 7, max_batch_tokens=7, **layout))
