"""A rank with no model: the real engine loop over an executor that only waits a B200's step time."""

import random
import time

from raydec.cluster.replica.rank import Rank
from raydec.core.scheduling.step_plan import SamplerOutput, StepPlan, StepResult
from raydec.core.speculation.cost_model import BatchShape
from raydec.engine.protocols import Executor

# Predicted for Kimi on four B200s: one token, each of the next few, and each once most experts are awake.
_STEP_SECONDS, _FIRST_TOKENS_SECONDS, _TOKEN_SECONDS, _FIRST_TOKENS = 1.9e-3, 3.9e-4, 2e-5, 48


class _WaitingExecutor:
    def submit(self, plan: StepPlan) -> None:
        tokens = BatchShape.of(plan).tokens
        seconds = _STEP_SECONDS + _FIRST_TOKENS_SECONDS * min(tokens - 1, _FIRST_TOKENS) + _TOKEN_SECONDS * tokens
        self._plan, self._due = plan, time.monotonic() + seconds

    def publish_states(self) -> None:
        pass

    def collect(self) -> StepResult:
        outcomes = [SamplerOutput([random.randrange(1000, 2000)], []) for _ in self._plan.sampling_inputs]
        time.sleep(max(self._due - time.monotonic(), 0))
        return StepResult(outcomes)


class SimulatedRank(Rank):
    def import_modules(self) -> None:
        return None

    def load(self, meeting: tuple[str, int] | None) -> None:
        pass

    def _executor(self, followers: object) -> Executor:
        return _WaitingExecutor()
