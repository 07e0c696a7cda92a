"""Several named drafters behind one interface."""

from collections.abc import Mapping
from dataclasses import replace

from raydec.core.speculation.proposal import Drafter, DraftRequest, DraftResult


class MultiDrafter:
    def __init__(self, drafters: Mapping[str, Drafter]) -> None:
        self.drafters = drafters

    def propose(self, draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
        parts = {
            name: drafter.propose(own, timeout)
            for name, drafter in self.drafters.items()
            if (own := [draft_request for draft_request in draft_requests if draft_request.drafter == name])
        }
        return DraftResult(
            [proposal for part in parts.values() for proposal in part.proposals],
            by_drafter={name: replace(part, proposals=[]) for name, part in parts.items()},
        )

    def release(self, request_id: str) -> None:
        for drafter in self.drafters.values():
            drafter.release(request_id)
