"""Speculation, batching, caching and preemption change no bit of the output: neither a token nor a logprob."""

from dataclasses import replace

import pytest

from raydec import LLM
from tests.checkpoints import VOCAB
from tests.engine.workload import BASE, FILTERED, JOBS, PROMPTS, draft_totals, generate_together, output_of, outputs_of

# Each takes the `tiny` fixture, and returns a value for the `drafter` setting.
DRAFTERS = {
    "ngram": lambda tiny: "ngram",
    "the target": lambda tiny: tiny(),
    "another family": lambda tiny: tiny("llama"),
    "padded vocabulary": lambda tiny: tiny("qwen3", vocab_size=VOCAB + 29),
    "short context": lambda tiny: tiny(max_position_embeddings=64),
}
EVERYDAY_DRAFTERS = [("ngram", 16), ("ngram", "auto"), ("the target", "auto")]
ALL_DRAFTERS = [(drafter, depth) for drafter in DRAFTERS for depth in (1, 3, 16, "auto")]


@pytest.fixture(scope="module")
def reference(tiny):
    """The output of each job when it runs alone, with no speculation and no prefix cache."""
    llm = LLM(tiny(), drafter="none", prefix_cache=False)
    return [output_of(llm.generate(*job)) for job in JOBS]


@pytest.mark.parametrize(
    ("drafter", "depth"),
    [case if case in EVERYDAY_DRAFTERS else pytest.param(*case, marks=pytest.mark.slow) for case in ALL_DRAFTERS],
)
def test_any_drafter_at_any_depth(tiny, reference, drafter, depth):
    completions = generate_together(LLM(tiny(), drafter=DRAFTERS[drafter](tiny), depth=depth))
    assert outputs_of(completions) == reference
    if depth != "auto":
        num_verified, num_accepted = draft_totals(completions)
        assert 0 < num_accepted <= num_verified
        if drafter in ("another family", "padded vocabulary"):
            assert num_accepted < num_verified / 2


def test_the_target_as_its_own_drafter_is_always_right(tiny):
    llm = LLM(tiny(), drafter=tiny(), depth=5)
    for completion in generate_together(llm, [(prompt, FILTERED) for prompt in PROMPTS]):
        assert completion.speculation.accepted == completion.speculation.drafted > 40


@pytest.mark.parametrize(
    "max_batch_tokens", [pytest.param(1, marks=pytest.mark.slow), pytest.param(7, marks=pytest.mark.slow), 33]
)
def test_any_prefill_chunk_size(tiny, reference, max_batch_tokens):
    assert outputs_of(generate_together(LLM(tiny(), depth=4, max_batch_tokens=max_batch_tokens))) == reference


@pytest.mark.parametrize("threads", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_any_thread_count(tiny, reference, threads):
    assert outputs_of(generate_together(LLM(tiny(), threads=threads))) == reference


def test_prefix_cache_hits(tiny, reference):
    llm = LLM(tiny(), drafter=tiny(), depth=4)
    cold = llm.generate(PROMPTS[2], FILTERED)
    warm = llm.generate(PROMPTS[2], FILTERED)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 96)
    assert warm.speculation == cold.speculation
    generate_together(llm)
    repeated = generate_together(llm)
    assert outputs_of(repeated) == reference
    assert [each.cached_tokens for each in repeated] == [(len(prompt) - 1) // 16 * 16 for prompt, _ in JOBS]


def test_preemption(tiny, reference):
    llm = LLM(tiny(), drafter=tiny(), depth=4, kv_cache_tokens=256)
    assert outputs_of(generate_together(llm)) == reference
    assert llm._engine.scheduler.num_preemptions > 3
    for pool in (llm._engine.scheduler.pool, llm._engine.drafter.pool):
        assert pool.num_free == pool.num_pages


def test_prefilling_decoded_tokens_gives_the_same_state(tiny, reference):
    """Failover relies on this."""
    tokens, logprobs, *_ = reference[JOBS.index((PROMPTS[0], FILTERED))]
    resumed = LLM(tiny()).generate(PROMPTS[0] + tokens[:37], replace(FILTERED, max_tokens=23))
    assert resumed.tokens == tokens[37:]
    assert resumed.logprobs == logprobs[37:]


@pytest.mark.slow
def test_the_reference_kernels_are_batch_invariant_too(tiny):
    jobs = [(prompt, replace(sampling, max_tokens=12)) for prompt, sampling in JOBS[2:7]]
    plain = LLM(tiny(), kernels="reference", drafter="none")
    speculative = LLM(tiny(), kernels="reference", drafter=tiny(), depth=3, max_batch_tokens=19)
    assert outputs_of(generate_together(speculative, jobs)) == [output_of(plain.generate(*job)) for job in jobs]


def test_seeds_matter_and_an_unseeded_request_gets_a_fresh_one(tiny):
    completions = generate_together(
        LLM(tiny()), [(PROMPTS[1], replace(BASE, seed=seed)) for seed in (1, 2, None, None)]
    )
    assert len({tuple(completion.tokens) for completion in completions}) == 4
