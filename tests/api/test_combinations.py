"""Random combinations of features, with a failover, in one process. tests/cluster does the same on real ranks."""

import random
from contextlib import nullcontext

import pytest

from tests.combinations import STREAM_HEADER, check_output_survives, draw_deployment, draw_request, seeds
from tests.local_server import LocalServer

EVERYDAY_SEEDS = {2}


@pytest.mark.parametrize(
    "seed", [seed if seed in EVERYDAY_SEEDS else pytest.param(seed, marks=pytest.mark.slow) for seed in seeds(10)]
)
def test_output_survives_a_failover_under_any_mix_of_features(tiny, tmp_path, seed):
    rng = random.Random(seed)
    model, settings = draw_deployment(rng, tiny, tmp_path)
    with LocalServer.of(model, **settings) as server:
        server.watched_header = STREAM_HEADER
        for num_failovers in (1, 2):
            request = draw_request(rng)
            # No choice can finish this early: one token is too short for a stop string, and three steps for 40 tokens.
            server.lose_after = 1 if can_stop_early(request) else 3
            stream_id = check_output_survives(server, settings, request, nullcontext())
            assert server.failovers == num_failovers
            assert any(resumed.id.startswith(stream_id) for resumed in server.resumed)
    scheduler = server.engine.scheduler
    scheduler.pool.audit([sequence.page_table for sequence in scheduler.running.values()])


def can_stop_early(request):
    return request["stop"] and "min_tokens" not in request["extra_body"]
