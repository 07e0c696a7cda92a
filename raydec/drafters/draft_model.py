"""Drafts with a smaller model, behind a suffix index.

A long match is copied, and costs no pass. A short one is a guess at the draft model's own next tokens,
which the same pass checks: the draft is what it would have been, in fewer passes.

A request keeps its first page and its last `context` tokens. Older pages are reused, as in a ring.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from raydec.core.scheduling.page_pool import PagePool, PageTable
from raydec.core.scheduling.step_plan import SamplingInput, Segment
from raydec.core.speculation.proposal import MAX_DRAFTER_PREFILL_TOKENS, DraftRequest, DraftResult, worth_another_pass
from raydec.drafters.draft_sampler import LONG_MATCH, Draft, DraftSampler
from raydec.drafters.ngram import NgramDrafter, propose_copy
from raydec.worker.model_runner import ModelRunner
from raydec.worker.sampler import row_spans

_FREE_ROWS = 6  # a pass this small is bound by memory, so guesses may fill it


@dataclass
class _Cache:
    """What the model holds for one request."""

    page_table: PageTable = field(default_factory=PageTable)
    settled: int = 0  # computed tokens that are the request's own
    tentative: list[int] = field(default_factory=list)  # computed after those, perhaps wrongly

    def reconcile(self, tokens: list[int]) -> None:
        for token in self.tentative:
            if self.settled >= len(tokens) - 1 or tokens[self.settled] != token:
                break
            self.settled += 1
        self.tentative = []


@dataclass
class _Draft(Draft):
    cache: _Cache = field(default_factory=_Cache)


class DraftModelDrafter:
    def __init__(
        self, runner: ModelRunner, pool: PagePool, max_length: int, context: int, vocab_size: int, rejection: bool
    ) -> None:
        """`vocab_size` is the target's, which may be padded differently."""
        self.pool = pool
        self._runner, self._max_length = runner, max_length
        self._pick = DraftSampler(runner.model.kernels, vocab_size, rejection)
        self._shared_vocab = min(vocab_size, runner.model.spec.vocab_size)
        self._context, self._may_skip = context, not runner.model.spec.stateful
        self._copier = NgramDrafter()
        self._caches: dict[str, _Cache] = {}

    @torch.inference_mode()
    def propose(self, draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
        proposals, drafts, reading, allowance = [], [], [], MAX_DRAFTER_PREFILL_TOKENS
        for draft_request in draft_requests:
            copy = self._copier.copy(draft_request)
            draft = self._begin(draft_request) if copy.matched < LONG_MATCH else None
            if draft:
                backlog = max(len(draft_request.tokens) - draft.cache.settled - 2, 0)  # two new tokens are usual
                if backlog <= allowance:
                    drafts.append(draft)
                elif allowance:
                    reading.append(
                        self._segment(
                            draft_request, draft.cache, draft_request.tokens[draft.cache.settled :][:allowance], 0
                        )
                    )
                draft, allowance = (draft, allowance - backlog) if backlog <= allowance else (None, 0)
            if draft is None and copy.tokens:
                proposals.append(propose_copy(draft_request, copy))
        passes, rows, active = 0, 0, drafts
        while reading or (
            worth_another_pass([(d.survival, len(d.tokens), d.budget) for d in active]) if passes else active
        ):
            passes, rows, reading = passes + 1, rows + self._advance(active, reading), []
            active = [draft for draft in active if not draft.finished]
        proposals += [draft.proposal() for draft in drafts]
        return DraftResult(proposals, passes, rows, MAX_DRAFTER_PREFILL_TOKENS - allowance)

    def release(self, request_id: str) -> None:
        self._copier.release(request_id)
        self._drop(request_id)

    def _drop(self, request_id: str) -> None:
        if cache := self._caches.pop(request_id, None):
            self.pool.release(cache.page_table)

    def _begin(self, draft_request: DraftRequest) -> _Draft | None:
        """None where the model isn't wanted, has no room, or is too far behind to be worth it."""
        length = len(draft_request.tokens)
        cache = self._caches.get(draft_request.request_id)
        if length > self._max_length or (cache and cache.page_table.restore is not None):  # its snapshot may have gone
            self._drop(draft_request.request_id)
        if draft_request.budget is None or length > self._max_length:
            return None
        if (cache := self._caches.get(draft_request.request_id)) is None:
            cache = _Cache()
            if (cached := self.pool.allocate(cache.page_table, draft_request.tokens[: self._context])) is None:
                return None
            cache.settled, self._caches[draft_request.request_id] = cached, cache
        cache.reconcile(draft_request.tokens)
        self.pool.cache_full_pages(cache.page_table, draft_request.tokens, cache.settled)
        resume = max(cache.settled, length - self._context) if self._may_skip else cache.settled
        if length - resume > draft_request.budget.max_prefill_tokens:
            return None
        if cache.settled >= self.pool.page_size:
            self.pool.evict_before(cache.page_table, (length if self._may_skip else cache.settled) - self._context)
            cache.settled = max(cache.settled, self.pool.page_size + cache.page_table.num_evicted)
        reach = min(length, cache.settled + MAX_DRAFTER_PREFILL_TOKENS + 2)
        depth = min(
            draft_request.depth, self._max_length - length + 1, self.pool.max_length(cache.page_table) - reach + 1
        )
        if depth < 1:
            return None
        self.pool.grow(cache.page_table, reach + depth - 1)
        return _Draft(draft_request, draft_request.budget, depth, cache=cache)

    def _segment(self, draft_request: DraftRequest, cache: _Cache, tokens: list[int], sampled: int) -> Segment:
        start = cache.settled + len(cache.tentative)
        cache.tentative += tokens
        known = [token if token < self._shared_vocab else 0 for token in tokens]  # the target's padding ids
        state = self.pool.plan_state_update(cache.page_table, min(start + len(tokens), len(draft_request.tokens) - 1))
        return Segment(
            draft_request.request_id, known, start, cache.page_table.pages, sampled, state, cache.page_table.num_evicted
        )

    def _guess(self, draft: _Draft, context: list[int], rows: int) -> list[int]:
        depth = min(rows, draft.depth - len(draft.tokens)) - 1
        return self._copier.indexes[draft.draft_request.request_id].copy(context, depth).tokens if depth > 0 else []

    def _advance(self, drafts: list[_Draft], reading: list[Segment]) -> int:
        """One pass, which adds at least a token to each draft. Returns its rows."""
        segments, sampling_inputs = list(reading), []
        for draft in drafts:
            draft_request, cache, context = draft.draft_request, draft.cache, draft.draft_request.tokens + draft.tokens
            new = context[cache.settled + len(cache.tentative) :]
            guess = self._guess(draft, context, _FREE_ROWS // len(drafts))
            segments.append(self._segment(draft_request, cache, new + guess, len(guess) + 1))
            sampling_inputs.append(draft.draw(guess))
        logits, _ = self._runner.run(segments)
        if logits is not None:
            self._sample(logits, drafts, sampling_inputs)
        return sum(len(segment.tokens) for segment in segments)

    def _sample(self, logits: Tensor, drafts: list[_Draft], sampling_inputs: list[SamplingInput]) -> None:
        picks = self._pick(logits, [*drafts], sampling_inputs)
        for draft, (sampling_input, rows) in zip(drafts, row_spans(sampling_inputs), strict=True):
            for pick, guessed in zip(picks[rows], [*sampling_input.drafts, None], strict=True):
                draft.add(pick)
                if pick.token != guessed or draft.finished:
                    break
            del draft.cache.tentative[len(draft.draft_request.tokens) + len(draft.tokens) - 1 - draft.cache.settled :]
