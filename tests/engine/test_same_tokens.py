"""Promise 1, bit for bit: logprobs are compared as well as tokens."""

import random
from dataclasses import replace

import pytest

from raydec import LLM, SamplingParams
from tests.checkpoints import VOCAB

chance = random.Random(0)
SHARED = chance.choices(range(3, VOCAB), k=40)
PROMPTS = [SHARED[:shared] + chance.choices(range(3, 9), k=own) for shared, own in [(0, 1), (40, 3), (40, 70), (17, 9)]]
BASE = SamplingParams(max_tokens=60, ignore_eos=True, logprobs=2, seed=7)
FEW_TOKENS = dict.fromkeys(range(3, 6), 12.0)  # so that there is text to copy
OPTIONS = [
    replace(BASE, temperature=0),
    replace(BASE, temperature=0, logit_bias=FEW_TOKENS),
    replace(BASE, temperature=0.8, top_k=20, top_p=0.9, min_p=0.02),
    replace(BASE, logit_bias=FEW_TOKENS, presence_penalty=0.5, frequency_penalty=0.1, repetition_penalty=1.1),
]
JOBS = [(prompt, options) for prompt in PROMPTS for options in OPTIONS]


def essence(done):
    return done.tokens, done.logprobs, done.text, done.finish_reason


def together(llm, jobs=JOBS, **extra):
    return llm.generate_batch(*map(list, zip(*jobs, strict=True)), **extra)


@pytest.fixture(scope="module")
def reference(tiny):
    """Each request alone, with no speculation and no prefix cache."""
    llm = LLM(tiny(), drafter="none", prefix_cache=False)
    return [essence(llm.generate(*job)) for job in JOBS]


@pytest.mark.parametrize("depth", [1, 3, 16, "auto"])
@pytest.mark.parametrize("drafter", ["ngram", "itself", "another family", "padded", "short context"])
def test_drafters_and_depths(tiny, reference, drafter, depth):
    folder = {
        "ngram": lambda: "ngram",
        "itself": tiny,
        "another family": lambda: tiny("llama"),
        "padded": lambda: tiny("qwen3", vocab_size=VOCAB + 29),
        "short context": lambda: tiny(max_position_embeddings=64),
    }[drafter]()
    answers = together(LLM(tiny(), drafter=folder, depth=depth))
    assert [essence(done) for done in answers] == reference
    if depth != "auto":
        drafted, accepted = (sum(getattr(done.speculation, key) for done in answers) for key in ("drafted", "accepted"))
        assert 0 < accepted <= drafted
        assert drafter not in ("another family", "padded") or accepted < drafted / 2


def test_the_target_as_its_own_drafter_is_always_right(tiny):
    llm = LLM(tiny(), drafter=tiny(), depth=5)
    for done in together(llm, [(prompt, OPTIONS[2]) for prompt in PROMPTS]):
        assert done.speculation.accepted == done.speculation.drafted > 40


@pytest.mark.parametrize("chunk", [1, 7, 33])
def test_chunk_sizes(tiny, reference, chunk):
    assert [essence(done) for done in together(LLM(tiny(), depth=4, max_batch_tokens=chunk))] == reference


@pytest.mark.parametrize("threads", [1, 3])
def test_thread_counts(tiny, reference, threads):
    assert [essence(done) for done in together(LLM(tiny(), threads=threads))] == reference


def test_cache_hits(tiny, reference):
    llm = LLM(tiny(), drafter=tiny(), depth=4)
    cold, warm = llm.generate(*JOBS[10]), llm.generate(*JOBS[10])
    assert (cold.cached_tokens, warm.cached_tokens, warm.speculation) == (0, 96, cold.speculation)
    together(llm)
    second = together(llm)
    assert [essence(done) for done in second] == reference
    assert [done.cached_tokens for done in second] == [(len(prompt) - 1) // 16 * 16 for prompt, _ in JOBS]


def test_preemption(tiny, reference):
    llm = LLM(tiny(), drafter=tiny(), depth=4, kv_cache_tokens=256)
    assert [essence(done) for done in together(llm)] == reference
    assert llm._engine.scheduler.preemptions > 3
    for pool in (llm._engine.scheduler.pool, llm._engine.drafter.pool):
        assert pool.num_free == pool.num_pages


def test_decoded_tokens_prefill_to_the_same_state(tiny, reference):
    """What a failover relies on."""
    tokens, logprobs, *_ = reference[2]
    resumed = LLM(tiny()).generate(PROMPTS[0] + tokens[:37], replace(OPTIONS[2], max_tokens=23))
    assert (resumed.tokens, resumed.logprobs) == (tokens[37:], logprobs[37:])


def test_reference_kernels_keep_the_promise_too(tiny):
    jobs = [(prompt, replace(options, max_tokens=12)) for prompt, options in JOBS[2:7]]
    plain = LLM(tiny(), kernels="reference", drafter="none")
    answers = together(LLM(tiny(), kernels="reference", drafter=tiny(), depth=3, max_batch_tokens=19), jobs)
    assert [essence(done) for done in answers] == [essence(plain.generate(*job)) for job in jobs]


def test_seeds_matter_and_an_unseeded_request_gets_a_fresh_one(tiny):
    answers = together(LLM(tiny()), [(PROMPTS[1], replace(BASE, seed=seed)) for seed in (1, 2, None, None)])
    assert len({tuple(done.tokens) for done in answers}) == 4
