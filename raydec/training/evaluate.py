"""Measures a student's acceptance on held-out examples, and fits and measures its confidence head."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from raydec.models.learned.head import LOGIT_EPS
from raydec.training.example import Example
from raydec.training.students import Student
from raydec.training.trainer import drafted_positions

_ANCHORS_PER_BATCH = 128
_CALIBRATION_BINS = 10

# The confidence head is a logistic regression. Its features are [hidden state, logit of the draft's probability, 1].
_HIDDEN_FEATURES = slice(None, -2)
_PROBABILITY_FEATURE = -2
# Strengths of the L2 penalty on the hidden state's weights. The first is so strong that it leaves those unused.
_RIDGE_CANDIDATES = (1e6, 3e3, 3e2)
_VALIDATE_EVERY = 3  # one example in this many is set aside to choose among them
_NEWTON_STEPS = 5
_INITIAL_PROBABILITY_WEIGHT = 0.5
_MIN_CURVATURE = 0.02  # a floor on p * (1 - p), which keeps a Newton step from overshooting


class ExampleDrafts(NamedTuple):
    """How a greedy draft from each anchor of one example would fare."""

    anchors: Tensor  # [anchors]
    tokens: Tensor  # [anchors, positions] a token means nothing if one before it is wrong
    probabilities: Tensor  # [anchors, positions] the student's own
    accepted: Tensor  # [anchors, positions] this token and all before it match the answer
    verified: Tensor  # [anchors, positions] all tokens before it match, and the answer is long enough to check it
    features: Tensor  # [anchors, positions, H + 1] the final hidden state, and the logit of the token's probability


@torch.no_grad()
def draft_example(student: Student, example: Example, vocabulary: Tensor) -> ExampleDrafts:
    """Drafts greedily from every anchor, over the token ids in `vocabulary`."""
    anchor_batches = example.anchors.split(_ANCHORS_PER_BATCH)
    depth = student.evaluation_depth
    hidden = torch.cat([student(example.tokens, example.tap_states, anchors, depth) for anchors in anchor_batches])
    logits = student.logits(hidden, student.lm_head[vocabulary].float())
    probabilities, columns = logits.softmax(-1).max(-1)
    positions, in_answer = drafted_positions(example, example.anchors, depth)
    correct = (vocabulary[columns] == example.tokens[positions]) & in_answer
    accepted = correct.cumprod(1).bool()
    verified = torch.cat([in_answer[:, :1], accepted[:, :-1] & in_answer[:, 1:]], dim=1)
    features = torch.cat([hidden, probabilities.logit(LOGIT_EPS)[..., None]], dim=-1)
    fields = (example.anchors, vocabulary[columns], probabilities, accepted, verified, features)
    return ExampleDrafts(*(each.cpu() for each in fields))


def acceptance_report(examples: list[ExampleDrafts]) -> dict[str, Any]:
    """The report's acceptance fields, over the steps that a server would take.

    Those are not all the anchors, since each step starts after the tokens that the last one produced.
    """
    steps = []
    for drafts in examples:
        next_anchor = 0
        for anchor, accepted in zip(drafts.anchors.tolist(), drafts.accepted, strict=True):
            if anchor >= next_anchor:
                steps.append(accepted)
                next_anchor = anchor + 1 + int(accepted.sum())
    by_position = torch.stack(steps).float().mean(0)
    return {"acceptance": by_position.tolist(), "tokens_a_step": 1 + float(by_position.sum()), "steps": len(steps)}


def _features_and_labels(examples: list[ExampleDrafts]) -> tuple[Tensor, Tensor]:
    """For each verified draft token: its features [N, H + 2], and whether it was accepted [N]."""
    features = torch.cat([drafts.features[drafts.verified] for drafts in examples])
    labels = torch.cat([drafts.accepted[drafts.verified] for drafts in examples])
    return torch.nn.functional.pad(features, (0, 1), value=1.0), labels.float()


def _logistic_regression(features: Tensor, labels: Tensor, ridge: float) -> Tensor:
    """Fits by Newton's method, with an L2 penalty that pulls the prediction towards the drafter's own probability."""
    prior = torch.zeros(features.shape[1])
    prior[_PROBABILITY_FEATURE] = 1.0
    penalty = torch.ones(features.shape[1])
    penalty[_HIDDEN_FEATURES] = ridge * float(features[:, _HIDDEN_FEATURES].square().mean())
    weights = prior * _INITIAL_PROBABILITY_WEIGHT
    for _ in range(_NEWTON_STEPS):
        predicted = (features @ weights).sigmoid()
        curvature = (predicted * (1 - predicted)).clamp(min=_MIN_CURVATURE)
        hessian = (features.T * curvature) @ features + penalty.diag()
        gradient = features.T @ (predicted - labels) + penalty * (weights - prior)
        weights = weights - torch.linalg.solve(hessian, gradient)
    return weights


def _choose_ridge(examples: list[ExampleDrafts]) -> float:
    """The candidate with the lowest loss on a validation split, or the strongest if there are too few examples."""
    last = _VALIDATE_EVERY - 1
    validation = examples[last::_VALIDATE_EVERY]
    if not validation:
        return _RIDGE_CANDIDATES[0]
    training = _features_and_labels([each for index, each in enumerate(examples) if index % _VALIDATE_EVERY != last])
    features, labels = _features_and_labels(validation)

    def validation_loss(ridge: float) -> float:
        return float(binary_cross_entropy_with_logits(features @ _logistic_regression(*training, ridge), labels))

    return min(_RIDGE_CANDIDATES, key=validation_loss)


def fit_confidence_head(examples: list[ExampleDrafts]) -> Tensor:
    """Returns [H + 2]: the weights on the hidden state, the weight on the probability's logit, and the bias."""
    features, labels = _features_and_labels(examples)
    return _logistic_regression(features, labels, _choose_ridge(examples))


def _calibration(logits: Tensor, labels: Tensor) -> dict[str, Any]:
    """The log loss, the expected calibration error, and [mean confidence, acceptance rate, count] for each bin."""
    confidences = logits.sigmoid()
    bin_indices = (confidences * _CALIBRATION_BINS).long().clamp(max=_CALIBRATION_BINS - 1)
    bins = []
    for index in range(_CALIBRATION_BINS):
        in_bin = bin_indices == index
        if in_bin.any():
            bins.append([float(confidences[in_bin].mean()), float(labels[in_bin].mean()), int(in_bin.sum())])
    error = sum(abs(confidence - rate) * count for confidence, rate, count in bins) / len(labels)
    return {"log_loss": float(binary_cross_entropy_with_logits(logits, labels)), "error": error, "bins": bins}


def calibration_report(examples: list[ExampleDrafts], confidence_head: Tensor) -> dict[str, Any]:
    """How well acceptance is predicted by the confidence head, and by the drafter's own probability."""
    features, labels = _features_and_labels(examples)
    return {
        "head": _calibration(features @ confidence_head, labels),
        "probability": _calibration(features[:, _PROBABILITY_FEATURE], labels),
    }
