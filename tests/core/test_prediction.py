import random

import pytest

from raydec.core.speculation.prediction_matcher import PredictionMatcher

_chance = random.Random(0)
# Lines that begin and end alike, as code's do.
LINES = [[1, 1, *_chance.choices(range(3, 200), k=6), 2] for _ in range(40)]
NEW = [[1, 1, *range(300 + 6 * at, 306 + 6 * at), 2] for at in range(5)]


def follow(lines):
    """How many tokens were not the expected one, and how many of the prediction's were used."""
    follower, surprises = PredictionMatcher([token for line in LINES for token in line]), 0
    for token in (token for line in lines for token in line):
        surprises += follower.expected(1) != [token]
        follower.extend([token])
    return surprises, follower.accepted


def test_an_exact_prediction_is_all_accepted():
    assert follow(LINES) == (1, 360)


@pytest.mark.parametrize(
    ("lines", "new", "gone"),
    [
        (LINES[:10] + NEW + LINES[10:], 45, 0),
        (LINES[:10] + LINES[30:], 0, 180),
        (LINES[:10] + NEW[:1] + LINES[11:], 9, 9),
        (NEW + LINES, 45, 0),
        (LINES[20:] + LINES[:20], 0, 0),
    ],
    ids=["insertion", "deletion", "replacement", "preamble", "move"],
)
def test_it_finds_its_place_again_after_an_edit(lines, new, gone):
    surprises, accepted = follow(lines)
    assert surprises <= new + 6
    assert abs(accepted - (360 - gone)) <= 3  # the ends of a line are in both


def test_an_unrelated_answer_accepts_next_to_nothing():
    assert follow([_chance.choices(range(200), k=300)])[1] <= 1
