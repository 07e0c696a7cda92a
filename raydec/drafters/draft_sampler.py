"""How any model's logits become drafts: under the request's own options and noise, and with a confidence each."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from raydec.core.scheduling.step_plan import SamplingInput
from raydec.core.speculation.proposal import MODELLED, DraftBudget, DraftRequest, Proposal
from raydec.worker.sampler import apply_logits_processors, filters, row_noise_key, upload
from raydec_kernels import Kernels

LONG_MATCH = 10  # tokens; a match this long is copied, and costs no pass
_UNFILTERED = (1, 0, 1, 0)


class SampledDraftToken(NamedTuple):
    token: int
    confidence: float
    raced: bool  # the confidence comes from the noise that the target will share, and not from the logits alone
    distribution: Tensor | None  # for the rejection rule


@dataclass
class Draft:
    draft_request: DraftRequest
    budget: DraftBudget
    depth: int
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    distributions: list[Tensor] = field(default_factory=list)
    survival: float = 1.0

    @property
    def finished(self) -> bool:
        ended = bool(self.tokens) and self.tokens[-1] in self.draft_request.sampling.stop_token_ids
        length = len(self.tokens)
        return ended or length >= self.depth or (length > 0 and self.survival <= self.budget.stop_threshold(length))

    def draw(self, guesses: list[int]) -> SamplingInput:
        """For its next token, and for one after each guess."""
        draft_request = self.draft_request
        history = draft_request.tokens + self.tokens if draft_request.sampling.penalized else []
        return SamplingInput(
            draft_request.sampling,
            draft_request.choice,
            draft_request.prompt_length,
            len(draft_request.tokens) + len(self.tokens),
            history,
            guesses,
        )

    def add(self, pick: SampledDraftToken) -> None:
        self.tokens.append(pick.token)
        self.confidences.append(pick.confidence)
        self.distributions += [] if pick.distribution is None else [pick.distribution]
        self.survival *= self.budget.curve.probability(pick.confidence) if self.budget.curve else 1.0

    def proposal(self) -> Proposal:
        probabilities = torch.stack(self.distributions).cpu().numpy().tobytes() if self.distributions else None
        return Proposal(
            self.draft_request.request_id,
            len(self.draft_request.tokens),
            MODELLED,
            self.tokens,
            self.confidences,
            probabilities,
        )


def _unadjusted(sampling_input: SamplingInput) -> bool:
    options = sampling_input.sampling
    return options.greedy and not (options.logit_bias or options.penalized or options.min_tokens)


class DraftSampler:
    """`tokens` has the target's id for each column of the logits, where those aren't the target's first."""

    def __init__(self, kernels: Kernels, vocab_size: int, rejection: bool, tokens: Tensor | None = None) -> None:
        self._kernels, self._vocab_size, self._rejection, self._tokens = kernels, vocab_size, rejection, tokens
        self._ids = None if tokens is None else tokens.tolist()

    def _widened(self, logits: Tensor) -> Tensor:
        if self._tokens is not None:
            return logits.new_full((len(logits), self._vocab_size), -torch.inf).index_copy_(1, self._tokens, logits)
        missing = self._vocab_size - logits.shape[1]
        return torch.nn.functional.pad(logits, (0, missing), value=-torch.inf) if missing else logits

    def __call__(
        self, logits: Tensor, drafts: list[Draft], sampling_inputs: list[SamplingInput]
    ) -> list[SampledDraftToken]:
        """One for each row. `logits` is overwritten."""
        kernels, ids = self._kernels, self._ids if all(map(_unadjusted, sampling_inputs)) else None
        if ids is None:
            apply_logits_processors(logits := self._widened(logits), sampling_inputs)
        probabilities = kernels.probabilities(
            logits, upload(filters(sampling_inputs, greedy=_UNFILTERED), kernels.device)
        )
        peaks, favourites = (column.tolist() for column in probabilities.max(dim=1))
        picks = [
            SampledDraftToken(ids[at] if ids else at, peak, False, None)
            for at, peak in zip(favourites, peaks, strict=True)
        ]
        if all(sampling_input.sampling.greedy for sampling_input in sampling_inputs):
            return picks
        rows = [
            (*pair, row) for pair in zip(drafts, sampling_inputs, strict=True) for row in range(len(pair[1].drafts) + 1)
        ]
        # The rejection rule needs noise that neither the target nor an earlier round has used.
        keys = [
            row_noise_key(sampling_input, row, len(draft.draft_request.tokens) if self._rejection else 0)
            for draft, sampling_input, row in rows
        ]
        drawn = kernels.sample(probabilities, upload(torch.tensor(keys), kernels.device))
        for at, (token, lead) in enumerate(zip(*(column.tolist() for column in drawn), strict=True)):
            if rows[at][1].sampling.greedy:
                continue
            # A draw that won by far is likely to win the target's race too.
            raced = SampledDraftToken(token, 2 * lead - 1, True, None)
            picks[at] = SampledDraftToken(token, peaks[at], False, probabilities[at]) if self._rejection else raced
        return picks
