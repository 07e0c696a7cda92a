"""Aligning an output with its predicted output, across the kinds of edit that are made to a file."""

import random

import pytest

from raydec.core.speculation.prediction_matcher import PredictionMatcher

rng = random.Random(0)
# The prediction is 40 lines of 9 tokens. They all begin and end alike, as lines of code do.
LINES = [[1, 1, *rng.choices(range(3, 200), k=6), 2] for _ in range(40)]
NEW_LINES = [[1, 1, *range(300 + 6 * index, 306 + 6 * index), 2] for index in range(5)]
UNRELATED_LINE = rng.choices(range(200), k=300)


def follow(output_lines):
    """Returns how many output tokens were mispredicted, and how many of the prediction's tokens were accepted."""
    matcher = PredictionMatcher([token for line in LINES for token in line])
    num_mispredicted = 0
    for line in output_lines:
        for token in line:
            if matcher.next_tokens(1) != [token]:
                num_mispredicted += 1
            matcher.extend([token])
    return num_mispredicted, matcher.accepted


def test_an_exact_prediction_is_all_accepted():
    assert follow(LINES) == (1, 360)  # nothing is predicted before the first token


@pytest.mark.parametrize(
    ("output_lines", "num_inserted", "num_deleted"),
    [
        (LINES[:10] + NEW_LINES + LINES[10:], 45, 0),
        (LINES[:10] + LINES[30:], 0, 180),
        (LINES[:10] + NEW_LINES[:1] + LINES[11:], 9, 9),
        (NEW_LINES + LINES, 45, 0),
        (LINES[20:] + LINES[:20], 0, 0),
    ],
    ids=["insertion", "deletion", "replacement", "preamble", "move"],
)
def test_the_matcher_realigns_after_an_edit(output_lines, num_inserted, num_deleted):
    num_mispredicted, num_accepted = follow(output_lines)
    assert num_mispredicted <= num_inserted + 6
    assert abs(num_accepted - (360 - num_deleted)) <= 3  # a new line's first and last tokens match an old line's


def test_an_unrelated_output_accepts_almost_nothing():
    _, num_accepted = follow([UNRELATED_LINE])
    assert num_accepted <= 1
