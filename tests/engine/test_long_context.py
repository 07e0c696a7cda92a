"""What must not grow with the context, and the resident budget."""

import random
from dataclasses import replace

import pytest
import torch

from raydec import LLM, SamplingParams
from raydec.core.scheduling.step_plan import Segment
from raydec.core.speculation.proposal import DraftBudget, DraftRequest
from raydec.models.batch import build_batch
from raydec.models.capacity import CacheConfig, Residency
from raydec.models.layers.kv_cache import RingCache
from raydec.models.layers.resident_cache import ResidentCache
from raydec_kernels import load_kernels
from tests.checkpoints import VOCAB
from tests.engine.test_same_tokens import essence

PROMPT = random.Random(0).choices(range(3, VOCAB), k=900)
OPTIONS = SamplingParams(max_tokens=100, seed=1, ignore_eos=True, logprobs=0)


def test_a_ring_is_the_window_and_one_step_whatever_the_context(tiny):
    for tokens in (256, 65536):
        llm = LLM(tiny("laguna"), kv_cache_tokens=tokens, max_batch_tokens=41, max_running=3, state_snapshots=2)
        rings = [cache for cache in llm._engine.executor.runner.caches if isinstance(cache, RingCache)]
        assert [len(ring.pages.keys) * 16 for ring in rings] == [(3 + 2) * (24 - 1 + 41)] * 2


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "laguna"])
def test_a_draft_model_holds_a_bounded_ring_and_reads_each_token_once(tiny, family):
    llm = LLM(tiny(family), drafter=tiny(family), depth=3, draft_context=64, max_running=1)
    drafter, held, read = llm._engine.drafter, [], []
    run = drafter._runner.run

    def watch(segments):
        held.append(drafter.pool.num_pages - drafter.pool.num_free)
        read.append(sum(len(segment.tokens) for segment in segments))
        return run(segments)

    drafter._runner.run = watch
    done = llm.generate(PROMPT, OPTIONS)
    assert essence(done) == essence(LLM(tiny(family), drafter="none", max_running=1).generate(PROMPT, OPTIONS))
    assert done.speculation.drafted > 2 * done.speculation.steps  # it drafts to the end
    assert drafter.pool.num_pages * 16 < 512
    assert max(held[-50:]) <= 64 // 16 + 3
    assert sum(read) <= (384 + 80 if family == "llama" else len(PROMPT)) + 100 + 2 * done.speculation.drafted
    drafter.pool.audit([])


def test_a_sliding_draft_model_drafts_as_one_that_saw_only_its_window(tiny):
    """With one layer, a key doesn't depend on the tokens before it. So the dropped ones can't matter."""
    model = tiny("llama", num_hidden_layers=1)
    llm, drafts = LLM(model, drafter=model, depth=3, draft_context=64, prefix_cache=False), []
    drafter = llm._engine.drafter
    for middle, recent in [(3, 5), (4, 5), (4, 6)]:
        tokens = PROMPT[:16] + [middle] * 200 + [recent] * 150 + PROMPT[:8]
        ask = DraftRequest("a", tokens, 1, replace(OPTIONS, temperature=0), 0, 3, DraftBudget())
        drafter.propose([replace(ask, tokens=[*tokens[:-1], 7])], 0.0)
        drafts.append(drafter.propose([replace(ask, tokens=[*tokens[:-1], 7, 9])], 0.0).proposals[0].confidences)
        drafter.release("a")
    assert drafts[0] == drafts[1] != drafts[2]


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "laguna"])
@pytest.mark.parametrize("dtype", ["auto", "fp8"])
def test_a_budget_changes_nothing_until_it_is_passed(tiny, family, dtype):
    settings = {"max_running": 2, "max_batch_tokens": 50, "depth": 3, "kv_cache_dtype": dtype}
    exact, budgeted = LLM(tiny(family), **settings), LLM(tiny(family), resident_tokens=256, **settings)
    prompts = [PROMPT[:150], PROMPT[:90] + [5] * 40, PROMPT[:150]]
    for ours, theirs in zip(*(llm.generate_batch(prompts, OPTIONS) for llm in (budgeted, exact)), strict=True):
        assert essence(ours) == essence(theirs)
    assert ours.cached_tokens
    long = budgeted.generate(PROMPT, OPTIONS)
    assert len(long.tokens) == 100
    assert long.logprobs != exact.generate(PROMPT, OPTIONS).logprobs


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_each_head_recalls_the_page_that_its_query_wants(name):
    kernels, pages = load_kernels(name, 1), list(reversed(range(40)))
    cache_config = CacheConfig(pages=40, step_tokens=32, residency=Residency(recent=1, chosen=3))
    cache = ResidentCache(kernels, kernels.new_cache(40, 2, 16), cache_config)
    assert len(cache.device.keys) == 6
    qkv = torch.randn(640, 3, 2, 16, generator=torch.Generator().manual_seed(0)) / 10
    needles = {(0, 3): 100, (1, 3): 200, (0, 7): 300, (1, 7): 70}  # (head, direction) -> position
    for (head, direction), position in needles.items():
        qkv[position, 1, head, direction], qkv[position, 2, head] = 8, position
    qkv[544:576, 0, :, 3] = qkv[608:, 0, :, 7] = 8
    outputs, unturned = [], torch.tensor([[1.0, 0.0]] * 640)
    for start in range(0, 640, 32):
        batch = build_batch([Segment("a", [0] * 32, start, pages, 0)], 0, False)
        queries = kernels.rope_store(qkv[start : start + 32].flatten(1), batch.paged, unturned, None, 0.0, cache.pages)
        outputs.append(kernels.attend(queries, *cache.visible(batch, queries, 0.5), 0.5)[-1, ::16])
    assert (outputs[17].round().tolist(), outputs[19].round().tolist()) == ([100, 200], [300, 70])
