"""Turns the target's logits into tokens: the accepted part of each draft, and one token more."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from raydec.core.plan import Draw, Outcome, Plan
from raydec.core.request import Logprob
from raydec.worker.sampler import adjust, draw_key, filters, row_spans, upload
from raydec_kernels import Kernels

_ACCEPTANCE_STREAM = -1


def coupled(drafts: list[int], samples: list[int]) -> list[int]:
    """Keeps drafts while they equal the target's own samples, so the drafts can't change the output."""
    agreed = 0
    while agreed < len(drafts) and drafts[agreed] == samples[agreed]:
        agreed += 1
    return samples[: agreed + 1]


def rejection(kernels: Kernels, draw: Draw, target: Tensor, last_sample: int) -> list[int]:
    """Leviathan's rule: keep a draft with chance p / q, or else sample from what p has over q."""
    assert draw.draft_probabilities is not None
    target = target.cpu()
    drafter = np.frombuffer(draw.draft_probabilities, np.float32).reshape(-1, target.shape[1])
    for row, token in enumerate(draw.drafts):
        uniform = draw_key(draw, row, _ACCEPTANCE_STREAM) % 2**53 / 2**53
        if uniform * float(drafter[row, token]) >= float(target[row, token]):
            excess = (target[row] - torch.tensor(drafter[row])).clamp_(min=0)
            weights = excess if excess.any() else target[row]  # rounding can leave no excess
            key = torch.tensor([draw_key(draw, row)])
            replacement, _ = kernels.draw(upload(weights[None], kernels.device), upload(key, kernels.device))
            return [*draw.drafts[:row], int(replacement)]
    return [*draw.drafts, last_sample]


def _logprobs(logits: Tensor, tokens: list[int], alternatives: int) -> list[Logprob]:
    entries = []
    for row, token in zip(logits, tokens, strict=False):
        values = row.clone().log_softmax(0)  # alone and aligned, so its bits don't depend on the batch
        best, ids = values.topk(min(alternatives, len(values)))
        entries.append(Logprob(float(values[token]), list(zip(ids.tolist(), best.tolist(), strict=True))))
    return entries


def score_prompts(logits: Tensor, plan: Plan) -> tuple[list[list[Logprob]], Tensor]:
    """The logprobs of the scored rows, and the sampled rows alone."""
    parts = logits.split([rows for segment in plan.segments for rows in (segment.scored, segment.sampled)])
    scored = zip((part.cpu() for part in parts[::2] if len(part)), plan.scores, strict=True)
    return [_logprobs(rows, score.tokens, score.alternatives) for rows, score in scored], torch.cat(parts[1::2])


def verify(
    kernels: Kernels, logits: Tensor, draws: list[Draw], download: Callable[[Tensor], list[int]] = Tensor.tolist
) -> list[Outcome]:
    """`logits` is [R, V], and is overwritten. The samples come off the device in one copy, and logprobs in another."""
    asked = [logits[rows] for draw, rows in row_spans(draws) if draw.sampling.logprobs is not None]
    raw = torch.cat(asked) if asked else logits[:0]
    adjust(logits, draws)
    probabilities = kernels.probabilities(logits, upload(filters(draws), kernels.device))
    keys = torch.tensor([draw_key(draw, row) for draw in draws for row in range(len(draw.drafts) + 1)])
    samples = download(kernels.draw(probabilities, upload(keys, kernels.device))[0])
    outcomes, raw_rows = [], iter(raw.cpu().split([len(rows) for rows in asked]) if asked else ())
    for draw, rows in row_spans(draws):
        if draw.draft_probabilities is None:  # for a draft that wasn't sampled, the two rules are one
            tokens = coupled(draw.drafts, samples[rows])
        else:
            tokens = rejection(kernels, draw, probabilities[rows], samples[rows][-1])
        wanted = draw.sampling.logprobs
        outcomes.append(Outcome(tokens, [] if wanted is None else _logprobs(next(raw_rows), tokens, wanted)))
    return outcomes
