"""The dispatcher and its poison-request detector, on a replica that is replaced whenever it dies."""

from random import Random

import pytest

from raydec.core.routing.dispatch import Dispatcher
from raydec.core.routing.fair_queue import QueueEntry
from raydec.core.routing.quarantine import HEALTHY_OUTPUT_TOKENS, FailureHistory, PoisonRequestDetector

POISON = [0]


class Cluster:
    """In each simulated second, either the replica dies or all of its streams finish."""

    def __init__(self):
        self.dispatcher = Dispatcher(64, 512)
        self.now = 0
        self.deaths = 0
        self.failed = []

    def serve(self, prompts, unlucky=lambda: False):
        """Serves the prompts until each has finished or failed, and returns how many replicas died."""
        dispatcher = self.dispatcher
        before = self.deaths
        for prompt in prompts:
            dispatcher.enqueue(QueueEntry(prompt))
        while dispatcher.queued:
            replica = f"replica {self.deaths}"
            dispatcher.set_replicas({replica: (10_000, 0)})
            running = list(dispatcher.assign())
            dies = unlucky() or any(entry.prompt == POISON for entry in running)
            self.now += 1
            self.deaths += dies
            for entry in running:
                if not dies:
                    dispatcher.record_output(entry, 1, finished=True)
                dispatcher.remove(entry)
                if dies and dispatcher.poison_detector.record_failure(entry.history, replica, self.now):
                    dispatcher.enqueue(entry)
                elif dies:
                    self.failed.append(entry.prompt)
        return self.deaths - before

    def lose_by_chance(self, replicas):
        for _ in range(replicas):
            self.serve([[1]], iter([True, False]).__next__)


def test_a_request_that_kills_replicas_fails_alone():
    cluster = Cluster()
    assert (cluster.serve([[1], [2], POISON, [3], [4]]), cluster.failed) == (4, [POISON])


def test_one_poison_request_does_not_extend_the_retry_budget_of_another():
    cluster = Cluster()
    assert cluster.serve([POISON, [1], POISON, POISON]) == 2 + 3 * 2
    assert cluster.serve([[1], POISON]) == 4
    assert cluster.failed == [POISON] * 4


@pytest.mark.parametrize(
    ("by_chance", "seconds_since", "deaths"), [(1, 0, 5), (3, 0, 7), (6, 0, 10), (20, 0, 10), (20, 600, 4)]
)
def test_each_recent_death_that_no_stream_explains_adds_a_retry(by_chance, seconds_since, deaths):
    cluster = Cluster()
    cluster.lose_by_chance(by_chance)
    cluster.now += seconds_since
    assert (cluster.serve([POISON]), cluster.failed) == (deaths, [POISON])


def test_ordinary_streams_survive_frequent_random_deaths():
    cluster = Cluster()
    rng = Random(0)
    deaths_in_a_row = [0]

    def unlucky():
        dies = rng.random() < 0.3
        deaths_in_a_row.append((deaths_in_a_row[-1] + 1) * dies)
        return dies

    for _ in range(2000):
        cluster.serve([[1], [2], [3]], unlucky)
    assert max(deaths_in_a_row) >= 5  # more than the retry budget of a stable fleet
    assert cluster.failed == []


def test_a_second_retry_in_quarantine_keeps_new_work_off_its_replica_until_it_succeeds():
    dispatcher = Dispatcher(64, 512)
    dispatcher.set_replicas({"a": (10_000, 0)})
    quarantined, other = QueueEntry([1]), QueueEntry([2])
    assert all(dispatcher.poison_detector.record_failure(quarantined.history, replica, 0) for replica in "xyz")
    for entry in (quarantined, other):
        dispatcher.enqueue(entry)
    assert list(dispatcher.assign()) == [quarantined]
    dispatcher.record_output(quarantined, HEALTHY_OUTPUT_TOKENS - 1)
    assert list(dispatcher.assign()) == []
    dispatcher.record_output(quarantined, 1)
    assert list(dispatcher.assign()) == [other]


def test_being_sent_again_to_the_same_dead_replica_is_no_evidence():
    detector = PoisonRequestDetector()
    stream = FailureHistory()
    assert all(detector.record_failure(stream, "a", 0) for _ in range(10))
    assert not stream.quarantined
