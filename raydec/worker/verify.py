"""Turns the target's logits into tokens: the accepted part of each draft, and one token more."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from raydec.core.request import Logprob
from raydec.core.scheduling.step_plan import SamplerOutput, SamplingInput, StepPlan
from raydec.worker.sampler import apply_logits_processors, filters, row_noise_key, row_spans, upload
from raydec_kernels import Kernels

_ACCEPTANCE_STREAM = -1


def coupled(drafts: list[int], samples: list[int]) -> list[int]:
    """Keeps drafts while they equal the target's own samples, so the drafts can't change the output."""
    agreed = 0
    while agreed < len(drafts) and drafts[agreed] == samples[agreed]:
        agreed += 1
    return samples[: agreed + 1]


def rejection(kernels: Kernels, sampling_input: SamplingInput, target: Tensor, last_sample: int) -> list[int]:
    """Leviathan's rule: keep a draft with chance p / q, or else sample from what p has over q."""
    assert sampling_input.draft_probabilities is not None
    target = target.cpu()
    drafter = np.frombuffer(sampling_input.draft_probabilities, np.float32).reshape(-1, target.shape[1])
    for row, token in enumerate(sampling_input.drafts):
        uniform = row_noise_key(sampling_input, row, _ACCEPTANCE_STREAM) % 2**53 / 2**53
        if uniform * float(drafter[row, token]) >= float(target[row, token]):
            excess = (target[row] - torch.tensor(drafter[row])).clamp_(min=0)
            weights = excess if excess.any() else target[row]  # rounding can leave no excess
            key = torch.tensor([row_noise_key(sampling_input, row)])
            replacement, _ = kernels.sample(upload(weights[None], kernels.device), upload(key, kernels.device))
            return [*sampling_input.drafts[:row], int(replacement)]
    return [*sampling_input.drafts, last_sample]


def _logprobs(logits: Tensor, tokens: list[int], alternatives: int) -> list[Logprob]:
    entries = []
    for row, token in zip(logits, tokens, strict=False):
        values = row.clone().log_softmax(0)  # alone and aligned, so its bits don't depend on the batch
        best, ids = values.topk(min(alternatives, len(values)))
        entries.append(Logprob(float(values[token]), list(zip(ids.tolist(), best.tolist(), strict=True))))
    return entries


def score_prompts(logits: Tensor, plan: StepPlan) -> tuple[list[list[Logprob]], Tensor]:
    """The logprobs of the scored rows, and the sampled rows alone."""
    parts = logits.split(
        [rows for segment in plan.segments for rows in (segment.num_prompt_logprobs, segment.num_sampled)]
    )
    scored = zip((part.cpu() for part in parts[::2] if len(part)), plan.prompt_logprobs_inputs, strict=True)
    return [_logprobs(rows, score.tokens, score.alternatives) for rows, score in scored], torch.cat(parts[1::2])


def verify(
    kernels: Kernels,
    logits: Tensor,
    sampling_inputs: list[SamplingInput],
    download: Callable[[Tensor], list[int]] = Tensor.tolist,
) -> list[SamplerOutput]:
    """`logits` is [R, V], and is overwritten. The samples come off the device in one copy, and logprobs in another."""
    asked = [
        logits[rows]
        for sampling_input, rows in row_spans(sampling_inputs)
        if sampling_input.sampling.logprobs is not None
    ]
    raw = torch.cat(asked) if asked else logits[:0]
    apply_logits_processors(logits, sampling_inputs)
    probabilities = kernels.probabilities(logits, upload(filters(sampling_inputs), kernels.device))
    keys = torch.tensor(
        [
            row_noise_key(sampling_input, row)
            for sampling_input in sampling_inputs
            for row in range(len(sampling_input.drafts) + 1)
        ]
    )
    samples = download(kernels.sample(probabilities, upload(keys, kernels.device))[0])
    outcomes, raw_rows = [], iter(raw.cpu().split([len(rows) for rows in asked]) if asked else ())
    for sampling_input, rows in row_spans(sampling_inputs):
        if sampling_input.draft_probabilities is None:  # for a draft that wasn't sampled, the two rules are one
            tokens = coupled(sampling_input.drafts, samples[rows])
        else:
            tokens = rejection(kernels, sampling_input, probabilities[rows], samples[rows][-1])
        wanted = sampling_input.sampling.logprobs
        outcomes.append(SamplerOutput(tokens, [] if wanted is None else _logprobs(next(raw_rows), tokens, wanted)))
    return outcomes
