"""What the n-gram drafter copies, and how confident it is."""

import pytest

from raydec import SamplingParams
from raydec.core.speculation.proposal import DraftRequest
from raydec.drafters.ngram import NgramDrafter, blend_with_ngram
from raydec.drafters.suffix_index import NgramDraft


def propose(tokens, depth=4, drafter=None):
    request = DraftRequest("a", tokens, prompt_length=1, sampling=SamplingParams(), choice=0, depth=depth, budget=None)
    proposals = (drafter or NgramDrafter()).propose([request], timeout=0).proposals
    return proposals[0] if proposals else None


def first_confidence(tokens):
    return propose(tokens).confidences[0]


def test_text_with_no_repeat_gets_no_draft():
    assert propose([1, 2, 3, 4]) is None


def test_the_longest_match_wins_over_the_latest():
    tokens = [1, 2, 3, 4, 5, 6, 70, 71, 9, 3, 4, 5, 6, 80, 81, 1, 2, 3, 4, 5, 6]
    assert propose(tokens, depth=2).tokens == [70, 71]


def test_a_repeating_pattern_continues_past_the_end_of_the_text():
    assert propose([9, 1, 2, 1, 2], depth=5).tokens == [1, 2, 1, 2, 1]


def test_confidence_rises_with_the_length_of_the_match():
    text = list(range(100, 140))
    assert first_confidence([*text, 1, *text[:20]]) > 0.9
    assert first_confidence([*text, 1, *text[:2]]) < 0.5


def test_confidence_falls_when_matches_disagree():
    disagreeing = [1, 2, 7, 0, 1, 2, 8, 9, 1, 2]
    agreeing = [1, 2, 8, 0, 1, 2, 8, 9, 1, 2]
    assert first_confidence(disagreeing) < first_confidence(agreeing)


def test_copying_resumes_at_the_same_place_after_an_edit():
    text = [*range(100, 110), 5, *range(110, 120), 5, 7, 5, 8]
    drafter = NgramDrafter()

    def draft_after(output):
        return propose([*text, 1, *output], depth=2, drafter=drafter).tokens

    assert draft_after(text[:6]) == [106, 107]
    assert draft_after([*text[:8], 999]) == [109, 5]
    assert draft_after([*text[:8], 999, 998, 5]) == [110, 111]  # and not what followed a later 5


def test_blending_takes_the_surer_token_and_trusts_agreement_more_than_either():
    def blend(token, probability, confidence):
        return blend_with_ngram(NgramDraft([7, 8], [confidence, 0.99], 2, 0), token, probability)

    assert blend_with_ngram(NgramDraft([], [], 0, 0), 5, 0.3) == (5, 0.3)
    assert blend(5, 0.8, 0.5) == (5, pytest.approx(2 / 3))
    assert blend(5, 0.5, 0.8) == (7, pytest.approx(2 / 3))
    assert blend(7, 0.5, 0.6)[1] > 0.8
    assert 0 < blend(5, 1.0, 1.0)[1] < blend(7, 1.0, 1.0)[1] <= 1
