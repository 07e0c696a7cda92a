"""The n-gram (prompt lookup) drafter, which copies from the request's own text. It needs no model and no torch."""

from collections import defaultdict

from raydec.core.speculation.proposal import COPIED, DraftRequest, DraftResult, Proposal
from raydec.drafters.suffix_index import NgramDraft, SuffixIndex

# Drafters that have a model try an n-gram lookup first, and skip their forward pass if the match is this long.
LONG_MATCH_TOKENS = 10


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
