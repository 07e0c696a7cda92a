"""The n-gram (prompt lookup) drafter, which copies from the request's own text. It needs no model and no torch."""

from collections import defaultdict

from raydec.core.speculation.proposal import COPIED, DraftRequest, DraftResult, Proposal
from raydec.drafters.suffix_index import NgramDraft, SuffixIndex

# Drafters that have a model try an n-gram lookup first, and skip their forward pass if the match is this long.
LONG_MATCH_TOKENS = 10
# When a model and an n-gram agree, the product of their odds is raised to this power and multiplied by this. Both were
# fitted by logistic regression, and need only be rough, since the gate calibrates the result.
_AGREEMENT_EXPONENT = 0.65
_AGREEMENT_ODDS = 6.0
_MAX_CONFIDENCE = 0.9999


def ngram_proposal(request: DraftRequest, draft: NgramDraft) -> Proposal:
    return Proposal(
        request_id=request.request_id,
        sequence_length=len(request.tokens),
        source=COPIED,
        tokens=draft.tokens,
        confidences=draft.confidences,
        from_prompt=draft.source_position < request.prompt_length,
    )


class NgramDrafter:
    """Proposes whatever followed the best earlier occurrence of a request's latest tokens."""

    def __init__(self) -> None:
        self.indexes: defaultdict[str, SuffixIndex] = defaultdict(SuffixIndex)  # by request id

    def lookup(self, request: DraftRequest) -> NgramDraft:
        """Indexes the request's new tokens, and returns its n-gram draft, which is empty if nothing matches."""
        index = self.indexes[request.request_id]
        index.extend(request.tokens)
        return index.lookup(request.tokens, request.depth)

    def propose(self, draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
        proposals = []
        for request in draft_requests:
            draft = self.lookup(request)
            if draft.tokens:
                proposals.append(ngram_proposal(request, draft))
        return DraftResult(proposals)

    def release(self, request_id: str) -> None:
        self.indexes.pop(request_id, None)


def blend_with_ngram(copied: NgramDraft, token: int, probability: float) -> tuple[int, float]:
    """Chooses between a model's token and the first of an n-gram draft. Returns the choice, with a confidence.

    A drafter with little training has not learnt to copy names and numbers, so the two are right in different places.
    """
    if not copied.tokens:
        return token, probability
    probability = min(probability, _MAX_CONFIDENCE)
    confidence = min(copied.confidences[0], _MAX_CONFIDENCE)
    if copied.tokens[0] == token:
        odds_product = probability / (1 - probability) * confidence / (1 - confidence)
        odds = _AGREEMENT_ODDS * odds_product**_AGREEMENT_EXPONENT
        return token, odds / (1 + odds)
    # As if they were independent, and given that both can't be right.
    chosen = copied.tokens[0] if confidence > probability else token
    return chosen, (max(probability, confidence) - probability * confidence) / (1 - probability * confidence)
