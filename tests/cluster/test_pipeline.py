"""Failover of models with recurrent state or sliding-window rings, with and without pipeline parallelism."""

import signal

import pytest

from loadtests.server import Server
from tests.clients import client_of, merge_completion_chunks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("family", "pp"), [("qwen3_5_moe", 2), ("gpt_oss", 1)])
def test_a_stream_resumes_with_the_same_tokens_after_its_first_stage_is_killed(tiny, family, pp):
    def stream(server):
        options = {"prompt": "abc", "n": 2, "seed": 9, "max_tokens": 1000, "logprobs": 0, "stream": True}
        bias = dict.fromkeys(map(str, range(3, 6)), 9)  # makes the output repetitive, for the n-gram drafter
        return client_of(server).completions.create(
            model=server.model, logit_bias=bias, extra_body={"ignore_eos": True}, **options
        )

    with Server(tiny(family), pp=pp, depth=4, max_batch_tokens=32, stream_interval_ms=0) as server:
        reference = merge_completion_chunks(stream(server))
        first_stage = server.replicas()[0]["ranks"][-1]  # ranks are numbered from the last stage to the first
        chunks = []
        for chunk in stream(server):
            chunks.append(chunk)
            if len(chunks) == 20:
                server.signal(first_stage["pid"], signal.SIGKILL)
        assert merge_completion_chunks(chunks) == reference
        assert server.metric("failovers_total") > 0
        accepted = server.metric("spec_decode_num_accepted_tokens_total")
        drafted = server.metric("spec_decode_num_draft_tokens_total")
        assert 0 < accepted < drafted
