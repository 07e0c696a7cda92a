"""Judges a student on held-out answers, and fits its confidence head."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from raydec.models.learned.head import NEAREST
from raydec.training.fit import drafted_positions
from raydec.training.network import Student
from raydec.training.workspace import Example

_AT_ONCE = 128  # anchors
_RIDGES = (1e6, 3e3, 3e2)  # on the state's weights. The first leaves only the probability's.
_BINS = 10


class Trial(NamedTuple):
    """One example's greedy drafts, each [anchors, block - 1]."""

    anchors: Tensor
    right: Tensor  # and all before it were
    judged: Tensor  # all before it were right, and the answer reaches it
    features: Tensor  # the state that the head read, and the logit of the draft's probability


@torch.no_grad()
def try_on(student: Student, example: Example, vocabulary: Tensor) -> Trial:
    hidden = torch.cat([student(example.tokens, example.states[:, :-1], a) for a in example.anchors.split(_AT_ONCE)])
    peaks, columns = (hidden * student.learned.logit_scale @ student.head[vocabulary].float().T).softmax(-1).max(-1)
    positions, inside = drafted_positions(example, example.anchors, student.learned.block)
    right = ((vocabulary[columns] == example.tokens[positions]) & inside).cumprod(1).bool()
    judged = torch.cat([inside[:, :1], right[:, :-1] & inside[:, 1:]], dim=1)
    features = torch.cat([hidden, peaks.logit(NEAREST)[..., None]], dim=-1)
    return Trial(example.anchors.cpu(), right.cpu(), judged.cpu(), features.cpu())


def acceptance(trials: list[Trial]) -> dict[str, Any]:
    """Over the steps that serving would take: each starts where the last one's accepted drafts ended."""
    steps = []
    for trial in trials:
        reached = 0
        for anchor, right in zip(trial.anchors.tolist(), trial.right, strict=True):
            if anchor >= reached:
                steps.append(right)
                reached = anchor + 1 + int(right.sum())
    by_position = torch.stack(steps).float().mean(0)
    return {"acceptance": by_position.tolist(), "tokens_a_step": 1 + float(by_position.sum()), "steps": len(steps)}


def _judged(trials: list[Trial]) -> tuple[Tensor, Tensor]:
    features = torch.cat([trial.features[trial.judged] for trial in trials])
    return torch.nn.functional.pad(features, (0, 1), value=1.0), torch.cat([t.right[t.judged] for t in trials]).float()


def _logistic(features: Tensor, hits: Tensor, ridge: float) -> Tensor:
    """By Newton's method, from and towards the drafter's own probability."""
    prior, stiffness = torch.zeros(features.shape[1]), torch.ones(features.shape[1])
    prior[-2], stiffness[:-2] = 1.0, ridge * float(features[:, :-2].square().mean())
    weights = prior * 0.5
    for _ in range(5):
        chances = (features @ weights).sigmoid()
        curvature = features.T * (chances * (1 - chances)).clamp(min=0.02) @ features + stiffness.diag()
        weights = weights - torch.linalg.solve(curvature, features.T @ (chances - hits) + stiffness * (weights - prior))
    return weights


def fit_confidence(trials: list[Trial]) -> Tensor:
    """The weights of the state and of the probability, and a bias. A third of the trials chooses the ridge."""
    fitting = _judged([trial for at, trial in enumerate(trials) if at % 3 < 2])
    features, hits = _judged(trials[2::3] or trials)
    losses = {r: float(binary_cross_entropy_with_logits(features @ _logistic(*fitting, r), hits)) for r in _RIDGES}
    return _logistic(*_judged(trials), min(losses, key=losses.__getitem__) if trials[2:] else _RIDGES[0])


def calibration(trials: list[Trial], confidence: Tensor) -> dict[str, Any]:
    """For the head and for the drafter's own probability: the log loss, and what each tenth said and got."""
    features, hits = _judged(trials)

    def judge(logits: Tensor) -> dict[str, Any]:
        said = logits.sigmoid()
        tenths = [(said * _BINS).long().clamp(max=_BINS - 1) == tenth for tenth in range(_BINS)]
        bins = [[float(said[own].mean()), float(hits[own].mean()), int(own.sum())] for own in tenths if own.any()]
        error = sum(abs(chance - rate) * count for chance, rate, count in bins) / len(hits)
        return {"log_loss": float(binary_cross_entropy_with_logits(logits, hits)), "error": error, "bins": bins}

    return {"head": judge(features @ confidence), "probability": judge(features[:, -2])}
