"""Random combinations of features on real ranks, with a rank or the drafter killed in the middle of a stream."""

import random
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from loadtests.server import Server, wait_for
from raydec.models.config import read_spec
from raydec.models.layers.moe import MoeSpec
from raydec.models.weights.source import locate_model
from tests.combinations import check_output_survives, draw_deployment, draw_request, seeds

pytestmark = pytest.mark.slow

# While it is throttled, rank 0 alternately runs for about one step and is suspended.
RUN_SECONDS = 0.005
SUSPEND_SECONDS = 0.03


@contextmanager
def kill_at_exit(server, replica, victim):
    """Throttles rank 0 inside the block, and kills `victim` at its end, while rank 0 is suspended.

    At full speed, a tiny model could finish its answer between the stream's first chunk and the kill.
    """
    leader = psutil.Process(replica["ranks"][0]["pid"])
    done = threading.Event()

    def throttle():
        leader.suspend()
        while not done.wait(SUSPEND_SECONDS):
            leader.resume()
            time.sleep(RUN_SECONDS)
            leader.suspend()

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        server.signal(victim["pid"])
        with suppress(psutil.NoSuchProcess):
            leader.resume()


@pytest.mark.parametrize("seed", seeds(1))
def test_output_survives_a_killed_process_under_any_mix_of_features(tiny, tmp_path, seed):
    rng = random.Random(1000 + seed)
    model, settings = draw_deployment(rng, tiny, tmp_path)
    layout = rng.choice([{"tp": 2}, {"pp": 2}, {"tp": 2, "pp": 2}, {"tp": 2, "drafter_mode": "inline"}])
    is_moe = any(isinstance(layer.mlp, MoeSpec) for layer in read_spec(locate_model(model)).layers)
    if is_moe and rng.random() < 0.5:
        layout["expert_parallel"] = True
    with Server(model, stream_interval_ms=0, **settings, **layout) as server:
        (replica,) = server.replicas()
        victim = rng.choice(replica["ranks"] + replica["drafters"])
        stream_id = check_output_survives(server, settings, draw_request(rng), kill_at_exit(server, replica, victim))
        if victim in replica["ranks"]:
            assert server.metric("failovers_total") > 0
            (line,) = wait_for(lambda: log_lines(server, stream_id), "the stream's log line")
            assert line.get("failovers")
        else:
            wait_for(lambda: server.metric("drafter_restarts_total") > 0, "the drafter's restart to be counted")
            wait_for(lambda: server.replicas()[0]["drafters"] not in ([], [victim]), "a new drafter")
            assert server.metric("failovers_total") == 0


def log_lines(server, request_id):
    return [line for line in server.events("request") if line["request_id"] == request_id]
