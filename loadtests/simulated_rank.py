"""A rank actor with no model. It runs the real engine loop over an executor that only waits for a B200's step time."""

import random
import time

from raydec.cluster.replica.rank import Rank
from raydec.core.scheduling.step_plan import SamplerOutput, StepPlan, StepResult
from raydec.core.speculation.cost_model import BatchShape
from raydec.engine.protocols import Executor

# A step's time, as predicted for Kimi on four B200s.
_STEP_SECONDS = 1.9e-3
_SECONDS_PER_TOKEN = 2e-5
_NEW_EXPERT_SECONDS_PER_TOKEN = 3.9e-4  # each further token activates more experts, whose weights must be read
_TOKENS_TO_ACTIVATE_ALL_EXPERTS = 48


class SleepingExecutor:
    """Returns a random token for each sequence, once the step's time has passed."""

    def __init__(self, one_token_seconds: float = _STEP_SECONDS) -> None:
        self._one_token_seconds = one_token_seconds

    def submit(self, plan: StepPlan) -> None:
        tokens = BatchShape.from_plan(plan).num_tokens
        expert_seconds = _NEW_EXPERT_SECONDS_PER_TOKEN * min(tokens - 1, _TOKENS_TO_ACTIVATE_ALL_EXPERTS)
        seconds = self._one_token_seconds + expert_seconds + _SECONDS_PER_TOKEN * tokens
        self._plan = plan
        self._finish_time = time.monotonic() + seconds

    def publish_hidden_states(self) -> None:
        pass

    def collect(self) -> StepResult:
        sampler_outputs = [SamplerOutput([random.randrange(1000, 2000)], []) for _ in self._plan.sampling_inputs]
        time.sleep(max(self._finish_time - time.monotonic(), 0))
        return StepResult(sampler_outputs)


class SimulatedRank(Rank):
    """Overrides the parts of a rank that load or run a model."""

    def import_modules(self) -> None:
        return None

    def load(self, rendezvous: tuple[str, int] | None) -> None:
        pass

    def _build_executor(self, broadcast: object, drafter: object) -> Executor:
        return SleepingExecutor()
