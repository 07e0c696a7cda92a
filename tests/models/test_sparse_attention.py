"""What is particular to attention over the keys that an indexer selects."""

import pytest
import torch

from raydec import LLM, SamplingParams, SetupError
from raydec.models.config import read_spec
from raydec.models.sharding import Shard, all_shards
from raydec.models.sizes import kv_bytes_per_token, rank_work
from raydec.models.weights.source import locate_model
from tests.engine.workload import output_of
from tests.models.passes import TOKENS, assert_same_logits, our_logits, our_pass


def test_the_selection_changes_the_logits_only_past_top_k_tokens(tiny):
    sparse = our_logits(tiny("deepseek_v32"), TOKENS[:40])
    dense = our_logits(tiny("deepseek_v32", index_topk=40), TOKENS[:40])
    assert torch.equal(sparse[:21], dense[:21])
    assert (sparse[30:] - dense[30:]).abs().max() > 0.1


def test_ties_are_broken_alike_in_any_batch_and_on_any_back_end(tiny):
    folder = tiny("deepseek_v32", index_n_heads=1, index_topk=5)  # about half of the scores are exactly 0
    whole = our_logits(folder, TOKENS[:40])
    assert torch.equal(whole, our_logits(folder, TOKENS[:40], chunk=3))
    assert_same_logits(whole, our_logits(folder, TOKENS[:40], kernels="reference"))


def test_the_indexers_keys_come_back_from_host_memory_with_their_pages(tiny):
    llm = LLM(tiny("glm_moe_dsa"), kv_cache_tokens=96, max_running=1, host_cache_gb=1)
    sampling = SamplingParams(seed=1, max_tokens=8, logprobs=1, ignore_eos=True)
    first = llm.generate(TOKENS[:70], sampling)
    llm.generate(TOKENS[70:], sampling)
    again = llm.generate(TOKENS[:70], sampling)
    assert again.cached_tokens == 64
    assert output_of(again) == output_of(first)


def test_layers_that_share_a_selection_stay_in_one_stage(tiny):
    spec = read_spec(locate_model(tiny("glm_moe_dsa")))
    assert [shard.local_layers(spec) for shard in all_shards(1, 2, False)] == [range(3, 4), range(3)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pp": 3}, "would leave a stage empty"),
        ({"tp": 2, "decode_context_parallel": True}, "decode_context_parallel can't be used with sparse attention"),
        ({"resident_tokens": 64}, "resident_tokens can't be used with sparse attention"),
    ],
)
def test_a_layout_that_it_cannot_take_is_refused(tiny, settings, message):
    with pytest.raises(SetupError, match=message):
        our_pass(tiny("glm_moe_dsa"), **settings)


def test_only_the_indexers_read_the_whole_context(tiny):
    spec = read_spec(locate_model(tiny("glm_moe_dsa")))
    index_bytes = 2 * 12
    latent_bytes = 4 * (28 + 8)
    assert kv_bytes_per_token(spec, Shard(), element_bytes=1) == index_bytes + latent_bytes
    reads = {cache.window: cache.bytes for cache in rank_work(spec, (Shard(),), 1).caches}
    assert reads == {0: index_bytes, 21: latent_bytes}
