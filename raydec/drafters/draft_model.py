"""Drafts with a smaller model, behind a suffix index.

A long match is copied, and costs no pass. A short one is a guess at the draft model's own next tokens,
which the same pass checks: the draft is what it would have been, in fewer passes.

A request keeps its first page and its last `context` tokens. Older pages are reused, as in a ring.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from raydec.core.pages import Holding, PagePool
from raydec.core.plan import Draw, Segment
from raydec.core.proposal import BACKLOG_A_ROUND, Ask, Drafted, worth_another_pass
from raydec.drafters.drafting import LONG_MATCH, Draft, Picker
from raydec.drafters.ngram import NgramDrafter, propose_copy
from raydec.worker.runner import Runner
from raydec.worker.sampler import row_spans

_FREE_ROWS = 6  # a pass this small is bound by memory, so guesses may fill it


@dataclass
class _Cache:
    """What the model holds for one request."""

    holding: Holding = field(default_factory=Holding)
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


class DraftModel:
    def __init__(
        self, runner: Runner, pool: PagePool, max_length: int, context: int, vocab_size: int, rejection: bool
    ) -> None:
        """`vocab_size` is the target's, which may be padded differently."""
        self.pool = pool
        self._runner, self._max_length = runner, max_length
        self._pick = Picker(runner.model.kernels, vocab_size, rejection)
        self._shared_vocab = min(vocab_size, runner.model.spec.vocab_size)
        self._context, self._may_skip = context, not runner.model.spec.stateful
        self._copier = NgramDrafter()
        self._caches: dict[str, _Cache] = {}

    @torch.inference_mode()
    def propose(self, asks: list[Ask], patience: float) -> Drafted:
        proposals, drafts, reading, allowance = [], [], [], BACKLOG_A_ROUND
        for ask in asks:
            copy = self._copier.copy(ask)
            draft = self._begin(ask) if copy.matched < LONG_MATCH else None
            if draft:
                backlog = max(len(ask.tokens) - draft.cache.settled - 2, 0)  # two new tokens are usual
                if backlog <= allowance:
                    drafts.append(draft)
                elif allowance:
                    reading.append(self._segment(ask, draft.cache, ask.tokens[draft.cache.settled :][:allowance], 0))
                draft, allowance = (draft, allowance - backlog) if backlog <= allowance else (None, 0)
            if draft is None and copy.tokens:
                proposals.append(propose_copy(ask, copy))
        passes, rows, active = 0, 0, drafts
        while reading or (
            worth_another_pass([(d.survival, len(d.tokens), d.effort) for d in active]) if passes else active
        ):
            passes, rows, reading = passes + 1, rows + self._advance(active, reading), []
            active = [draft for draft in active if not draft.finished]
        proposals += [draft.proposal() for draft in drafts]
        return Drafted(proposals, passes, rows, BACKLOG_A_ROUND - allowance)

    def release(self, request_id: str) -> None:
        self._copier.release(request_id)
        self._drop(request_id)

    def _drop(self, request_id: str) -> None:
        if cache := self._caches.pop(request_id, None):
            self.pool.close(cache.holding)

    def _begin(self, ask: Ask) -> _Draft | None:
        """None where the model isn't wanted, has no room, or is too far behind to be worth it."""
        length = len(ask.tokens)
        cache = self._caches.get(ask.request_id)
        if length > self._max_length or (cache and cache.holding.restore is not None):  # its snapshot may have gone
            self._drop(ask.request_id)
        if ask.effort is None or length > self._max_length:
            return None
        if (cache := self._caches.get(ask.request_id)) is None:
            cache = _Cache()
            if (cached := self.pool.open(cache.holding, ask.tokens[: self._context])) is None:
                return None
            cache.settled, self._caches[ask.request_id] = cached, cache
        cache.reconcile(ask.tokens)
        self.pool.publish(cache.holding, ask.tokens, cache.settled)
        resume = max(cache.settled, length - self._context) if self._may_skip else cache.settled
        if length - resume > ask.effort.max_backlog:
            return None
        if cache.settled >= self.pool.page_size:
            self.pool.slide(cache.holding, (length if self._may_skip else cache.settled) - self._context)
            cache.settled = max(cache.settled, self.pool.page_size + cache.holding.skipped)
        reach = min(length, cache.settled + BACKLOG_A_ROUND + 2)
        depth = min(ask.depth, self._max_length - length + 1, self.pool.room(cache.holding) - reach + 1)
        if depth < 1:
            return None
        self.pool.grow(cache.holding, reach + depth - 1)
        return _Draft(ask, ask.effort, depth, cache=cache)

    def _segment(self, ask: Ask, cache: _Cache, tokens: list[int], sampled: int) -> Segment:
        start = cache.settled + len(cache.tentative)
        cache.tentative += tokens
        known = [token if token < self._shared_vocab else 0 for token in tokens]  # the target's padding ids
        state = self.pool.move(cache.holding, min(start + len(tokens), len(ask.tokens) - 1))
        return Segment(ask.request_id, known, start, cache.holding.pages, sampled, state, cache.holding.skipped)

    def _guess(self, draft: _Draft, context: list[int], rows: int) -> list[int]:
        depth = min(rows, draft.depth - len(draft.tokens)) - 1
        return self._copier.indexes[draft.ask.request_id].copy(context, depth).tokens if depth > 0 else []

    def _advance(self, drafts: list[_Draft], reading: list[Segment]) -> int:
        """One pass, which adds at least a token to each draft. Returns its rows."""
        segments, draws = list(reading), []
        for draft in drafts:
            ask, cache, context = draft.ask, draft.cache, draft.ask.tokens + draft.tokens
            new = context[cache.settled + len(cache.tentative) :]
            guess = self._guess(draft, context, _FREE_ROWS // len(drafts))
            segments.append(self._segment(ask, cache, new + guess, len(guess) + 1))
            draws.append(draft.draw(guess))
        logits, _ = self._runner.run(segments)
        if logits is not None:
            self._sample(logits, drafts, draws)
        return sum(len(segment.tokens) for segment in segments)

    def _sample(self, logits: Tensor, drafts: list[_Draft], draws: list[Draw]) -> None:
        picks = self._pick(logits, [*drafts], draws)
        for draft, (draw, rows) in zip(drafts, row_spans(draws), strict=True):
            for pick, guessed in zip(picks[rows], [*draw.drafts, None], strict=True):
                draft.add(pick)
                if pick.token != guessed or draft.finished:
                    break
            del draft.cache.tentative[len(draft.ask.tokens) + len(draft.tokens) - 1 - draft.cache.settled :]
