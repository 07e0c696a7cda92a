"""Executes plans on rank 0."""

from collections import deque
from collections.abc import Callable

import torch

from raydec.core.scheduling.step_plan import Segment, StepPlan, StepResult
from raydec.worker.model_runner import ModelRunner
from raydec.worker.verify import score_prompts, verify


class RankExecutor:
    """`announce` hands each plan's segments to the other ranks, so earlier stages start on it at once.

    With `early`, a pass starts as it is submitted. A GPU only queues it, which leaves the host free until `collect`.
    """

    def __init__(
        self, runner: ModelRunner, announce: Callable[[list[Segment]], None] | None = None, early: bool = False
    ) -> None:
        self.runner = runner
        self._announce, self._early = announce, early
        self._submitted: deque[tuple[StepPlan, tuple[torch.Tensor | None, torch.Tensor] | None]] = deque()

    def submit(self, plan: StepPlan) -> None:
        if self._announce:
            self._announce(plan.segments)
        self._submitted.append((plan, self._start(plan) if self._early else None))

    @torch.inference_mode()
    def _start(self, plan: StepPlan) -> tuple[torch.Tensor | None, torch.Tensor]:
        return self.runner.run(plan.segments)

    def publish_states(self) -> None:
        if self.runner.hidden_states:
            self.runner.hidden_states.publish()

    @torch.inference_mode()
    def collect(self) -> StepResult:
        """On a GPU, the host lays out the sampling while the pass runs."""
        plan, started = self._submitted.popleft()
        logits, touched = started or self.runner.run(plan.segments)
        scores, logits = (
            score_prompts(logits, plan) if plan.prompt_logprobs_inputs and logits is not None else ([], logits)
        )
        if logits is None or not plan.sampling_inputs:
            return StepResult([], touched.item() / self.runner.expert_layers, scores)
        fetched: list[int] = []

        def download(samples: torch.Tensor) -> list[int]:
            fetched.extend(torch.cat([samples, touched]).tolist())
            return fetched[:-1]

        outcomes = verify(self.runner.model.kernels, logits, plan.sampling_inputs, download)
        return StepResult(outcomes, fetched[-1] / self.runner.expert_layers, scores)
