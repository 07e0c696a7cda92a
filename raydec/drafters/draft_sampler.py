"""Samples draft tokens from a drafter's logits, and collects them into drafts. Every drafter with a model uses this."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from raydec.core.scheduling.step_plan import SamplingInput
from raydec.core.speculation.proposal import MODELLED, DraftBudget, DraftRequest, Proposal, worth_another_pass
from raydec.worker.sampler import apply_logits_processors, row_noise_key, sampling_filters, upload
from raydec_kernels import Kernels

# Temperature, top-k, top-p and min-p. A greedy request gets a plain softmax, whose peak serves as its confidence.
_PLAIN_SOFTMAX = (1, 0, 1, 0)


class SampledDraftToken(NamedTuple):
    """One draft token, with the drafter's uncalibrated confidence that the target will accept it."""

    token: int
    confidence: float
    # Whether the confidence reflects the sampling noise, which the target shares, as well as the logits.
    confidence_from_noise: bool = False
    distribution: Tensor | None = None  # [V] what the token was sampled from, for the rejection verifier


@dataclass
class PartialDraft:
    """One request's draft, while a model adds tokens to it."""

    request: DraftRequest
    budget: DraftBudget
    depth: int  # the request's depth, or less if the drafter has a limit of its own
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    distributions: list[Tensor] = field(default_factory=list)
    survival: float = 1.0  # the estimated probability that every token so far is accepted

    @property
    def last_token(self) -> int:
        """The token that the next draft token follows."""
        return (self.tokens or self.request.tokens)[-1]

    @property
    def finished(self) -> bool:
        """Whether it is at full depth, ends in a stop token, or is too unlikely to be worth extending."""
        length = len(self.tokens)
        if length >= self.depth:
            return True
        if length == 0:
            return False
        if self.tokens[-1] in self.request.sampling.stop_token_ids:
            return True
        return self.survival <= self.budget.stop_threshold(length)

    def sampling_input(self, lookahead: list[int]) -> SamplingInput:
        """Describes the rows of logits for its next token, and for the token after each one in `lookahead`."""
        request = self.request
        return SamplingInput(
            sampling=request.sampling,
            choice=request.choice,
            prompt_length=request.prompt_length,
            position=len(request.tokens) + len(self.tokens),
            history=request.tokens + self.tokens if request.sampling.penalized else [],
            drafts=lookahead,
        )

    def append(self, sampled: SampledDraftToken) -> None:
        self.tokens.append(sampled.token)
        self.confidences.append(sampled.confidence)
        if sampled.distribution is not None:
            self.distributions.append(sampled.distribution)
        if self.budget.curve:
            self.survival *= self.budget.curve.probability(sampled.confidence)

    def to_proposal(self) -> Proposal:
        probabilities = torch.stack(self.distributions).cpu().numpy().tobytes() if self.distributions else None
        return Proposal(
            request_id=self.request.request_id,
            sequence_length=len(self.request.tokens),
            source=MODELLED,
            tokens=self.tokens,
            confidences=self.confidences,
            probabilities=probabilities,
        )


def worth_extending(drafts: Sequence[PartialDraft]) -> bool:
    """Whether these unfinished drafts together justify one more forward pass, by their budgets."""
    return worth_another_pass([(draft.survival, len(draft.tokens), draft.budget) for draft in drafts])


def _is_plain_greedy(sampling_input: SamplingInput) -> bool:
    sampling = sampling_input.sampling
    return sampling.greedy and not (sampling.logit_bias or sampling.penalized or sampling.min_tokens)


class DraftSampler:
    """Samples as the target does: with the request's sampling options and, for the coupled verifier, its noise.

    `vocab_size` is the target's. `rejection` is set for the rejection verifier. A drafter with a reduced vocabulary
    gives `target_ids`, the target's token id for each column of its logits.
    """

    def __init__(self, kernels: Kernels, vocab_size: int, rejection: bool, target_ids: Tensor | None = None) -> None:
        self._kernels = kernels
        self._vocab_size = vocab_size
        self._rejection = rejection
        self._target_ids = target_ids
        self._target_id_list = None if target_ids is None else target_ids.tolist()

    def sample(
        self, logits: Tensor, drafts: Sequence[PartialDraft], sampling_inputs: list[SamplingInput]
    ) -> list[SampledDraftToken]:
        """Returns a token for each row of `logits`, which is overwritten. Each draft has one sampling input."""
        # Plain greedy requests need only an argmax, which is cheaper over a reduced vocabulary.
        column_ids = self._target_id_list if all(map(_is_plain_greedy, sampling_inputs)) else None
        if column_ids is None:
            logits = self._to_target_vocab(logits)
            apply_logits_processors(logits, sampling_inputs)
        row_filters = upload(sampling_filters(sampling_inputs, greedy=_PLAIN_SOFTMAX), self._kernels.device)
        probabilities = self._kernels.probabilities(logits, row_filters)

        peaks, columns = probabilities.max(dim=1)
        most_likely = [
            SampledDraftToken(column_ids[column] if column_ids else column, peak)
            for column, peak in zip(columns.tolist(), peaks.tolist(), strict=True)
        ]
        if all(sampling_input.sampling.greedy for sampling_input in sampling_inputs):
            return most_likely
        return self._sample_with_noise(probabilities, most_likely, drafts, sampling_inputs)

    def _to_target_vocab(self, logits: Tensor) -> Tensor:
        """Returns [rows, the target's vocabulary], with -inf for tokens that the drafter lacks."""
        if self._target_ids is not None:
            full = logits.new_full((len(logits), self._vocab_size), -torch.inf)
            return full.index_copy_(1, self._target_ids, logits)
        padding = self._vocab_size - logits.shape[1]  # negative, and so a cut, if the drafter's is larger
        return torch.nn.functional.pad(logits, (0, padding), value=-torch.inf) if padding else logits

    def _sample_with_noise(
        self,
        probabilities: Tensor,
        most_likely: list[SampledDraftToken],
        drafts: Sequence[PartialDraft],
        sampling_inputs: list[SamplingInput],
    ) -> list[SampledDraftToken]:
        """Samples each row by the Gumbel-max rule. Rows of greedy requests keep their `most_likely` token."""
        noise_keys = []
        is_greedy = []
        for draft, sampling_input in zip(drafts, sampling_inputs, strict=True):
            # The coupled verifier needs the target's own noise, which is stream 0.
            # The rejection verifier needs noise that neither the target nor an earlier step has used.
            noise_stream = len(draft.request.tokens) if self._rejection else 0
            for row in range(len(sampling_input.drafts) + 1):
                noise_keys.append(row_noise_key(sampling_input, row, noise_stream))
                is_greedy.append(sampling_input.sampling.greedy)
        tokens, leads = self._kernels.sample(probabilities, upload(torch.tensor(noise_keys), self._kernels.device))

        sampled = []
        for row, (token, lead) in enumerate(zip(tokens.tolist(), leads.tolist(), strict=True)):
            if is_greedy[row]:
                sampled.append(most_likely[row])
            elif self._rejection:  # whether a token is verified must not depend on which token was sampled
                sampled.append(SampledDraftToken(token, most_likely[row].confidence, distribution=probabilities[row]))
            else:
                # A lead runs from 0.5, a tie with the runner-up, to 1. Under the same noise, a token that won by
                # a wide margin here is likely to win for the target too.
                sampled.append(SampledDraftToken(token, 2 * lead - 1, confidence_from_noise=True))
        return sampled
