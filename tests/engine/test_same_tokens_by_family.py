"""The output is also bit for bit the same in families that have MLA, sliding windows or recurrent state."""

import functools
from dataclasses import replace

import pytest

from raydec import LLM
from tests.checkpoints import FRONTIER
from tests.engine.workload import (
    FILTERED,
    JOBS,
    PENALIZED,
    PROMPTS,
    draft_totals,
    generate_together,
    output_of,
    outputs_of,
)

SMALL_RINGS = {"max_running": 8, "max_batch_tokens": 20}  # a ring is then 48 tokens, so every output wraps around it
QUANTIZED = {"kv_cache_dtype": "fp8", "quantize": "int4"}


def for_each_family(everyday=()):
    """Parametrises a test by `family`. The families outside `everyday` are in the slow suite."""
    families = [name if name in everyday else pytest.param(name, marks=pytest.mark.slow) for name in FRONTIER]
    return pytest.mark.parametrize("family", families)


@functools.cache
def reference(model, **settings):
    """The output of each job when it runs alone, with no speculation and no prefix cache."""
    llm = LLM(model, drafter="none", prefix_cache=False, max_running=1, **settings)
    return [output_of(llm.generate(*job)) for job in JOBS]


@for_each_family(everyday=["qwen3_5_moe_text"])
@pytest.mark.parametrize("settings", [{}, pytest.param(QUANTIZED, marks=pytest.mark.slow)], ids=["float", "quantized"])
def test_accepted_and_rejected_drafts(tiny, family, settings):
    completions = generate_together(LLM(tiny(family), depth=7, **SMALL_RINGS, **settings))
    assert outputs_of(completions) == reference(tiny(family), **settings)
    num_verified, num_accepted = draft_totals(completions)
    assert 20 < num_accepted < num_verified - 20
    if settings:  # quantisation really took effect
        assert reference(tiny(family), **settings) != reference(tiny(family))


@for_each_family()
def test_the_target_as_its_own_drafter_is_always_right_even_after_cache_hits(tiny, family):
    llm = LLM(tiny(family), drafter=tiny(family), depth=16, max_running=8)
    for cached_tokens in ([0, 16, 32, 0], [0, 32, 96, 16]):  # at first they share only one another's prefixes
        completions = generate_together(llm, JOBS[2::4])
        assert outputs_of(completions) == reference(tiny(family))[2::4]
        num_verified, num_accepted = draft_totals(completions)
        assert num_accepted == num_verified > 200
        assert [completion.cached_tokens for completion in completions] == cached_tokens


@for_each_family(everyday=["laguna"])
def test_a_draft_model_rolls_back_its_rejected_drafts(tiny, family):
    """Its drafts after a rejection must equal those of a fresh drafter that is given the same tokens."""
    # The target gets 4 bits and its drafter 8, so they sometimes disagree.
    settings = {"drafter": tiny(family), "depth": 4, "max_running": 2, "quantize": "int4"}
    llm = LLM(tiny(family), **settings)
    drafter = llm._engine.drafter
    fresh_drafter = LLM(tiny(family), prefix_cache=False, **settings)._engine.drafter
    propose = drafter.propose
    history = []

    def propose_and_record(draft_requests, timeout):
        result = propose(draft_requests, timeout)
        request = draft_requests[0]
        history.append((replace(request, request_id=str(len(history)), tokens=list(request.tokens)), result))
        return result

    drafter.propose = propose_and_record
    speculation = llm.generate(PROMPTS[1], replace(FILTERED, max_tokens=40)).speculation
    assert 3 < speculation.accepted < speculation.drafted - 3
    for request, result in history:
        assert fresh_drafter.propose([request], 0.0).proposals[0].confidences == result.proposals[0].confidences
        fresh_drafter.release(request.request_id)


@for_each_family(everyday=["laguna", "qwen3_5_moe_text"])
def test_a_shared_prefix_is_resumed_from_where_the_prompts_diverge(tiny, family):
    llm = LLM(tiny(family), depth=4, max_running=2)
    uncached = LLM(tiny(family), prefix_cache=False, max_running=1)
    prompts = [PROMPTS[2][:70] + [token] * 50 for token in (3, 4, 5)]
    completions = [llm.generate(prompt, PENALIZED) for prompt in prompts]
    assert outputs_of(completions) == [output_of(uncached.generate(prompt, PENALIZED)) for prompt in prompts]
    # A family with state slots needs a snapshot to resume from, and the second prompt is the one that takes it.
    second_hit = 64 if family == "deepseek_v3" else 0
    assert [completion.cached_tokens for completion in completions] == [0, second_hit, 64]


@for_each_family()
def test_preemption_with_few_snapshots(tiny, family):
    llm = LLM(tiny(family), drafter=tiny("llama"), depth=3, kv_cache_tokens=256, state_snapshots=2, **SMALL_RINGS)
    for _ in range(2):
        assert outputs_of(generate_together(llm)) == reference(tiny(family))
    assert llm._engine.scheduler.num_preemptions > 3
    llm._engine.scheduler.pool.audit([])
