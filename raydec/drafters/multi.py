"""Serves several named drafters (`--drafters`) through one `Drafter` interface."""

from collections.abc import Mapping
from dataclasses import replace

from raydec.core.speculation.proposal import Drafter, DraftRequest, DraftResult, Proposal


class MultiDrafter:
    """Passes each draft request to the drafter that it names, and reports each drafter's work separately."""

    def __init__(self, drafters: Mapping[str, Drafter]) -> None:
        self.drafters = drafters

    def propose(self, draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
        proposals: list[Proposal] = []
        by_drafter: dict[str, DraftResult] = {}
        for name, drafter in self.drafters.items():
            own_requests = [request for request in draft_requests if request.drafter == name]
            if own_requests:
                result = drafter.propose(own_requests, timeout)
                proposals += result.proposals
                by_drafter[name] = replace(result, proposals=[])
        return DraftResult(proposals, by_drafter=by_drafter)

    def release(self, request_id: str) -> None:
        for drafter in self.drafters.values():
            drafter.release(request_id)
