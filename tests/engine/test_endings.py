"""Stops and limits that fall inside an accepted run of drafts."""

from dataclasses import replace

import pytest

from raydec import LLM, RequestError, SamplingParams
from tests.checkpoints import EOS, VOCAB

LETTERS = SamplingParams(
    max_tokens=40, seed=3, logprobs=1, repetition_penalty=2, logit_bias=dict.fromkeys(range(VOCAB - 64, VOCAB), 30)
)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny(), drafter=tiny(), depth=8, max_model_len=128)


def both_ways(llm, prompt, sampling):
    """The answer, having checked that speculation and streaming don't change it."""
    plain, fast = llm.generate(prompt, sampling, max_depth=0), llm.generate(prompt, sampling)
    assert replace(fast, speculation=plain.speculation, cached_tokens=plain.cached_tokens) == plain
    assert plain.speculation.drafted == 0
    assert fast.speculation.accepted > 0 or len(fast.tokens) < 3
    assert len(fast.tokens) == 1 + fast.speculation.steps + fast.speculation.accepted == len(fast.logprobs)
    assert "".join(llm.stream(prompt, sampling)) == plain.text
    return plain


@pytest.mark.parametrize("limit", range(11, 22))
def test_a_length_limit_does_not_hide_an_earlier_stop(llm, limit):
    whole = llm.generate("go", LETTERS)
    assert whole.tokens.index(whole.tokens[12]) == 12
    assert whole.text.index(whole.text[23:26]) == 23
    for stop, length in [({"stop_token_ids": [whole.tokens[12]]}, 24), ({"stop": whole.text[23:26]}, 23)]:
        done = both_ways(llm, "go", replace(LETTERS, max_tokens=limit, **stop))
        assert done.tokens == whole.tokens[: min(limit, 13)]
        expected = ("stop", whole.text[:length]) if limit >= 13 else ("length", whole.text[: 2 * limit])
        assert (done.finish_reason, done.text) == expected


def test_a_stop_across_tokens_does_not_leak_and_a_near_miss_is_released(llm):
    text = llm.generate("go", LETTERS).text
    assert both_ways(llm, "go", replace(LETTERS, stop=text[9:15])).text == text[:9]
    assert both_ways(llm, "go", replace(LETTERS, stop=[text[9:14] + "z", text[-3:] + "z"])).text == text


def test_min_tokens_and_ignore_eos(llm):
    eager = SamplingParams(max_tokens=20, temperature=0, logprobs=0, logit_bias={EOS: 100})
    assert both_ways(llm, "go", eager).tokens == [EOS]
    assert both_ways(llm, "go", replace(eager, min_tokens=5)).tokens.index(EOS) == 5
    assert both_ways(llm, "go", replace(eager, ignore_eos=True)).tokens == [EOS] * 20


@pytest.mark.parametrize("length", range(118, 128))
def test_drafts_stop_at_the_context_limit(llm, length):
    done = both_ways(llm, list(range(3, 3 + length)), LETTERS)
    assert (len(done.tokens), done.finish_reason) == (128 - length, "length")


@pytest.mark.parametrize("prompt", ["", [], [5] * 128, [VOCAB], [-1], [1.5], [[]], "\ud800"])
def test_a_bad_prompt_is_refused_and_the_engine_goes_on(llm, prompt):
    with pytest.raises(RequestError, match=r"^prompt: "):
        llm.generate_batch(["fine", prompt], LETTERS)
    assert len(llm.generate("go", LETTERS).tokens) == 40


def test_closing_a_stream_frees_its_pages_and_the_drafters(llm):
    stream = llm.stream("go", LETTERS)
    next(stream), next(stream)
    pools = llm._engine.scheduler.pool, llm._engine.drafter.pool
    assert all(pool.num_free < pool.num_pages for pool in pools)
    stream.close()
    assert all(pool.num_free == pool.num_pages for pool in pools)
