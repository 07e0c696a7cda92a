import pytest

from raydec.core.routing.pacing import replica_interval_seconds, router_interval_seconds


@pytest.mark.parametrize(("num_running", "seconds"), [(0, 0.05), (3, 0.05), (6, 0.1), (15, 0.25), (64, 0.25)])
def test_the_stream_interval_grows_up_to_five_times_with_the_load(num_running, seconds):
    assert replica_interval_seconds(50, num_running) == pytest.approx(seconds)


@pytest.mark.parametrize("num_running", [1, 64, 1024])
def test_a_router_sends_at_most_600_chunks_a_second(num_running):
    assert num_running / router_interval_seconds(num_running) == pytest.approx(600)
