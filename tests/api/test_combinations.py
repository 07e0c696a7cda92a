"""Features together, in one process. tests/cluster has the same with ranks and actors."""

import random

import pytest

from tests.combinations import check_promises, draw_deployment, draw_request, seeds
from tests.local_server import LocalServer


@pytest.mark.parametrize("seed", seeds(10))
def test_the_promises_hold(tiny, tmp_path, seed):
    model, settings = draw_deployment(chance := random.Random(seed), tiny, tmp_path)
    with LocalServer.of(model, **settings) as server:
        for _ in range(2):
            check_promises(server, settings, draw_request(chance), lambda: setattr(server, "lose_after", 2))
    scheduler = server.engine.scheduler
    scheduler.pool.audit([sequence.page_table for sequence in scheduler.running.values()])
