"""Bounds the time that speculation can lose, by the clock, whatever the gate's estimates say.

Each step that speculates is credited with the time that plain decoding would have taken for its tokens, and charged
the time that it really took. The gate may speculate only while the balance is positive. So over any run, speculation
loses at most `LOSS_ALLOWANCE` of the time, plus the credit that it started with.

Plain decoding's time comes from plain steps that are timed under the same load. The cost model only scales that time
between two similar batches.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from raydec.core.speculation import tuning
from raydec.core.speculation.cost_model import BatchShape


class _Timing(NamedTuple):
    shape: BatchShape
    seconds: float


class RegretAccount:
    """The seconds that speculation has saved, less those that it has cost, in steps of about one length."""

    def __init__(self, plain_seconds: float) -> None:
        self._max_balance = tuning.MAX_CREDIT_PLAIN_STEPS * plain_seconds
        self.balance = tuning.INITIAL_CREDIT_PLAIN_STEPS * plain_seconds
        self._unsettled_seconds = 0.0  # credited since a plain step was last timed

    def book(self, credit_seconds: float, charge_seconds: float) -> None:
        self.balance += (1 + tuning.LOSS_ALLOWANCE) * credit_seconds - charge_seconds
        self._unsettled_seconds += credit_seconds

    def settle(self, slowdown: float) -> None:
        """Reprices the credit since the last timing at the mean of that timing and a new one, `slowdown` times it."""
        self.balance = min(self.balance + self._unsettled_seconds * (slowdown - 1) / 2, self._max_balance)
        self._unsettled_seconds = 0.0


class RegretBudget:
    """Times plain steps, and keeps the accounts. `predict` is the cost model's time for a batch.

    With pipeline parallelism a timing takes several plain steps, so timings are `num_stages` times as far apart.
    """

    def __init__(self, predict: Callable[[BatchShape], float], num_stages: int = 1) -> None:
        self._predict = predict
        self._timing_interval = tuning.TIMING_INTERVAL_STEPS * num_stages
        self._timing: _Timing | None = None
        self._steps_since_timing = 0
        self._accounts: dict[int, RegretAccount] = {}
        self._measured_cost = 0.0  # decayed sums of what drafts added to their steps, in plain steps
        self._predicted_cost = 0.0
        self._worst_loss = 0.0  # in plain steps
        self._steps_since_worst_loss = 0

    def plain_seconds(self, shape: BatchShape) -> float | None:
        """Returns the measured time of a plain step of this shape, or None if no similar step has just been timed."""
        if self._timing is None:
            return None
        scale = self._predict(shape) / self._predict(self._timing.shape)
        changes = (scale, shape.num_sequences / self._timing.shape.num_sequences)
        if any(max(change, 1 / change) >= tuning.TIMING_LOAD_RATIO for change in changes):
            return None
        return scale * self._timing.seconds

    @property
    def timing_is_due(self) -> bool:
        return self._steps_since_timing >= self._timing_interval

    @property
    def cost_overrun(self) -> float:
        """How many times their predicted cost verifying drafts has lately taken, or 1 if that is not far off."""
        prior = tuning.OVERRUN_PRIOR_PLAIN_STEPS
        overrun = (self._measured_cost + prior) / (self._predicted_cost + prior)
        return overrun if overrun > tuning.MIN_OVERRUN else 1.0

    def record_cost(self, measured: float, predicted: float) -> None:
        """Records what verifying drafts added to a step, and what it was predicted to, in plain steps."""
        self._measured_cost += min(measured, predicted + tuning.STALL_PLAIN_STEPS)
        self._predicted_cost += predicted

    def _age_costs(self, num_steps: int) -> None:
        factor = (1 - 1 / tuning.OVERRUN_MEMORY_STEPS) ** num_steps
        self._measured_cost *= factor
        self._predicted_cost *= factor

    def account(self, plain_seconds: float) -> RegretAccount:
        """Returns the account for steps of this length. What pays changes with load, so each power of two has one."""
        _, exponent = math.frexp(plain_seconds)
        if exponent not in self._accounts:
            self._accounts[exponent] = RegretAccount(plain_seconds)
        return self._accounts[exponent]

    def record_plain(self, shape: BatchShape, seconds: float, num_steps: int) -> None:
        """Records the last of `num_steps` steps that had no drafts and no prefill, and that no drafter disturbed."""
        expected_seconds = self.plain_seconds(shape)
        if expected_seconds:
            seconds = min(seconds, tuning.TIMING_LOAD_RATIO * expected_seconds)  # so that a stall earns little credit
        for account in self._accounts.values():
            account.settle(seconds / expected_seconds if expected_seconds else 1.0)
        account = self.account(seconds)
        account.book(num_steps * seconds, num_steps * seconds)
        account.settle(1.0)
        self._age_costs(num_steps)
        self._timing = _Timing(shape, seconds)
        self._steps_since_timing = 0

    def record_speculation(self, plain_seconds: float, tokens_per_sequence: float, seconds: float) -> None:
        """Books a step that took `seconds` for its decodes, drafts and drafting."""
        credit_seconds = plain_seconds * tokens_per_sequence
        loss = self._forgive_stall((seconds - credit_seconds) / plain_seconds)
        self.account(plain_seconds).book(credit_seconds, credit_seconds + loss * plain_seconds)
        self._steps_since_timing += 1
        self._age_costs(1)

    def _forgive_stall(self, loss: float) -> float:
        """Returns how much of a loss to charge. One long step is taken for a pause of the machine, and two are not."""
        self._steps_since_worst_loss += 1
        if self._steps_since_worst_loss > tuning.MEMORY_STEPS:
            self._worst_loss = 0.0
        charged = min(loss, max(self._worst_loss, tuning.STALL_PLAIN_STEPS))
        if loss > tuning.STALL_PLAIN_STEPS:
            self._worst_loss = max(self._worst_loss, loss)
            self._steps_since_worst_loss = 0
        return charged
