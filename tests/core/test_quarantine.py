"""The dispatcher and its judge, on a replica that is replaced whenever it dies."""

import itertools
from random import Random

import pytest

from raydec.core.routing.dispatch import Dispatcher, QueueEntry
from raydec.core.routing.quarantine import TRIAL_TOKENS, FailureHistory, PoisonRequestDetector

KILLER = [0]


class Site:
    """In a turn of a second, the replica dies or each of its streams finishes."""

    def __init__(self):
        self.dispatcher, self.now, self.deaths, self.failed = Dispatcher(64, 512), 0, 0, []
        self._serials = itertools.count()

    def serve(self, prompts, unlucky=lambda: False):
        """Returns how many replicas died meanwhile."""
        dispatcher, before = self.dispatcher, self.deaths
        for prompt in prompts:
            dispatcher.enqueue(QueueEntry((0, next(self._serials)), prompt))
        while dispatcher.queued:
            replica = f"replica {self.deaths}"
            dispatcher.set_replicas({replica: (10_000, 0)})
            running = list(dispatcher.assign())
            dies = unlucky() or any(entry.prompt == KILLER for entry in running)
            self.now, self.deaths = self.now + 1, self.deaths + dies
            for entry in running:
                if not dies:
                    dispatcher.progress(entry, 1, finished=True)
                dispatcher.withdraw(entry)
                if dies and dispatcher.poison_detector.record_failure(entry.history, replica, self.now):
                    dispatcher.enqueue(entry)
                elif dies:
                    self.failed.append(entry.prompt)
        return self.deaths - before

    def lose_by_chance(self, replicas):
        for _ in range(replicas):
            self.serve([[1]], iter([True, False]).__next__)


def test_a_request_that_kills_replicas_fails_alone():
    site = Site()
    assert (site.serve([[1], [2], KILLER, [3], [4]]), site.failed) == (4, [KILLER])


def test_killers_do_not_excuse_each_other():
    site = Site()
    assert site.serve([KILLER, [1], KILLER, KILLER]) == 2 + 3 * 2
    assert site.serve([[1], KILLER]) == 4
    assert site.failed == [KILLER] * 4


@pytest.mark.parametrize(
    ("by_chance", "seconds_since", "deaths"), [(1, 0, 5), (3, 0, 7), (6, 0, 10), (20, 0, 10), (20, 600, 4)]
)
def test_each_recent_death_that_no_stream_explains_adds_a_trial(by_chance, seconds_since, deaths):
    site = Site()
    site.lose_by_chance(by_chance)
    site.now += seconds_since
    assert (site.serve([KILLER]), site.failed) == (deaths, [KILLER])


def test_innocent_streams_outlast_a_storm():
    site, dice, deaths_in_a_row = Site(), Random(0), [0]

    def unlucky():
        dies = dice.random() < 0.3
        deaths_in_a_row.append((deaths_in_a_row[-1] + 1) * dies)
        return dies

    for _ in range(2000):
        site.serve([[1], [2], [3]], unlucky)
    assert max(deaths_in_a_row) >= 5  # more than convicts in calm weather
    assert site.failed == []


def test_a_retrial_keeps_new_work_off_its_replica_until_it_is_passed():
    dispatcher = Dispatcher(64, 512)
    dispatcher.set_replicas({"a": (10_000, 0)})
    suspect, other = QueueEntry((0, 0), [1]), QueueEntry((0, 1), [2])
    assert all(dispatcher.poison_detector.record_failure(suspect.history, replica, 0) for replica in "xyz")
    for entry in (suspect, other):
        dispatcher.enqueue(entry)
    assert list(dispatcher.assign()) == [suspect]
    dispatcher.progress(suspect, TRIAL_TOKENS - 1)
    assert list(dispatcher.assign()) == []
    dispatcher.progress(suspect, 1)
    assert list(dispatcher.assign()) == [other]


def test_being_sent_again_to_the_same_dead_replica_is_no_evidence():
    judge, stream = PoisonRequestDetector(), FailureHistory()
    assert all(judge.record_failure(stream, "a", 0) for _ in range(10))
    assert not stream.suspect
