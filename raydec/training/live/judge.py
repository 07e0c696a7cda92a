"""Estimates a drafter's speed-up on held-out requests, by replaying them with the gate's own costs and calibration."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from raydec.core.speculation.calibration import Calibration
from raydec.drafters.ngram import blend_with_ngram
from raydec.training.evaluate import draft_example
from raydec.training.example import Example, ngram_drafts
from raydec.training.students import Student


class Draft(NamedTuple):
    confidences: list[float]
    num_correct: int
    from_model: bool


# One request's draft from each position of its answer.
RequestDrafts = list[Draft]


class Verdict(NamedTuple):
    gain: float  # over no speculation
    acceptance: list[float]  # by position, of the drafts that the model made


def draft_request(example: Example, student: Student | None, vocabulary: Tensor | None, depth: int) -> RequestDrafts:
    """Drafts as a server would with this student, or with only the n-gram drafter if there is none."""
    modelled = {}
    if student is not None and vocabulary is not None:
        drafts = draft_example(student, example, vocabulary)
        rows = zip(drafts.tokens.tolist(), drafts.probabilities.tolist(), strict=True)
        modelled = dict(zip(drafts.anchors.tolist(), rows, strict=True))
    tokens = example.tokens.tolist()
    request_drafts = []
    copies = dict(ngram_drafts(tokens, int(example.anchors[0]), depth))
    for position, copied in copies.items():
        drafted = copied.tokens
        confidences = copied.confidences
        if position in modelled:
            # A draft token counts only if those before it are right, and then its n-gram draft is the answer's own.
            later_copies = (copies[each] for each in range(position, len(tokens) - 1))
            blended = list(map(blend_with_ngram, later_copies, *modelled[position]))
            drafted = [token for token, _ in blended]
            confidences = [confidence for _, confidence in blended]
        answer = tokens[position + 1 :]
        matches = [token == actual for token, actual in zip(drafted[:depth], answer, strict=False)]
        request_drafts.append(Draft(confidences[: len(matches)], [*matches, False].index(False), position in modelled))
    return request_drafts


def judge(requests: Sequence[RequestDrafts], step_seconds: list[float], draft_seconds: list[float]) -> Verdict:
    """`step_seconds` is by the number of drafts verified, from 0. `draft_seconds` is the model's, by depth from 1."""
    calibrations = {from_model: Calibration(is_copied=not from_model) for from_model in (False, True)}
    num_tokens = 0
    seconds = 0.0
    accepted_by_position: defaultdict[int, list[bool]] = defaultdict(list)
    for request_id, drafts in zip(map(str, range(len(requests))), requests, strict=True):
        position = 0
        while position < len(drafts):
            draft = drafts[position]
            calibration = calibrations[draft.from_model]
            curve = calibration.curve(request_id)
            depth = _best_depth([curve.probability(each) for each in draft.confidences], step_seconds)
            num_accepted = min(draft.num_correct, depth)
            calibration.record(request_id, draft.confidences[: num_accepted + 1], draft.num_correct)
            seconds += step_seconds[depth]
            if draft.from_model:
                seconds += draft_seconds[max(depth - 1, 0)]
                for index in range(len(draft.confidences)):
                    accepted_by_position[index].append(index < draft.num_correct)
            position += 1 + num_accepted
            num_tokens += 1 + num_accepted
    acceptance = [sum(each) / len(each) for each in accepted_by_position.values()]
    return Verdict(num_tokens * step_seconds[0] / seconds, acceptance)


def _best_depth(probabilities: list[float], step_seconds: list[float]) -> int:
    """Returns the depth with the most expected tokens per second, as the gate chooses it for one stream."""
    expected_tokens = [1.0]
    survival = 1.0
    for probability in probabilities:
        survival *= probability
        expected_tokens.append(expected_tokens[-1] + survival)
    return max(range(len(expected_tokens)), key=lambda depth: expected_tokens[depth] / step_seconds[depth])
