"""Drafts by copying from the prompt and the output. It needs no model, and no torch."""

from collections import defaultdict

from raydec.core.proposal import COPIED, Ask, Drafted, Proposal
from raydec.drafters.suffix_index import Copy, SuffixIndex


def propose_copy(ask: Ask, copy: Copy) -> Proposal:
    from_prompt = copy.source < ask.prompt_length
    return Proposal(ask.request_id, len(ask.tokens), COPIED, copy.tokens, copy.confidences, from_prompt=from_prompt)


class NgramDrafter:
    def __init__(self) -> None:
        self.indexes: defaultdict[str, SuffixIndex] = defaultdict(SuffixIndex)

    def copy(self, ask: Ask) -> Copy:
        index = self.indexes[ask.request_id]
        index.extend(ask.tokens)
        return index.copy(ask.tokens, ask.depth)

    def propose(self, asks: list[Ask], patience: float) -> Drafted:
        return Drafted([propose_copy(ask, copy) for ask in asks if (copy := self.copy(ask)).tokens])

    def release(self, request_id: str) -> None:
        self.indexes.pop(request_id, None)
