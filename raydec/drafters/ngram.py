"""Drafts by copying from the prompt and the output. It needs no model, and no torch."""

from collections import defaultdict

from raydec.core.speculation.proposal import COPIED, DraftRequest, DraftResult, Proposal
from raydec.drafters.suffix_index import Copy, SuffixIndex


def propose_copy(draft_request: DraftRequest, copy: Copy) -> Proposal:
    from_prompt = copy.source < draft_request.prompt_length
    return Proposal(
        draft_request.request_id,
        len(draft_request.tokens),
        COPIED,
        copy.tokens,
        copy.confidences,
        from_prompt=from_prompt,
    )


class NgramDrafter:
    def __init__(self) -> None:
        self.indexes: defaultdict[str, SuffixIndex] = defaultdict(SuffixIndex)

    def copy(self, draft_request: DraftRequest) -> Copy:
        index = self.indexes[draft_request.request_id]
        index.extend(draft_request.tokens)
        return index.copy(draft_request.tokens, draft_request.depth)

    def propose(self, draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
        return DraftResult(
            [
                propose_copy(draft_request, copy)
                for draft_request in draft_requests
                if (copy := self.copy(draft_request)).tokens
            ]
        )

    def release(self, request_id: str) -> None:
        self.indexes.pop(request_id, None)
