"""The failover of rings and recurrent state, with and without pipeline stages, on real rank actors."""

import signal

import pytest

from loadtests.server import Server
from tests.clients import client_of, gather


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
