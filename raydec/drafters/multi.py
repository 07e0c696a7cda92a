"""Serves several named drafters (`--drafters`) through one `Drafter` interface."""

from collections.abc import Mapping
from dataclasses import replace

from raydec.core.request import DEFAULT_DRAFTER
from raydec.core.speculation.proposal import Drafter, DraftRequest, DraftResult, Proposal


class MultiDrafter:
    """Passes each draft request to the drafter that it names, and reports each drafter's work separately."""

    def __init__(self, drafters: Mapping[str, Drafter]) -> None:
        self.drafters = drafters

    def propose(self, draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
        proposals: list[Proposal] = []
        by_drafter: dict[str, DraftResult] = {}
        for name, drafter in self.drafters.items():
            own_requests = [request for request in draft_requests if self._name_for(request) == name]
            if own_requests:
                result = drafter.propose(own_requests, timeout)
                proposals += result.proposals
                by_drafter[name] = replace(result, proposals=[])
        num_passes = sum(result.num_passes for result in by_drafter.values())
        num_rows = sum(result.num_rows for result in by_drafter.values())
        return DraftResult(proposals, num_passes, num_rows, by_drafter=by_drafter)

    def _name_for(self, request: DraftRequest) -> str:
        """A running request may name a drafter that has been removed."""
        return request.drafter if request.drafter in self.drafters else DEFAULT_DRAFTER

    def release(self, request_id: str) -> None:
        for drafter in self.drafters.values():
            drafter.release(request_id)
