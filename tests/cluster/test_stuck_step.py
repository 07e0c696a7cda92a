"""A rank that still answers health checks, but whose step never ends."""

import pytest

from loadtests.server import Server, wait_for
from tests.clients import post

pytestmark = pytest.mark.slow


def test_a_step_that_never_ends_counts_as_a_dead_replica(tiny):
    model = tiny(max_position_embeddings=32768)
    # The reference kernels take many minutes over one chunk this long.
    with Server(model, kernels="reference", drafter="none", max_batch_tokens=32000, hang_seconds=2) as server:
        assert post(server, "/v1/completions", {"prompt": [5] * 32000, "deadline_ms": 2000})[0] == 504
        (lost,) = wait_for(lambda: server.events("replica_lost"), "the replica to be given up")
        assert lost["cause"] == "rank 0: a step took over 2 s"
        assert post(server, "/v1/completions", {"prompt": "a", "max_tokens": 2})[0] == 200
