"""A burst, a drain, and a return from zero, on real replicas."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from loadtests.census import Census
from loadtests.clients import listen_to_all
from loadtests.server import Server, wait_for
from tests.checkpoints import EOS
from tests.clients import client_of

ENDLESS = {"prompt": "b", "seed": 1, "max_tokens": 32000, "logprobs": 0, "stream": True, "logit_bias": {EOS: -100}}


def first_tokens(stream, count):
    """Each choice's logprobs, which stand for its tokens."""
    heard = [[], []]
    with stream:
        for choice in (chunk.choices[0] for chunk in stream):
            heard[choice.index] += choice.logprobs.token_logprobs
            if min(map(len, heard)) >= count:
                return [logprobs[:count] for logprobs in heard]
    raise AssertionError("the stream ended early")


def stream_through_a_scale_down(server):
    """Two streams take over from eight, one on each replica. Two need only one replica, so the other is stopped."""
    create = client_of(server).completions.create
    with ThreadPoolExecutor(1) as thread:
        with create(model=server.model, n=8, **ENDLESS):
            wait_for(
                lambda: [replica["running"] for replica in server.replicas("ready")] == [4, 4], "two full replicas"
            )
            pair = thread.submit(create, model=server.model, n=2, **ENDLESS)
            wait_for(lambda: server.metric("num_requests_waiting") == 2, "two to queue")
            failovers, tokens = server.metric("failovers_total"), server.metric("generation_tokens_total")
        wait_for(lambda: server.metric("failovers_total") > failovers, "a stream to move")
    assert len(server.replicas("ready")) == 1
    return first_tokens(pair.result(), int(server.metric("generation_tokens_total") - tokens) // 2 + 200)


def test_replicas_follow_the_load_from_zero_and_back_and_no_stream_is_cut(tiny):
    flags = {"max_running": 4, "max_queue": 40, "scale_down_seconds": 3, "drain_seconds": 0}
    with Server(tiny(max_position_embeddings=32768), min_replicas=0, max_replicas=2, **flags) as server:
        wait_for(lambda: not server.replicas(), "no replica")
        for _ in range(20):  # looking wakes nothing
            assert server.get("/health") and server.metric("replicas") == 0
            time.sleep(0.1)

        with Census(server) as census:
            burst = [{"prompt": "a", "seed": seed, "max_tokens": 400, "min_tokens": 400} for seed in range(120)]
            endings = Counter(heard.ending for heard in listen_to_all(server, burst, len(burst)))
        assert endings.keys() == {"complete", "refused"}
        assert max(len(replicas) for _, replicas in census.looks) == 2
        assert any(replica["state"] == "starting" for _, replicas in census.looks for replica in replicas)

        moved = stream_through_a_scale_down(server)
        create = client_of(server).completions.create
        assert moved == first_tokens(create(model=server.model, n=2, **ENDLESS), len(moved[0]))
        wait_for(lambda: not server.replicas(), "no replica again")
    assert server.survivors == []
