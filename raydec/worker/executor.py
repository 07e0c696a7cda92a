"""The engine's `Executor` on rank 0: it runs each plan's forward pass, then samples and verifies."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from raydec.core.request import Logprob
from raydec.core.scheduling.step_plan import Segment, StepPlan, StepResult
from raydec.worker.model_runner import ModelRunner
from raydec.worker.verify import split_prompt_logprobs, verify


class _SubmittedPlan(NamedTuple):
    plan: StepPlan
    outputs: tuple[Tensor | None, Tensor] | None  # from `ModelRunner.run`; None if the pass has not been started


class RankExecutor:
    """Runs plans on rank 0, which belongs to the last pipeline stage and so has the logits.

    `broadcast` sends each plan's segments to the other ranks when it is submitted, so earlier stages start at once.
    Rank 0's own forward pass runs in `collect`, or in `submit` if `start_on_submit` is set. That suits a GPU,
    where starting a pass only queues its kernels, and leaves the host free until `collect`.
    """

    def __init__(
        self,
        runner: ModelRunner,
        broadcast: Callable[[list[Segment]], None] | None = None,
        start_on_submit: bool = False,
    ) -> None:
        self.runner = runner
        self._broadcast = broadcast
        self._start_on_submit = start_on_submit
        self._submitted: deque[_SubmittedPlan] = deque()

    def submit(self, plan: StepPlan) -> None:
        if self._broadcast:
            self._broadcast(plan.segments)
        outputs = None
        if self._start_on_submit:
            with torch.inference_mode():
                outputs = self.runner.run(plan.segments)
        self._submitted.append(_SubmittedPlan(plan, outputs))

    @torch.inference_mode()
    def collect(self) -> StepResult:
        """Finishes the oldest plan. On a GPU, the host prepares the sampler's inputs while the pass is running."""
        plan, outputs = self._submitted.popleft()
        logits, active_experts = outputs or self.runner.run(plan.segments)
        prompt_logprobs: list[list[Logprob]] = []
        if logits is not None and plan.prompt_logprobs_inputs:
            prompt_logprobs, logits = split_prompt_logprobs(logits, plan)
        if logits is None or not plan.sampling_inputs:
            return StepResult([], active_experts.item() / self.runner.num_moe_layers, prompt_logprobs)

        num_active_experts = 0

        def download(samples: Tensor) -> list[int]:
            """Fetches the count of active experts along with the samples, to save a device synchronisation."""
            nonlocal num_active_experts
            values = torch.cat([samples, active_experts]).tolist()
            num_active_experts = values.pop()
            return values

        sampler_outputs = verify(self.runner.model.kernels, logits, plan.sampling_inputs, download)
        return StepResult(sampler_outputs, num_active_experts / self.runner.num_moe_layers, prompt_logprobs)

    def publish_hidden_states(self) -> None:
        if self.runner.hidden_states:
            self.runner.hidden_states.publish()
