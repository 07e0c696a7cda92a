"""Pipeline stages and expert parallelism on real rank actors, and the failover of rings and recurrent state."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from loadtests.server import Server
from tests.clients import client_of, gather
from tests.cluster.test_tensor_parallel import PROMPTS, answer, assert_like_one_rank


def test_two_stages_of_two_ranks_keep_promise_one(tiny):
    model, jobs = tiny("laguna"), [(prompt, temperature) for temperature in (0, 1) for prompt in PROMPTS]
    layout = {"tp": 2, "pp": 2, "expert_parallel": True, "max_batch_tokens": 29, "kv_cache_tokens": 192}
    with Server(model, drafter=model, depth=5, **layout) as server:
        assert len({rank["pid"] for rank in server.replicas()[0]["ranks"]}) == 4
        plain = [gather([answer(server, *job, 0)])[0] for job in jobs]
        with ThreadPoolExecutor(12) as threads:
            mixed = list(threads.map(lambda job, depth: answer(server, *job, depth), jobs * 2, [5, 1, 3, 2] * 3))
        assert [gather([done])[0] for done in mixed] == plain * 2
        assert all(done.speculation["accepted"] for done in mixed)
        assert any(done.usage.prompt_tokens_details.cached_tokens for done in mixed)
        assert_like_one_rank(server, plain[:3])
    assert (server.process.returncode, server.survivors) == (0, [])


@pytest.mark.parametrize(("family", "pp"), [("qwen3_5_moe", 2), ("gpt_oss", 1)])
def test_a_stream_with_state_survives_its_first_stage(tiny, family, pp):
    def stream(server):
        options = {"prompt": "abc", "n": 2, "seed": 9, "max_tokens": 1000, "logprobs": 0, "stream": True}
        bias = dict.fromkeys(map(str, range(3, 6)), 9)  # so that there is text to copy
        return client_of(server).completions.create(
            model=server.model, logit_bias=bias, extra_body={"ignore_eos": True}, **options
        )

    with Server(tiny(family), pp=pp, depth=4, max_batch_tokens=32, stream_interval_ms=0) as server:
        reference, pid, chunks = gather(stream(server)), server.replicas()[0]["ranks"][-1]["pid"], []
        for chunk in stream(server):
            chunks.append(chunk)
            if len(chunks) == 20:
                server.signal(pid, signal.SIGKILL)
        assert gather(chunks) == reference
        assert server.metric("failovers_total") > 0
        accepted, drafted = (server.metric(f"spec_decode_num_{name}_tokens_total") for name in ("accepted", "draft"))
        assert 0 < accepted < drafted
