"""Executes plans on rank 0."""

from collections import deque
from collections.abc import Callable

import torch

from raydec.core.plan import Plan, Segment, StepResult
from raydec.worker.runner import Runner
from raydec.worker.verify import verify


class RankExecutor:
    """`announce` hands each plan's segments to the other ranks, so earlier stages start on it at once."""

    def __init__(self, runner: Runner, announce: Callable[[list[Segment]], None] | None = None) -> None:
        self.runner = runner
        self._announce = announce
        self._submitted: deque[Plan] = deque()

    def submit(self, plan: Plan) -> None:
        if self._announce:
            self._announce(plan.segments)
        self._submitted.append(plan)

    @torch.inference_mode()
    def collect(self) -> StepResult:
        """A CPU has no queue of its own, so the work happens here."""
        plan = self._submitted.popleft()
        logits, experts = self.runner.run(plan.segments)
        return StepResult([] if logits is None else verify(self.runner.model.kernels, logits, plan.draws), experts)
