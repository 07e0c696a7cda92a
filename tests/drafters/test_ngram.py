from raydec import SamplingParams
from raydec.core.speculation.proposal import DraftRequest
from raydec.drafters.ngram import NgramDrafter


def proposal(tokens, depth=4):
    proposals = NgramDrafter().propose([DraftRequest("a", tokens, 1, SamplingParams(), 0, depth, None)], 0).proposals
    return proposals[0] if proposals else None


def test_new_text_gets_no_draft():
    assert proposal([1, 2, 3, 4]) is None


def test_the_longest_match_wins_over_the_latest():
    assert proposal([1, 2, 3, 4, 5, 6, 70, 71, 9, 3, 4, 5, 6, 80, 81, 1, 2, 3, 4, 5, 6], 2).tokens == [70, 71]


def test_a_pattern_continues_past_the_end():
    assert proposal([9, 1, 2, 1, 2], 5).tokens == [1, 2, 1, 2, 1]


def test_confidence_rises_with_the_match_and_falls_with_dissent():
    text = list(range(100, 140))
    assert proposal([*text, 1, *text[:20]]).confidences[0] > 0.9 > 0.5 > proposal([*text, 1, *text[:2]]).confidences[0]
    assert (
        proposal([1, 2, 7, 0, 1, 2, 8, 9, 1, 2]).confidences[0]
        < proposal([1, 2, 8, 0, 1, 2, 8, 9, 1, 2]).confidences[0]
    )


def test_a_copy_finds_its_place_again_after_an_edit():
    text = [*range(100, 110), 5, *range(110, 120), 5, 7, 5, 8]
    drafter, drafts = NgramDrafter(), []
    for output in ([*text[:6]], [*text[:8], 999], [*text[:8], 999, 998, 5]):
        draft_request = DraftRequest("a", [*text, 1, *output], 1, SamplingParams(), 0, 2, None)
        drafts.append(drafter.propose([draft_request], 0).proposals[0].tokens)
    assert drafts == [[106, 107], [109, 5], [110, 111]]
