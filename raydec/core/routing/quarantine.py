"""Poison-request detection: tells a request that crashes replicas from the streams that merely die with it.

A stream that loses two replicas with little progress in between is quarantined. A replica runs at most one
quarantined stream at a time, and only the replicas that a stream loses while quarantined count against its retry
budget. When that budget is spent, the request fails.

Replicas also die for reasons of their own. A death is unexplained once every stream that it interrupted has run
safely again, and each recent unexplained death adds one retry to every stream's budget.
"""

from dataclasses import dataclass, field

HEALTHY_OUTPUT_TOKENS = 8  # a stream that gets this far on a replica did not crash it on arrival
_QUARANTINE_AFTER_FAILURES = 2
_MIN_RETRY_BUDGET = 2  # replicas that a quarantined stream may lose while no death is unexplained
_MAX_RETRY_BUDGET = 8
_MAX_FAILED_ATTEMPTS = 32  # over a stream's whole life, whatever progress it makes
_RECENT_DEATH_SECONDS = 600


@dataclass(eq=False)
class FailureHistory:
    """The replicas that one stream has lost."""

    failed_attempts: int = 0
    consecutive_failures: int = 0  # replicas lost in a row, with little progress in between
    lost_replicas: set[str] = field(default_factory=set)

    @property
    def quarantined(self) -> bool:
        return self.consecutive_failures >= _QUARANTINE_AFTER_FAILURES

    @property
    def failures_in_quarantine(self) -> int:
        return max(self.consecutive_failures - _QUARANTINE_AFTER_FAILURES, 0)


@dataclass
class _ReplicaDeath:
    time: float
    possible_causes: set[FailureHistory] = field(default_factory=set)  # streams that have not run safely since


class PoisonRequestDetector:
    """Decides whether a stream whose replica died may be retried."""

    def __init__(self) -> None:
        self._deaths: dict[str, _ReplicaDeath] = {}  # by replica name

    def record_failure(self, history: FailureHistory, replica: str, now: float) -> bool:
        """Records that a stream lost `replica`, and returns whether the stream may be retried."""
        self._deaths = {name: death for name, death in self._deaths.items() if now - death.time < _RECENT_DEATH_SECONDS}
        history.failed_attempts += 1
        # A stream can be sent to a dead replica again before the router learns of the death. That counts once.
        if replica not in history.lost_replicas:
            history.lost_replicas.add(replica)
            history.consecutive_failures += 1
            self._deaths.setdefault(replica, _ReplicaDeath(now)).possible_causes.add(history)
        num_unexplained = sum(not death.possible_causes for death in self._deaths.values())
        retry_budget = min(_MIN_RETRY_BUDGET + num_unexplained, _MAX_RETRY_BUDGET)
        return history.failures_in_quarantine < retry_budget and history.failed_attempts < _MAX_FAILED_ATTEMPTS

    def record_success(self, history: FailureHistory) -> None:
        """Records that a stream has run safely, which ends its quarantine and clears it of earlier deaths."""
        if history.consecutive_failures:
            history.consecutive_failures = 0
            for death in self._deaths.values():
                death.possible_causes.discard(history)
