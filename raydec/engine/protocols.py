"""What the step loop needs of its parts, wherever they run."""

from typing import Protocol

from raydec.core.plan import Plan, StepResult
from raydec.core.proposal import Ask, Drafted


class Executor(Protocol):
    def submit(self, plan: Plan) -> None: ...

    def collect(self) -> StepResult:
        """The result of the oldest plan that hasn't been collected."""


class Drafter(Protocol):
    def propose(self, asks: list[Ask], patience: float) -> Drafted:
        """At most one proposal an ask. One in another process gives up after `patience` seconds."""

    def release(self, request_id: str) -> None: ...
