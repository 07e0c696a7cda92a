"""Keeps speculation from losing more than a sliver, whatever the gate's estimates say."""

from collections import defaultdict

_ALLOWANCE = 0.015  # of all time, to spend on finding out whether drafting pays again
_OPENING, _MOST, _LEAST = 6.0, 12.0, -8.0
_INSTALMENT = 1 / 128
_RECENCY = 0.01
_DISTRUST, _FADING, _MOST_TRUST = 0.3, 0.98, 8.0


class Account:
    """The time that one source of drafts has saved, less the time that it took, in plain decode steps.

    The source may draft while it is in credit. The balance is capped, so that old gains can't fund
    a long losing streak.
    """

    def __init__(self) -> None:
        self._balance = _OPENING
        self._deferred = 0.0

    @property
    def in_credit(self) -> bool:
        return self._balance > 0

    @property
    def can_explore(self) -> bool:
        return self._balance > _OPENING - 1

    def add(self, steps: float) -> None:
        self._balance = min(max(self._balance + steps, _LEAST), _MOST)

    def accrue(self, steps: float) -> None:
        self.add(_ALLOWANCE * steps)

    def defer(self, steps: float) -> None:
        """Books a cost that later rounds profit from, such as reading a prompt."""
        self._deferred += steps

    def pay_instalment(self) -> None:
        self.add(-self._deferred * _INSTALMENT)
        self._deferred *= 1 - _INSTALMENT


class RegretBudget:
    """How speculation has fared at one size of batch."""

    def __init__(self) -> None:
        self.copying, self.modelling = Account(), defaultdict[str, Account](Account)  # by drafter
        self._tokens = self._steps = 1.0

    @property
    def speedup(self) -> float:
        """Over the last few dozen steps, and never below plain decoding's."""
        return max(self._tokens / self._steps, 1.0)

    def record(self, tokens_a_stream: float, steps: float) -> None:
        self._tokens += _RECENCY * (tokens_a_stream - self._tokens)
        self._steps += _RECENCY * (steps - self._steps)


class RequestPriors:
    """What each request's copies have gained or lost, in tokens.

    A deep copy is a gamble of several steps, and an answer is too short for luck to even out. So until a request's
    copies have gained something, and all the more after a loss, they must look better before they are verified.
    """

    def __init__(self) -> None:
        self._balances: dict[str, float] = {}

    def weight(self, request_id: str) -> float:
        return 1 / (1 + _DISTRUST * max(1 - self._balances.get(request_id, 0.0), 0.0))

    def add(self, request_id: str, tokens: float) -> None:
        self._balances[request_id] = min(self._balances.get(request_id, 0.0) * _FADING + tokens, _MOST_TRUST)

    def release(self, request_id: str) -> None:
        self._balances.pop(request_id, None)
