"""Samples from the target's logits and verifies the drafts, which is the job of vLLM's `RejectionSampler`.

Each sequence gets the accepted prefix of its drafts, followed by one token of the target's own.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raydec.core.request import Logprob
from raydec.core.scheduling.step_plan import SamplerOutput, SamplingInput, StepPlan
from raydec.worker.cuda_graphs import CaptureFunction, RowGraphs
from raydec.worker.sampler import apply_logits_processors, row_noise_key, row_spans, sampling_filters
from raydec.worker.transfers import upload
from raydec_kernels import Kernels

_ACCEPTANCE_RNG_STREAM = -1  # for rejection sampling's accept test, which must be independent of every sample
_UNIFORM_STEPS = 2**53  # a float64 holds this many evenly spaced values in [0, 1)


class TargetSamples(NamedTuple):
    """A step's samples, on the device."""

    tokens: Tensor  # [R]
    probabilities: Tensor | None  # [R, V], if any drafts are verified by rejection
    raw_logits: Tensor | None  # the rows of the requests that asked for logprobs


def _sample_tokens(kernels: Kernels, logits: Tensor, filters: Tensor, noise_keys: Tensor) -> Tensor:
    return kernels.sample(kernels.probabilities(logits, filters), noise_keys)[0]


class Verifier:
    """Samples on the device without waiting for it, and verifies the drafts once the samples are on the host."""

    def __init__(self, kernels: Kernels, capture: CaptureFunction | None = None) -> None:
        self._kernels = kernels
        self._sample_tokens = RowGraphs(partial(_sample_tokens, kernels), kernels.device, capture)

    def sample(self, logits: Tensor, sampling_inputs: list[SamplingInput]) -> TargetSamples:
        """Samples a token from each row of `logits`, which is [R, V] and is overwritten."""
        kernels = self._kernels
        # Logprobs come from the raw logits, so those rows are copied before the processors change them.
        logprob_rows = [logits[rows] for each, rows in row_spans(sampling_inputs) if each.sampling.logprobs is not None]
        raw_logits = torch.cat(logprob_rows) if logprob_rows else None

        apply_logits_processors(logits, sampling_inputs)
        filters = sampling_filters(sampling_inputs)
        noise_keys = torch.tensor(
            [row_noise_key(each, row) for each in sampling_inputs for row in range(len(each.drafts) + 1)]
        )
        if all(each.draft_probabilities is None for each in sampling_inputs):
            return TargetSamples(self._sample_tokens(logits, filters, noise_keys), None, raw_logits)
        probabilities = kernels.probabilities(logits, upload(filters, kernels.device))
        tokens, _ = kernels.sample(probabilities, upload(noise_keys, kernels.device))
        return TargetSamples(tokens, probabilities, raw_logits)

    def verify(
        self, samples: TargetSamples, sampled_tokens: list[int], sampling_inputs: list[SamplingInput]
    ) -> list[SamplerOutput]:
        """Returns the tokens and logprobs for each sampling input. `sampled_tokens` is `samples.tokens` as a list."""
        raw_logits = None if samples.raw_logits is None else samples.raw_logits.cpu()
        outputs = []
        for sampling_input, rows in row_spans(sampling_inputs):
            own_samples = sampled_tokens[rows]
            # `--verifier rejection` makes a drafter's model attach its probabilities. All other drafts are verified by
            # equality: for drafts that were not sampled, such as n-gram drafts, both rules give the same distribution.
            if samples.probabilities is None or sampling_input.draft_probabilities is None:
                tokens = verify_coupled(sampling_input.drafts, own_samples)
            else:
                probabilities = samples.probabilities[rows]
                tokens = verify_by_rejection(self._kernels, sampling_input, probabilities, bonus_token=own_samples[-1])
            logprobs = []
            if raw_logits is not None and sampling_input.sampling.logprobs is not None:
                logprobs = _logprobs(raw_logits, tokens, sampling_input.sampling.logprobs)
                raw_logits = raw_logits[len(own_samples) :]
            outputs.append(SamplerOutput(tokens, logprobs))
        return outputs


