"""A burst, a drain, and a return from zero, on real replicas."""

import time
from collections import Counter

from loadtests.census import Census
from loadtests.clients import listen_to_all
from loadtests.server import Server, wait_for
from tests.clients import client_of, gather


def test_replicas_follow_the_load_from_zero_and_back_and_no_stream_is_cut(tiny):
    flags = {"max_running": 4, "max_queue": 40, "scale_down_seconds": 3, "drain_seconds": 0, "routers": 2}
    with Server(tiny(max_position_embeddings=32768), min_replicas=0, max_replicas=2, **flags) as server:
        wait_for(lambda: not server.replicas(), "no replica")
        for _ in range(20):  # looking wakes nothing
            assert server.get("/health") and server.metric("replicas") == 0
            time.sleep(0.1)

        with Census(server) as census:
            burst = [{"prompt": "a", "seed": seed, "max_tokens": 400, "ignore_eos": True} for seed in range(120)]
            endings = Counter(heard.ending for heard in listen_to_all(server, burst, len(burst)))
        assert endings.keys() == {"complete", "refused"}
        assert len(census.first_served()) == 2
        assert any(replica["state"] == "starting" for _, replicas in census.looks for replica in replicas)
        wait_for(lambda: server.metric("request_success_total") == endings["complete"], "both routers' counts", 20)

        # Two streams need only one replica, so the other is stopped under its stream.
        call = {"model": server.model, "prompt": "b", "n": 2, "seed": 1, "max_tokens": 9000, "logprobs": 0}
        call |= {"stream": True, "extra_body": {"ignore_eos": True}}
        moved = gather(client_of(server).completions.create(**call))
        wait_for(lambda: server.metric("failovers_total"), "a stream to have moved", 20)
        assert moved == gather(client_of(server).completions.create(**call))
        wait_for(lambda: not server.replicas(), "no replica again")
    assert server.survivors == []
