"""Tensor parallelism on real ranks. The models have 8 query heads and 2 KV heads, so TP 4 replicates KV heads."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from loadtests.server import Server, wait_for
from raydec import LLM, SamplingParams
from tests.clients import client_of, merge_completion_chunks

pytestmark = pytest.mark.slow

PROMPTS = [list(range(3, 3 + length)) for length in (1, 30, 75)]


def complete(server, prompt, temperature, depth):
    extra = {"ignore_eos": True, "speculation": {"max_depth": depth}}
    options = {"temperature": temperature, "seed": 2, "max_tokens": 24, "logprobs": 0, "extra_body": extra}
    return client_of(server).completions.create(model=server.model, prompt=prompt, **options)


def assert_like_one_rank(server, outputs):
    """Compares the greedy output for each of PROMPTS with a single rank's, whose sums round a little differently."""
    llm = LLM(server.model, drafter="none")
    for prompt, (text, logprobs, _) in zip(PROMPTS, outputs, strict=True):
        single = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=24, logprobs=0, ignore_eos=True))
        assert text == single.text
        assert logprobs == pytest.approx([entry.value for entry in single.logprobs], abs=1e-4)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3_moe", {"tp": 4}), ("laguna", {"tp": 2, "pp": 2, "expert_parallel": True})],
    ids=["one stage", "two stages with expert parallelism"],
)
def test_an_moe_on_four_ranks_gives_the_same_tokens_at_any_depth_and_in_any_batch(tiny, family, layout):
    model = tiny(family)
    jobs = [(prompt, temperature) for temperature in (0, 1) for prompt in PROMPTS]
    with Server(model, drafter=model, depth=5, max_batch_tokens=29, kv_cache_tokens=192, **layout) as server:
        assert len({rank["pid"] for rank in server.replicas()[0]["ranks"]}) == 4
        plain = [merge_completion_chunks([complete(server, *job, 0)])[0] for job in jobs]
        with ThreadPoolExecutor(12) as threads:
            mixed = list(threads.map(lambda job, depth: complete(server, *job, depth), jobs * 2, [5, 1, 3, 2] * 3))
        assert [merge_completion_chunks([done])[0] for done in mixed] == plain * 2
        assert all(done.speculation["accepted"] for done in mixed)
        assert any(done.usage.prompt_tokens_details.cached_tokens for done in mixed)
        assert_like_one_rank(server, plain[:3])
    assert server.process.returncode == 0
    assert server.survivors == []


@pytest.mark.parametrize("mode", ["actor", "inline"])
def test_two_ranks_and_two_routers_with_the_rejection_verifier(tiny, mode):
    model = tiny("granitemoe")
    with Server(model, tp=2, drafter=model, drafter_mode=mode, depth=3, verifier="rejection", routers=2) as server:
        assert len(server.replicas()[0]["drafters"]) == (1 if mode == "actor" else 0)
        assert_like_one_rank(
            server, [merge_completion_chunks([complete(server, prompt, 0, 3)])[0] for prompt in PROMPTS]
        )
        assert complete(server, PROMPTS[1], 1, 3).speculation["acceptance_length"] > 3
        wait_for(lambda: server.metric("request_success_total") == 4, "both routers' counts", 20)
