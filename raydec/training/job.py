"""What a training run is asked to do, and the time that it has."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from raydec.core.settings import EngineSettings
from raydec.training.prompts import Prompt

_GENERATING = 0.42  # of the time before the close
_CLOSING, _LEAST_CLOSING, _MOST_CLOSING = 0.08, 15.0, 180.0  # for evaluating and timing: a share, and seconds


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    engine: EngineSettings
    prompts: list[Prompt] = field(repr=False)
    out: Path
    minutes: float
    began: float  # by time.time()
    init: str | None = None
    layers: int | None = None
    block_size: int | None = None
    max_tokens: int = 256
    disk_gb: float = 8.0

    @property
    def work(self) -> Path:
        """Holds what a killed run resumes from."""
        return self.out.with_name(f"{self.out.name}.work")


class TimeBudget:
    """Counts seconds over all tries at a job."""

    def __init__(self, job: TrainingJob, spent_before: float) -> None:
        self._zero, self.end = job.began - spent_before, 60 * job.minutes
        self.training_end = self.end - min(max(_CLOSING * self.end, _LEAST_CLOSING), _MOST_CLOSING, self.end / 3)

    @property
    def now(self) -> float:
        return time.time() - self._zero

    def generating_end(self) -> float:
        return self.now + _GENERATING * (self.training_end - self.now)
