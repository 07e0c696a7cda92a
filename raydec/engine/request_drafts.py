"""Drafts that a request brings with it, which cost nothing: its prediction, and what its grammar forces."""

from collections.abc import Callable
from dataclasses import replace

from raydec.core.scheduling.sequence import Sequence
from raydec.core.speculation.prediction_matcher import CONFIDENT_MATCH_TOKENS, PredictionMatcher
from raydec.core.speculation.proposal import FORCED, PREDICTED, DraftRequest, Proposal


class RequestDrafts:
    def __init__(self, forced: Callable[[str], list[int]]) -> None:
        self._forced = forced
        self._followers: dict[str, PredictionMatcher] = {}

    def release(self, request_id: str) -> None:
        self._followers.pop(request_id, None)

    def unanswered(self, decoding: list[Sequence], draft_requests: list[DraftRequest]) -> list[DraftRequest]:
        """No drafter is asked while an answer keeps to its prediction."""
        sure = {
            s.id
            for s in decoding
            if (own := self._follower(s)) and own.match_length >= CONFIDENT_MATCH_TOKENS and own.expected(1)
        }
        return [draft_request for draft_request in draft_requests if draft_request.request_id not in sure]

    def merge(self, decoding: list[Sequence], proposals: list[Proposal]) -> list[Proposal]:
        """The best for each sequence. No choice looks at a token that was drawn for the rejection rule."""
        best = {proposal.request_id: proposal for proposal in proposals}
        for sequence in decoding:
            request, depth = sequence.request, sequence.draft_limit
            if depth < 1 or not (request.prediction or request.grammar):
                continue
            offers = filter(None, (self._predicted(sequence), best.get(request.id)))
            offer = max((o for o in offers if o.tokens), key=lambda o: o.confidences[0], default=None)
            if forced := self._forced(request.id)[:depth]:
                certain = [1.0] * len(forced)
                if offer and offer.probabilities is None and offer.tokens[: len(forced)] == forced:
                    offer = replace(offer, confidences=certain + offer.confidences[len(forced) :])
                else:
                    offer = Proposal(request.id, len(sequence.tokens), FORCED, forced, certain)
            if offer:
                best[request.id] = offer
        return list(best.values())

    def _follower(self, sequence: Sequence) -> PredictionMatcher | None:
        if not (request := sequence.request).prediction:
            return None
        if request.id not in self._followers:
            self._followers[request.id] = PredictionMatcher(request.prediction)
        follower = self._followers[request.id]
        follower.extend(sequence.tokens[len(request.prompt) + follower.num_tokens :])
        return follower

    def _predicted(self, sequence: Sequence) -> Proposal | None:
        if (follower := self._follower(sequence)) is None:
            return None
        tokens = follower.expected(sequence.draft_limit)
        # Laplace's rule of succession, which the gate calibrates.
        confidences = [
            (run + 1) / (run + 2) for run in range(follower.match_length, follower.match_length + len(tokens))
        ]
        return Proposal(sequence.id, len(sequence.tokens), PREDICTED, tokens, confidences)
