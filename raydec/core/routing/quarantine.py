"""Tells a request that kills replicas from the streams that die with it, and from plain bad luck.

A stream that is lost twice with little progress between is a suspect. A replica tries one suspect at a
time, and only deaths on trial convict. A death is unexplained once every stream that it ended has run
safely again. Each recent one shows that replicas are dying by themselves, so a conviction takes one more.
"""

from dataclasses import dataclass, field

TRIAL_TOKENS = 8  # a request that gets this far didn't kill the replica on arrival
_SUSPECT_AFTER, _MOST_ATTEMPTS = 2, 32
_FEWEST_TRIALS, _MOST_TRIALS = 2, 8
_RECENT_SECONDS = 600


@dataclass(eq=False)
class FailureHistory:
    """One stream's losses."""

    attempts: int = 0
    strikes: int = 0  # replicas lost in a row with little progress between
    lost_on: set[str] = field(default_factory=set)

    @property
    def suspect(self) -> bool:
        return self.strikes >= _SUSPECT_AFTER

    @property
    def failed_trials(self) -> int:
        return max(self.strikes - _SUSPECT_AFTER, 0)


@dataclass
class _Death:
    at: float
    accused: set[FailureHistory] = field(default_factory=set)


class PoisonRequestDetector:
    def __init__(self) -> None:
        self._deaths: dict[str, _Death] = {}  # by replica

    def record_failure(self, stream: FailureHistory, replica: str, now: float) -> bool:
        """Its replica died. Returns whether it may be tried again."""
        self._deaths = {name: death for name, death in self._deaths.items() if now - death.at < _RECENT_SECONDS}
        stream.attempts += 1
        if replica not in stream.lost_on:  # a dead replica may be offered again before the fleet knows
            stream.lost_on.add(replica)
            stream.strikes += 1
            self._deaths.setdefault(replica, _Death(now)).accused.add(stream)
        unexplained = sum(not death.accused for death in self._deaths.values())
        trials = min(_FEWEST_TRIALS + unexplained, _MOST_TRIALS)
        return stream.failed_trials < trials and stream.attempts < _MOST_ATTEMPTS

    def record_success(self, stream: FailureHistory) -> None:
        if stream.strikes:
            stream.strikes = 0
            for death in self._deaths.values():
                death.accused.discard(stream)
