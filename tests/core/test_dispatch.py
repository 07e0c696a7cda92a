from raydec.core.routing.dispatch import Dispatcher
from raydec.core.routing.fair_queue import QueueEntry

CACHE = 10_000


def fleet(max_running=8, **loads):
    dispatcher = Dispatcher(max_running, 512)
    dispatcher.set_replicas(loads or {"a": (CACHE, 0), "b": (CACHE, 0)})
    return dispatcher


def place(dispatcher, prompt, priority=0):
    dispatcher.enqueue(entry := QueueEntry(prompt, priority))
    list(dispatcher.assign())
    return entry


def test_a_cached_prefix_outweighs_a_few_streams():
    dispatcher = fleet()
    dispatcher.record_output(first := place(dispatcher, [1] * 400), 1)
    assert place(dispatcher, [1] * 400 + [2]).replica == first.replica != place(dispatcher, [3] * 400).replica


def test_tokens_waiting_outweigh_the_count_of_requests():
    dispatcher = fleet()
    long = place(dispatcher, [1] * 900)
    assert long.replica not in {place(dispatcher, [token] * 10).replica for token in range(2, 7)}


def test_free_pages_count():
    assert place(fleet(a=(500, 1), b=(9000, 1)), [1] * 100).replica == "b"
    assert place(fleet(a=(50, 1)), [1] * 100).replica is None


def test_the_queue_goes_to_a_new_replica_by_priority():
    dispatcher = fleet(1, a=(CACHE, 0))
    _, usual, urgent = place(dispatcher, [1]), place(dispatcher, [1]), place(dispatcher, [1], -1)
    dispatcher.set_replicas({"a": (CACHE, 0), "new": (CACHE, 0)})
    assert list(dispatcher.assign()) == [urgent]
    assert (urgent.replica, usual.replica, dispatcher.queued) == ("new", None, 1)
