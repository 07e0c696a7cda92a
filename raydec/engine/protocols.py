"""The interface between the engine and the ranks that run the target model."""

from typing import Protocol

from raydec.core.scheduling.step_plan import StepPlan, StepResult


class Executor(Protocol):
    """Runs step plans, in order. The ranks may be in this process, spread over others, or simulated."""

    def submit(self, plan: StepPlan) -> None:
        """Queues a plan. Several may be queued at once, one per pipeline stage."""

    def collect(self) -> StepResult:
        """Waits for the oldest plan that has not been collected, and returns its result."""

    def publish_hidden_states(self) -> None:
        """Makes the target's hidden states from every collected plan readable by learned drafters."""
