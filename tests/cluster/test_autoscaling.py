"""Autoscaling real replicas: up from zero for a burst, down to one with streams running, and back to zero."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from loadtests.clients import stream_completions
from loadtests.replica_watcher import ReplicaWatcher
from loadtests.server import Server, wait_for
from tests.checkpoints import EOS
from tests.clients import client_of

pytestmark = pytest.mark.slow

LONG_STREAM = {"prompt": "b", "seed": 1, "max_tokens": 32000, "logprobs": 0, "stream": True, "logit_bias": {EOS: -100}}


def first_logprobs(stream, count):
    """Returns the first `count` logprobs of each of two choices. Equal logprobs mean equal tokens."""
    received = [[], []]
    with stream:
        for choice in (chunk.choices[0] for chunk in stream):
            received[choice.index] += choice.logprobs.token_logprobs
            if min(map(len, received)) >= count:
                return [logprobs[:count] for logprobs in received]
    raise AssertionError("the stream ended early")


def running_per_replica(server):
    return [replica["running"] for replica in server.replicas("ready")]


def stream_through_a_scale_down(server):
    """Makes the server stop a replica that is serving a stream, and returns logprobs from before and after that.

    Eight choices fill two replicas while two more wait. When the eight disconnect, the two start on different
    replicas. They need only one, so the autoscaler stops the other, and its stream fails over.
    """
    create = client_of(server).completions.create
    with ThreadPoolExecutor(1) as thread:
        with create(model=server.model, n=8, **LONG_STREAM):
            wait_for(lambda: running_per_replica(server) == [4, 4], "two full replicas")
            pair = thread.submit(create, model=server.model, n=2, **LONG_STREAM)
            wait_for(lambda: server.metric("num_requests_waiting") == 2, "two to queue")
            failovers_before = server.metric("failovers_total")
            tokens_before = server.metric("generation_tokens_total")
        wait_for(lambda: server.metric("failovers_total") > failovers_before, "a stream to move")
    assert len(server.replicas("ready")) == 1
    tokens_per_choice = int(server.metric("generation_tokens_total") - tokens_before) // 2
    return first_logprobs(pair.result(), tokens_per_choice + 200)


def test_replicas_follow_the_load_from_zero_and_back_and_no_stream_is_cut(tiny):
    flags = {"max_running": 4, "max_queue": 40, "scale_down_seconds": 3, "drain_seconds": 0}
    flags["first_token_goal_ms"] = 60_000  # longer than a start, so that no headroom is kept
    with Server(tiny(max_position_embeddings=32768), min_replicas=0, max_replicas=2, **flags) as server:
        wait_for(lambda: not server.replicas(), "no replica")
        # Health checks and scrapes must not start a replica. There is no event to wait for, so this keeps them up for
        # longer than the autoscaler takes to react.
        for _ in range(20):
            assert server.get("/health") and server.metric("replicas") == 0
            time.sleep(0.1)

        with ReplicaWatcher(server) as watcher:
            burst = [{"prompt": "a", "seed": seed, "max_tokens": 400, "min_tokens": 400} for seed in range(120)]
            outcomes = Counter(result.outcome for result in stream_completions(server, burst, len(burst)))
        assert outcomes.keys() == {"complete", "refused"}
        assert max(len(replicas) for _, replicas in watcher.polls) == 2
        assert any(replica["state"] == "starting" for _, replicas in watcher.polls for replica in replicas)

        moved = stream_through_a_scale_down(server)
        create = client_of(server).completions.create
        assert moved == first_logprobs(create(model=server.model, n=2, **LONG_STREAM), len(moved[0]))
        wait_for(lambda: not server.replicas(), "no replica again")
    assert server.survivors == []
