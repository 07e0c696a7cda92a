"""Several named drafters behind one interface."""

from collections.abc import Mapping
from dataclasses import replace

from raydec.core.proposal import Ask, Drafted, Drafter


class SeveralDrafters:
    def __init__(self, drafters: Mapping[str, Drafter]) -> None:
        self.drafters = drafters

    def propose(self, asks: list[Ask], patience: float) -> Drafted:
        parts = {
            name: drafter.propose(own, patience)
            for name, drafter in self.drafters.items()
            if (own := [ask for ask in asks if ask.drafter == name])
        }
        return Drafted(
            [proposal for part in parts.values() for proposal in part.proposals],
            by_drafter={name: replace(part, proposals=[]) for name, part in parts.items()},
        )

    def release(self, request_id: str) -> None:
        for drafter in self.drafters.values():
            drafter.release(request_id)
