"""Drafts that come from the request itself and cost nothing: its predicted output, and its grammar's forced tokens."""

from collections.abc import Callable
from dataclasses import replace

from raydec.core.scheduling.sequence import Sequence
from raydec.core.speculation.prediction_matcher import CONFIDENT_MATCH_TOKENS, PredictionMatcher
from raydec.core.speculation.proposal import FORCED, PREDICTED, DraftRequest, Proposal


class RequestDrafts:
    """Proposes a request's own drafts, and chooses between them and the drafter's.

    `forced_tokens` takes a request id, and returns the tokens that its grammar forces next.
    """

    def __init__(self, forced_tokens: Callable[[str], list[int]]) -> None:
        self._forced_tokens = forced_tokens
        self._matchers: dict[str, PredictionMatcher] = {}

    def release(self, request_id: str) -> None:
        self._matchers.pop(request_id, None)

    def skip_predicted(self, decoding: list[Sequence], draft_requests: list[DraftRequest]) -> list[DraftRequest]:
        """Drops the draft requests of sequences that are following their prediction, since they need no drafter."""
        following = set()
        for sequence in decoding:
            if sequence.request.prediction:
                matcher = self._updated_matcher(sequence)
                if matcher.match_length >= CONFIDENT_MATCH_TOKENS and matcher.next_tokens(1):
                    following.add(sequence.id)
        return [draft_request for draft_request in draft_requests if draft_request.request_id not in following]

    def merge(self, decoding: list[Sequence], proposals: list[Proposal]) -> list[Proposal]:
        """Returns the best proposal for each sequence, among the drafter's `proposals` and the request's own.

        The choice never depends on a token that was sampled for rejection sampling, which would bias the output.
        """
        best = {proposal.request_id: proposal for proposal in proposals}
        for sequence in decoding:
            if not (sequence.request.prediction or sequence.request.grammar):
                continue
            depth = sequence.draft_limit
            if depth < 1:
                continue
            offers = (self._propose_prediction(sequence, depth), best.get(sequence.id))
            candidates = [offer for offer in offers if offer and offer.tokens]
            proposal = max(candidates, key=lambda candidate: candidate.confidences[0], default=None)
            if forced := self._forced_tokens(sequence.id)[:depth]:
                proposal = _with_forced_tokens(sequence, proposal, forced)
            if proposal:
                best[sequence.id] = proposal
        return list(best.values())

    def _updated_matcher(self, sequence: Sequence) -> PredictionMatcher:
        """Returns the sequence's matcher, having given it any output tokens that it has not seen."""
        request = sequence.request
        if request.id not in self._matchers:
            self._matchers[request.id] = PredictionMatcher(request.prediction)
        matcher = self._matchers[request.id]
        matcher.extend(sequence.tokens[len(request.prompt) + matcher.num_tokens :])
        return matcher

    def _propose_prediction(self, sequence: Sequence, depth: int) -> Proposal | None:
        if not sequence.request.prediction:
            return None
        matcher = self._updated_matcher(sequence)
        tokens = matcher.next_tokens(depth)
        # Laplace's rule of succession: a match of n tokens goes on with probability (n + 1) / (n + 2).
        match_lengths = range(matcher.match_length, matcher.match_length + len(tokens))
        confidences = [(length + 1) / (length + 2) for length in match_lengths]
        return Proposal(sequence.id, len(sequence.tokens), PREDICTED, tokens, confidences)


def _with_forced_tokens(sequence: Sequence, proposal: Proposal | None, forced: list[int]) -> Proposal:
    """Marks the forced tokens as certain if the proposal starts with them, and otherwise proposes them instead."""
    certain = [1.0] * len(forced)
    if proposal and proposal.probabilities is None and proposal.tokens[: len(forced)] == forced:
        return replace(proposal, confidences=certain + proposal.confidences[len(forced) :])
    return Proposal(sequence.id, len(sequence.tokens), FORCED, forced, certain)
