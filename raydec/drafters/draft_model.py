"""Drafts with a smaller model, behind a suffix index.

A long match is copied, and costs no pass. A short one is a guess at the draft model's own next tokens,
which the same pass checks: the draft is what it would have been, in fewer passes.

A request keeps its first page and its last `context` tokens. Older pages are reused, as in a ring.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from raydec.core.pages import Holding, PagePool
from raydec.core.plan import Draw, Segment
from raydec.core.proposal import BACKLOG_A_ROUND, MODELLED, Ask, Drafted, Effort, Proposal, worth_another_pass
from raydec.drafters.ngram import NgramDrafter, propose_copy
from raydec.worker.runner import Runner
from raydec.worker.sampler import adjust, draw_key, filters, row_spans, upload

_LONG_MATCH = 10
_FREE_ROWS = 6  # a pass this small is bound by memory, so guesses may fill it
_UNFILTERED = (1, 0, 1, 0)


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
class _Draft:
    ask: Ask
    effort: Effort
    cache: _Cache
    depth: int
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    distributions: list[Tensor] = field(default_factory=list)
    survival: float = 1.0

    @property
    def finished(self) -> bool:
        ended = bool(self.tokens) and self.tokens[-1] in self.ask.sampling.stop_token_ids
        return ended or len(self.tokens) >= self.depth or (bool(self.tokens) and self.survival <= self.effort.floor)

    def proposal(self) -> Proposal:
        probabilities = torch.stack(self.distributions).cpu().numpy().tobytes() if self.distributions else None
        return Proposal(
            self.ask.request_id, len(self.ask.tokens), MODELLED, self.tokens, self.confidences, probabilities
        )


class DraftModel:
    def __init__(
        self, runner: Runner, pool: PagePool, max_length: int, context: int, vocab_size: int, rejection: bool
    ) -> None:
        """`vocab_size` is the target's, which may be padded differently."""
        self.pool = pool
        self._runner, self._max_length, self._vocab_size, self._rejection = runner, max_length, vocab_size, rejection
        self._shared_vocab = min(vocab_size, runner.model.spec.vocab_size)
        self._context, self._may_skip = context, not runner.model.spec.stateful
        self._copier = NgramDrafter()
        self._caches: dict[str, _Cache] = {}

    @torch.inference_mode()
    def propose(self, asks: list[Ask], patience: float) -> Drafted:
        proposals, drafts, reading, allowance = [], [], [], BACKLOG_A_ROUND
        for ask in asks:
            copy = self._copier.copy(ask)
            draft = self._begin(ask) if copy.matched < _LONG_MATCH else None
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
        while reading or (worth_another_pass([(d.survival, d.effort) for d in active]) if passes else active):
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
        return _Draft(ask, ask.effort, cache, depth)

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
            history = context if ask.sampling.penalized else []
            draws.append(Draw(ask.sampling, ask.choice, ask.prompt_length, len(context), history, guess))
        logits, _ = self._runner.run(segments)
        if logits is not None:
            self._sample(logits, drafts, draws)
        return sum(len(segment.tokens) for segment in segments)

    def _sample(self, logits: Tensor, drafts: list[_Draft], draws: list[Draw]) -> None:
        kernels = self._runner.model.kernels
        if logits.shape[1] != self._vocab_size:
            logits = pad(logits, (0, self._vocab_size - logits.shape[1]), value=-torch.inf)
        adjust(logits, draws)
        probabilities = kernels.probabilities(logits, upload(filters(draws, greedy=_UNFILTERED), kernels.device))
        peaks, favourites = (column.tolist() for column in probabilities.max(dim=1))
        samples, leads = favourites, peaks
        if not all(draw.sampling.greedy for draw in draws):
            # The rejection rule needs noise that neither the target nor an earlier round has used.
            keys = [
                draw_key(draw, row, len(draft.ask.tokens) if self._rejection else 0)
                for draft, draw in zip(drafts, draws, strict=True)
                for row in range(len(draw.drafts) + 1)
            ]
            samples, leads = (
                column.tolist() for column in kernels.draw(probabilities, upload(torch.tensor(keys), kernels.device))
            )
        for draft, (draw, rows) in zip(drafts, row_spans(draws), strict=True):
            for row, guessed in zip(range(rows.start, rows.stop), [*draw.drafts, None], strict=True):
                token, confidence = favourites[row], peaks[row]
                if not draw.sampling.greedy:
                    token = samples[row]
                    if self._rejection:
                        draft.distributions.append(probabilities[row])
                    else:  # a draw that won by far is likely to win the target's race too
                        confidence = 2 * leads[row] - 1
                draft.tokens.append(token)
                draft.confidences.append(confidence)
                draft.survival *= draft.effort.curve.chance(confidence) if draft.effort.curve else 1.0
                if token != guessed or draft.finished:
                    break
            del draft.cache.tentative[len(draft.ask.tokens) + len(draft.tokens) - 1 - draft.cache.settled :]
