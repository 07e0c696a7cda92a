"""What `loadtests.slow_start` puts into a server: a rank that is slow to load and to step, and the baseline policy."""

import time

from loadtests.autoscaling import QueueScaler
from loadtests.simulated_rank import SimulatedRank, SleepingExecutor
from raydec.cluster.autoscaling import QueuedWorkPolicy
from raydec.engine.protocols import Executor

_LOAD_SECONDS = 25
_STEP_SECONDS = 0.025


class SlowRank(SimulatedRank):
    def load(self, rendezvous: tuple[str, int] | None) -> None:
        with self._probe.phase("load"):
            time.sleep(_LOAD_SECONDS)

    def _build_executor(self, broadcast: object, drafter: object) -> Executor:
        return SleepingExecutor(_STEP_SECONDS)


class QueuePolicy(QueuedWorkPolicy):
    scaler_class = QueueScaler
