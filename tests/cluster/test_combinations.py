"""Features together, on real ranks, of which one is killed, or else their drafter."""

import random

import pytest

from loadtests.server import Server
from raydec.models.config import read_spec
from raydec.models.spec import MoeSpec
from raydec.models.weights.source import locate
from tests.combinations import check_promises, draw_deployment, draw_request, seeds


@pytest.mark.parametrize("seed", seeds(1))
def test_the_promises_hold(tiny, tmp_path, seed):
    model, settings = draw_deployment(chance := random.Random(1000 + seed), tiny, tmp_path)
    layout = chance.choice([{"tp": 2}, {"pp": 2}, {"tp": 2, "pp": 2}, {"tp": 2, "drafter_mode": "inline"}])
    if any(isinstance(layer.mlp, MoeSpec) for layer in read_spec(locate(model)).layers) and chance.random() < 0.5:
        layout["expert_parallel"] = True
    with Server(model, stream_interval_ms=0, **settings, **layout) as server:
        (replica,) = server.replicas()
        victim = chance.choice(replica["ranks"] + replica["drafters"])
        check_promises(server, settings, draw_request(chance), lambda: server.signal(victim["pid"]))
