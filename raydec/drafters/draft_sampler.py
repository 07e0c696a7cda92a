"""Samples draft tokens from a drafter's logits, and collects them into drafts. Every drafter with a model uses this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raydec.core.scheduling.step_plan import SamplingInput
from raydec.core.speculation.proposal import MODELLED, DraftBudget, DraftRequest, Proposal, worth_another_pass
from raydec.drafters.ngram import blend_with_ngram
from raydec.drafters.suffix_index import SuffixIndex
from raydec.worker.cuda_graphs import CaptureFunction, RowGraphs
from raydec.worker.sampler import apply_logits_processors, row_noise_key, sampling_filters
from raydec.worker.transfers import download, upload
from raydec_kernels import Kernels

# Temperature, top-k, top-p and min-p. A greedy request gets a plain softmax, whose peak serves as its confidence.
_PLAIN_SOFTMAX = (1, 0, 1, 0)
_MIN_TOKENS_LEFT = 2  # this step and the next each yield a token of the target's own


class SampledDraftToken(NamedTuple):
    """One draft token, with the drafter's uncalibrated confidence that the target will accept it."""

    token: int
    confidence: float
    # Whether the confidence reflects the sampling noise, which the target shares, as well as the logits.
    confidence_from_noise: bool = False
    distribution: Tensor | None = None  # [V] what the token was sampled from, for the rejection verifier
    confidence_term: float = 0.0  # what its hidden state adds to the logit of a confidence head


class UnreadSamples(NamedTuple):
    """Draft tokens on the device. `DraftSampler.read` makes sense of them, once `tensors` have been downloaded."""

    tensors: dict[str, Tensor]  # each has one entry per row
    is_greedy: list[bool]  # per row
    column_ids: list[int] | None  # the token of each column, if the logits had a reduced vocabulary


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
    # If set, each greedy token is blended with the n-gram draft from this index of the request's tokens.
    ngram_index: SuffixIndex | None = None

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

    @property
    def has_room_for_another(self) -> bool:
        """Whether `max_tokens` leaves room for a draft after the step that verifies this one."""
        request = self.request
        return request.prompt_length + (request.sampling.max_tokens or 0) - len(request.tokens) > _MIN_TOKENS_LEFT

    def sampling_input(self, lookahead: list[int]) -> SamplingInput:
        """Describes the rows of logits for its next token, and for the token after each one in `lookahead`."""
        request = self.request
        return SamplingInput(
            sampling=request.sampling,
            choice=request.choice,
            prompt_length=request.prompt_length,
            position=len(request.tokens) + len(self.tokens),
            history=request.tokens + self.tokens if request.sampling.needs_history else [],
            drafts=lookahead,
        )

    def append(self, sampled: SampledDraftToken) -> None:
        if self.ngram_index and self.request.sampling.greedy:
            copied = self.ngram_index.lookup(self.request.tokens + self.tokens, depth=1)
            sampled = SampledDraftToken(*blend_with_ngram(copied, sampled.token, sampled.confidence))
        self.tokens.append(sampled.token)
        self.confidences.append(sampled.confidence)
        if sampled.distribution is not None:
            self.distributions.append(sampled.distribution)
        if self.budget.curve:
            self.survival *= self.budget.curve.probability(sampled.confidence)

    def to_proposal(self) -> Proposal:
        probabilities = torch.stack(self.distributions).numpy().tobytes() if self.distributions else None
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
    changes_logits = sampling.logit_bias or sampling.allowed_token_ids or sampling.needs_history or sampling.min_tokens
    return sampling.greedy and not changes_logits


def _sample_rows(
    kernels: Kernels, with_peaks: bool, rejection: bool, logits: Tensor, filters: Tensor, *noise_keys: Tensor
) -> dict[str, Tensor]:
    """Finds each row's most likely token if `with_peaks`, and samples one by the Gumbel-max rule if there is noise."""
    probabilities = kernels.probabilities(logits, filters)
    results = {}
    if with_peaks:
        results["peak"], results["column"] = probabilities.max(dim=1)
    if noise_keys:
        results["token"], results["lead"] = kernels.sample(probabilities, *noise_keys)
        if rejection:
            results["distribution"] = probabilities
    return results


