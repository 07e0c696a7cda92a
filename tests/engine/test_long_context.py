"""Caches that must not grow with the context, and the approximate attention of `resident_tokens`."""

import random
from dataclasses import replace

import pytest
import torch

from raydec import LLM, SamplingParams
from raydec.core.scheduling.step_plan import Segment
from raydec.core.speculation.proposal import MAX_DRAFTER_PREFILL_TOKENS, DraftBudget, DraftRequest
from raydec.models.batch import build_batch
from raydec.models.cache_config import CacheConfig, Residency
from raydec.models.layers.kv_cache import RingCache
from raydec.models.layers.resident_cache import ResidentCache
from raydec_kernels import PAGE_SIZE, load_kernels
from tests.checkpoints import VOCAB
from tests.engine.workload import output_of, outputs_of

PROMPT = random.Random(0).choices(range(3, VOCAB), k=900)
SAMPLING = SamplingParams(max_tokens=100, seed=1, ignore_eos=True, logprobs=0)


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def test_a_ring_holds_the_window_and_one_step_whatever_the_cache_size(tiny):
    window = 24
    num_state_slots = 3 + 2  # running sequences and snapshots
    for kv_cache_tokens in (256, 65536):
        llm = LLM(
            tiny("laguna"), kv_cache_tokens=kv_cache_tokens, max_batch_tokens=41, max_running=3, state_snapshots=2
        )
        rings = [cache for cache in llm._engine.executor.runner.caches if isinstance(cache, RingCache)]
        assert [len(ring.pages.keys) * PAGE_SIZE for ring in rings] == [num_state_slots * (window - 1 + 41)] * 2


@pytest.mark.parametrize("family", ["llama", *slow("qwen3_5_text", "laguna")])
def test_a_draft_model_holds_a_bounded_cache_and_computes_each_token_once(tiny, family):
    llm = LLM(tiny(family), drafter=tiny(family), depth=3, draft_context=64, max_running=1)
    drafter = llm._engine.drafter
    run = drafter._runner.run
    pages_in_use = []
    rows_computed = []

    def run_and_record(segments):
        pages_in_use.append(drafter.pool.num_pages - drafter.pool.num_free)
        rows_computed.append(sum(len(segment.tokens) for segment in segments))
        return run(segments)

    drafter._runner.run = run_and_record
    completion = llm.generate(PROMPT, SAMPLING)
    plain = LLM(tiny(family), drafter="none", max_running=1).generate(PROMPT, SAMPLING)
    assert output_of(completion) == output_of(plain)
    assert completion.speculation.drafted > 2 * completion.speculation.steps  # it drafts to the end
    assert drafter.pool.num_pages * PAGE_SIZE < 512
    assert max(pages_in_use[-50:]) <= 64 // PAGE_SIZE + 3
    # Only a model without state slots may skip the middle of the prompt.
    max_prefill = MAX_DRAFTER_PREFILL_TOKENS + 80 if family == "llama" else len(PROMPT)
    assert sum(rows_computed) <= max_prefill + 100 + 2 * completion.speculation.drafted
    drafter.pool.audit([])


def test_a_draft_model_ignores_the_tokens_before_its_window(tiny):
    """With one layer, a key does not depend on the tokens before it, so evicted tokens can have no effect at all."""
    model = tiny("llama", num_hidden_layers=1)
    drafter = LLM(model, drafter=model, depth=3, draft_context=64, prefix_cache=False)._engine.drafter

    def confidences(old_token, recent_token):
        tokens = PROMPT[:16] + [old_token] * 200 + [recent_token] * 150 + PROMPT[:7] + [7]
        request = DraftRequest("a", tokens, 1, replace(SAMPLING, temperature=0), 0, depth=3, budget=DraftBudget())
        drafter.propose([request], 0.0)
        (proposal,) = drafter.propose([replace(request, tokens=[*tokens, 9])], 0.0).proposals
        drafter.release("a")
        return proposal.confidences

    assert confidences(3, 5) == confidences(4, 5) != confidences(4, 6)


@pytest.mark.parametrize("family", ["llama", *slow("deepseek_v3", "laguna")])
@pytest.mark.parametrize("dtype", ["auto", *slow("fp8")])
def test_resident_tokens_changes_nothing_until_a_sequence_is_longer(tiny, family, dtype):
    settings = {"max_running": 2, "max_batch_tokens": 50, "depth": 3, "kv_cache_dtype": dtype}
    exact = LLM(tiny(family), **settings)
    approximate = LLM(tiny(family), resident_tokens=256, **settings)

    short_prompts = [PROMPT[:150], PROMPT[:90] + [5] * 40, PROMPT[:150]]
    completions = approximate.generate_batch(short_prompts, SAMPLING)
    assert outputs_of(completions) == outputs_of(exact.generate_batch(short_prompts, SAMPLING))
    assert completions[-1].cached_tokens

    long_completion = approximate.generate(PROMPT, SAMPLING)
    assert len(long_completion.tokens) == 100
    assert long_completion.logprobs != exact.generate(PROMPT, SAMPLING).logprobs


@pytest.mark.parametrize("name", ["cpu", *slow("reference")])
def test_each_head_recalls_the_page_that_matches_its_query(name):
    kernels = load_kernels(name, 1)
    pages = list(reversed(range(40)))
    cache_config = CacheConfig(num_pages=40, max_step_tokens=32, residency=Residency(recent_pages=1, selected_pages=3))
    cache = ResidentCache(kernels, kernels.new_cache(40, 2, 16), cache_config)
    assert len(cache.device_pages.keys) == 6

    # [position, (query, key, value), head, dimension]. A needle's key points along one axis; its value is its position.
    qkv = torch.randn(640, 3, 2, 16, generator=torch.Generator().manual_seed(0)) / 10
    needles = {(0, 3): 100, (1, 3): 200, (0, 7): 300, (1, 7): 70}  # (head, axis) to position
    for (head, axis), position in needles.items():
        qkv[position, 1, head, axis] = 8
        qkv[position, 2, head] = position
    qkv[544:576, 0, :, 3] = 8  # the queries of chunk 17
    qkv[608:, 0, :, 7] = 8  # and of chunk 19

    no_rotation = torch.tensor([[1.0, 0.0]] * 640)
    outputs = []
    for start in range(0, 640, 32):
        batch = build_batch([Segment("a", [0] * 32, start, pages, 0)], 0, False)
        chunk = qkv[start : start + 32].flatten(1)
        queries = kernels.rope_store(chunk, batch.paged, no_rotation, None, 0.0, cache.pages)
        outputs.append(kernels.attend(queries, *cache.prepare_attention(batch, queries, 0.5), 0.5)[-1, ::16])
    assert outputs[17].round().tolist() == [100, 200]
    assert outputs[19].round().tolist() == [300, 70]
