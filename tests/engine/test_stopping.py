"""Stop tokens, stop strings and length limits that fall inside an accepted run of drafts."""

from dataclasses import replace

import pytest

from raydec import LLM, RequestError, SamplingParams
from tests.checkpoints import EOS, VOCAB

# The bias keeps the output to the last 64 tokens of the vocabulary, each of which is two letters.
LETTERS = SamplingParams(
    max_tokens=40, seed=3, logprobs=1, repetition_penalty=2, logit_bias=dict.fromkeys(range(VOCAB - 64, VOCAB), 30)
)


@pytest.fixture(scope="module")
def llm(tiny):
    """The target is its own drafter, so the drafts are accepted."""
    return LLM(tiny(), drafter=tiny(), depth=8, max_model_len=128)


@pytest.fixture(scope="module")
def unstopped(llm):
    return llm.generate("go", LETTERS)


def generate_checked(llm, prompt, sampling):
    """Returns the completion, having checked that neither speculation nor streaming changes it."""
    plain = llm.generate(prompt, sampling, max_depth=0)
    speculative = llm.generate(prompt, sampling)
    counts = speculative.speculation
    assert replace(speculative, speculation=plain.speculation, cached_tokens=plain.cached_tokens) == plain
    assert plain.speculation.drafted == 0
    assert counts.accepted > 0 or len(speculative.tokens) < 3
    assert len(speculative.tokens) == 1 + counts.steps + counts.accepted == len(speculative.logprobs)
    assert "".join(llm.stream(prompt, sampling)) == plain.text
    return plain


@pytest.mark.parametrize(
    "max_tokens", [12, 13, 14, *(pytest.param(limit, marks=pytest.mark.slow) for limit in (11, *range(15, 22)))]
)
def test_a_length_limit_does_not_hide_an_earlier_stop(llm, unstopped, max_tokens):
    # Both kinds of stop first occur with the 13th token.
    stop_token = unstopped.tokens[12]
    stop_string = unstopped.text[23:26]
    assert unstopped.tokens.index(stop_token) == 12
    assert unstopped.text.index(stop_string) == 23
    for stop, text_length in [({"stop_token_ids": [stop_token]}, 24), ({"stop": stop_string}, 23)]:
        completion = generate_checked(llm, "go", replace(LETTERS, max_tokens=max_tokens, **stop))
        assert completion.tokens == unstopped.tokens[: min(max_tokens, 13)]
        if max_tokens >= 13:
            assert (completion.finish_reason, completion.text) == ("stop", unstopped.text[:text_length])
        else:
            assert (completion.finish_reason, completion.text) == ("length", unstopped.text[: 2 * max_tokens])


def test_a_stop_string_across_tokens_does_not_leak_and_a_near_miss_is_released(llm, unstopped):
    text = unstopped.text
    assert generate_checked(llm, "go", replace(LETTERS, stop=text[9:15])).text == text[:9]
    assert generate_checked(llm, "go", replace(LETTERS, stop=[text[9:14] + "z", text[-3:] + "z"])).text == text


def test_min_tokens_and_ignore_eos(llm):
    wants_eos = SamplingParams(max_tokens=20, temperature=0, logprobs=0, logit_bias={EOS: 100})
    assert generate_checked(llm, "go", wants_eos).tokens == [EOS]
    assert generate_checked(llm, "go", replace(wants_eos, min_tokens=5)).tokens.index(EOS) == 5
    assert generate_checked(llm, "go", replace(wants_eos, ignore_eos=True)).tokens == [EOS] * 20


@pytest.mark.parametrize("prompt_length", range(118, 128))
def test_drafts_stop_at_the_context_limit(llm, prompt_length):
    completion = generate_checked(llm, list(range(3, 3 + prompt_length)), LETTERS)
    assert (len(completion.tokens), completion.finish_reason) == (128 - prompt_length, "length")


@pytest.mark.parametrize("prompt", ["", [], [5] * 128, [VOCAB], [-1], [1.5], [[]], "\ud800"])
def test_a_bad_prompt_is_refused_and_the_engine_goes_on(llm, prompt):
    with pytest.raises(RequestError, match=r"^prompt: "):
        llm.generate_batch(["fine", prompt], LETTERS)
    assert len(llm.generate("go", LETTERS).tokens) == 40


def test_closing_a_stream_frees_the_pages_of_the_target_and_the_drafter(llm):
    stream = llm.stream("go", LETTERS)
    next(stream)
    next(stream)
    pools = [llm._engine.scheduler.pool, llm._engine.drafter.pool]
    assert all(pool.num_free < pool.num_pages for pool in pools)
    stream.close()
    assert all(pool.num_free == pool.num_pages for pool in pools)