def verify(kernels: Kernels, logits: Tensor, sampling_inputs: list[SamplingInput]) -> list[SamplerOutput]:
    """Samples and verifies in one call. `logits` is [R, V], and is overwritten."""
    verifier = Verifier(kernels)
    samples = verifier.sample(logits, sampling_inputs)
    return verifier.verify(samples, samples.tokens.tolist(), sampling_inputs)


def verify_coupled(drafts: list[int], samples: list[int]) -> list[int]:
    """Accepts drafts while they equal the target's own samples, so the output is the same as with no drafts.

    For drafts [7, 8, 9] and samples [7, 8, 4, 5], it returns [7, 8, 4].
    """
    num_accepted = 0
    while num_accepted < len(drafts) and drafts[num_accepted] == samples[num_accepted]:
        num_accepted += 1
    return samples[: num_accepted + 1]


def verify_by_rejection(
    kernels: Kernels, sampling_input: SamplingInput, target_probabilities: Tensor, bonus_token: int
) -> list[int]:
    """Applies the rejection sampling of Leviathan et al., which keeps the target's distribution but not its tokens.

    With p the target's distribution and q the drafter's, a draft x is accepted with probability min(1, p(x) / q(x)).
    The first one rejected is replaced by a sample from max(p - q, 0). If none is, `bonus_token` follows them.
    """
    assert sampling_input.draft_probabilities is not None
    p = target_probabilities.cpu()
    q = np.frombuffer(sampling_input.draft_probabilities, np.float32).reshape(-1, p.shape[1])
    for row, token in enumerate(sampling_input.drafts):
        uniform = row_noise_key(sampling_input, row, _ACCEPTANCE_RNG_STREAM) % _UNIFORM_STEPS / _UNIFORM_STEPS
        if uniform * float(q[row, token]) >= float(p[row, token]):
            residual = (p[row] - torch.tensor(q[row])).clamp_(min=0)
            weights = residual if residual.any() else p[row]  # rounding can leave the residual all zero
            key = torch.tensor([row_noise_key(sampling_input, row)])
            recovered_token, _ = kernels.sample(upload(weights[None], kernels.device), upload(key, kernels.device))
            return [*sampling_input.drafts[:row], int(recovered_token)]
    return [*sampling_input.drafts, bonus_token]


def split_prompt_logprobs(logits: Tensor, plan: StepPlan) -> tuple[list[list[Logprob]], Tensor]:
    """Returns the prompt logprobs that a plan asks for, and the remaining rows of `logits`, which are for sampling."""
    sizes = [size for segment in plan.segments for size in (segment.num_prompt_logprobs, segment.num_sampled)]
    parts = logits.split(sizes)  # these alternate: a segment's prompt rows, then its sampled rows
    prompt_parts = (part for part in parts[::2] if len(part))
    prompt_logprobs = [
        _logprobs(part.cpu(), inputs.tokens, inputs.num_top_logprobs)
        for part, inputs in zip(prompt_parts, plan.prompt_logprobs_inputs, strict=True)
    ]
    return prompt_logprobs, torch.cat(parts[1::2])


def _logprobs(logits: Tensor, tokens: list[int], num_top_logprobs: int) -> list[Logprob]:
    """Returns the logprob of each token under its row of `logits`. Rows past the last token are ignored."""
    logprobs = []
    for row, token in zip(logits, tokens, strict=False):
        values = row.clone().log_softmax(0)  # a row on its own, in aligned memory, rounds the same in any batch
        top_values, top_ids = values.topk(min(num_top_logprobs, len(values)))
        top = list(zip(top_ids.tolist(), top_values.tolist(), strict=True))
        logprobs.append(Logprob(float(values[token]), top, rank=1 + int((values > values[token]).sum())))
    return logprobs