class DraftSampler:
    """Samples as the target does: with the request's sampling options and, for the coupled verifier, its noise.

    `vocab_size` is the target's. `rejection` is set for the rejection verifier. A drafter with a reduced vocabulary
    gives `target_ids`, the target's token id for each column of its logits. On a GPU, each call of `new_capture` gives
    a function that records CUDA graphs.
    """

    def __init__(
        self,
        kernels: Kernels,
        vocab_size: int,
        rejection: bool,
        target_ids: Tensor | None = None,
        new_capture: Callable[[], CaptureFunction | None] = lambda: None,
    ) -> None:
        self.rejection = rejection
        self._kernels = kernels
        self._vocab_size = vocab_size
        self._target_ids = target_ids
        self._target_id_list = None if target_ids is None else target_ids.tolist()
        self._capture = None if rejection else new_capture()
        self._graphs: dict[tuple[bool, bool, int], RowGraphs[dict[str, Tensor]]] = {}

    def sample(
        self, logits: Tensor, drafts: Sequence[PartialDraft], sampling_inputs: list[SamplingInput]
    ) -> list[SampledDraftToken]:
        """Returns a token for each row of `logits`, which is overwritten. Each draft has one sampling input."""
        if logits.is_cpu and all(map(_is_plain_greedy, sampling_inputs)) and logits.shape[1] <= self._vocab_size:
            return [self._likeliest(row) for row in logits.numpy()]
        samples = self.start(logits, drafts, sampling_inputs)
        return self.read(samples, download(list(samples.tensors.values())))

    def _likeliest(self, logits: np.ndarray) -> SampledDraftToken:
        """The greedy token of one row. On a CPU this takes about half the time that `start` and `read` would."""
        column = int(logits.argmax())
        peak = 1 / float(np.exp(logits - logits[column]).sum())
        token = self._target_id_list[column] if self._target_id_list else column
        return SampledDraftToken(token, peak if peak > 0 else 0.0)  # a broken drafter's logits may be NaN

    def start(
        self, logits: Tensor, drafts: Sequence[PartialDraft], sampling_inputs: list[SamplingInput]
    ) -> UnreadSamples:
        """Queues the work of `sample`, without waiting for the device."""

        def noise_keys() -> Tensor:
            keys = []
            for draft, sampling_input in zip(drafts, sampling_inputs, strict=True):
                # The coupled verifier needs the target's own noise, which is stream 0.
                # The rejection verifier needs noise that neither the target nor an earlier step has used.
                noise_stream = len(draft.request.tokens) if self.rejection else 0
                keys += [
                    row_noise_key(sampling_input, row, noise_stream) for row in range(len(sampling_input.drafts) + 1)
                ]
            return torch.tensor(keys)

        return self._start(logits, sampling_inputs, noise_keys)

    def start_ahead(
        self, logits: Tensor, sampling_inputs: list[SamplingInput], num_accepted: Tensor, max_accepted: int
    ) -> UnreadSamples:
        """Like `start`, for blocks that lie `num_accepted + 1` positions past those of their sampling inputs.

        `num_accepted` is on the device, so the host gives the noise for every position that a block could have.
        """
        depth = len(logits) // len(sampling_inputs)

        def noise_keys() -> Tensor:
            rows = range(1, 1 + max_accepted + depth)
            keys = torch.tensor([[row_noise_key(each, row) for row in rows] for each in sampling_inputs])
            by_accepted = upload(keys, logits.device).unfold(1, depth, 1)  # [requests, max_accepted + 1, depth]
            return by_accepted.gather(1, num_accepted[:, None, None].expand(-1, 1, depth)).flatten()

        return self._start(logits, sampling_inputs, noise_keys)

    def _start(
        self, logits: Tensor, sampling_inputs: list[SamplingInput], noise_keys: Callable[[], Tensor]
    ) -> UnreadSamples:
        # Plain greedy requests need only an argmax, which is cheaper over a reduced vocabulary.
        column_ids = self._target_id_list if all(map(_is_plain_greedy, sampling_inputs)) else None
        if column_ids is None:
            logits = self._to_target_vocab(logits)
            apply_logits_processors(logits, sampling_inputs)
        is_greedy = [each.sampling.greedy for each in sampling_inputs for _ in range(len(each.drafts) + 1)]
        with_peaks = any(is_greedy) or self.rejection
        with_noise = not all(is_greedy)
        variant = (with_peaks, with_noise, logits.shape[1])
        if variant not in self._graphs:
            function = partial(_sample_rows, self._kernels, with_peaks, self.rejection)
            self._graphs[variant] = RowGraphs(function, self._kernels.device, self._capture)
        filters = sampling_filters(sampling_inputs, greedy=_PLAIN_SOFTMAX)
        tensors = self._graphs[variant](logits, filters, *([noise_keys()] if with_noise else []))
        return UnreadSamples(tensors, is_greedy, column_ids)

    def read(self, samples: UnreadSamples, downloaded: list[Tensor]) -> list[SampledDraftToken]:
        """Returns a token for each row. `downloaded` has the host's copies of `samples.tensors`, in order."""
        on_host = dict(zip(samples.tensors, downloaded, strict=True))
        distributions = on_host.pop("distribution", None)
        values = {name: tensor.tolist() for name, tensor in on_host.items()}
        sampled = []
        for row, is_greedy in enumerate(samples.is_greedy):
            if is_greedy:
                column = values["column"][row]
                token = samples.column_ids[column] if samples.column_ids else column
                sampled.append(SampledDraftToken(token, values["peak"][row]))
            elif distributions is not None:  # whether a token is verified must not depend on which token was sampled
                sampled.append(SampledDraftToken(values["token"][row], values["peak"][row], False, distributions[row]))
            else:
                # A lead runs from 0.5, a tie with the runner-up, to 1. Under the same noise, a token that won by
                # a wide margin here is likely to win for the target too.
                confidence = 2 * values["lead"][row] - 1
                sampled.append(SampledDraftToken(values["token"][row], confidence, confidence_from_noise=True))
        return sampled

    def _to_target_vocab(self, logits: Tensor) -> Tensor:
        """Returns [rows, the target's vocabulary], with -inf for tokens that the drafter lacks."""
        if self._target_ids is not None:
            full = logits.new_full((len(logits), self._vocab_size), -torch.inf)
            return full.index_copy_(1, self._target_ids, logits)
        padding = self._vocab_size - logits.shape[1]  # negative, and so a cut, if the drafter's is larger
        return torch.nn.functional.pad(logits, (0, padding), value=-torch.inf) if padding else logits
