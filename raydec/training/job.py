"""The options of a training job, and how its time is divided among its phases."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from raydec.core.settings import EngineSettings
from raydec.training.prompts import Prompt

# The end of a job is kept for evaluating and timing the drafter: a share of the whole, within these bounds.
_EVALUATION_SHARE = 0.08
_MIN_EVALUATION_SECONDS = 15.0
_MAX_EVALUATION_SECONDS = 180.0
_MAX_EVALUATION_PART = 3  # even in the shortest job, it takes at most one part in this many
_GENERATION_SHARE = 0.42  # of the time left before evaluation, for answering prompts; training gets the rest


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """The options of `raydec train-drafter`, whose help describes them."""

    engine: EngineSettings
    prompts: list[Prompt] = field(repr=False)
    out: Path
    minutes: float
    started_at: float  # when this attempt at the job started, by time.time()
    architecture: str | None = None  # "dflash", the default, or "eagle3"
    init: str | None = None
    layers: int | None = None
    block_size: int | None = None
    max_tokens: int = 256
    disk_gb: float = 8.0

    @property
    def working_folder(self) -> Path:
        """The working folder, from which an interrupted job resumes."""
        return self.out.with_name(f"{self.out.name}.work")


class TimeBudget:
    """A job's clock and deadlines, in seconds of running time. Earlier attempts at the job count towards them."""

    def __init__(self, job: TrainingJob, seconds_spent_before: float) -> None:
        self._origin = job.started_at - seconds_spent_before
        self.deadline = 60 * job.minutes
        evaluation_seconds = max(_EVALUATION_SHARE * self.deadline, _MIN_EVALUATION_SECONDS)
        evaluation_seconds = min(evaluation_seconds, _MAX_EVALUATION_SECONDS, self.deadline / _MAX_EVALUATION_PART)
        self.training_deadline = self.deadline - evaluation_seconds

    @property
    def now(self) -> float:
        return time.time() - self._origin

    def generation_deadline(self) -> float:
        """When to stop answering prompts, if answering starts at this moment."""
        return self.now + _GENERATION_SHARE * (self.training_deadline - self.now)
