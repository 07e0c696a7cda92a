"""What the step loop needs of its ranks, wherever they run."""

from typing import Protocol

from raydec.core.scheduling.step_plan import StepPlan, StepResult


class Executor(Protocol):
    def submit(self, plan: StepPlan) -> None: ...

    def collect(self) -> StepResult:
        """The result of the oldest plan that hasn't been collected."""

    def publish_states(self) -> None:
        """Makes the hidden states of every collected plan readable by drafters."""
