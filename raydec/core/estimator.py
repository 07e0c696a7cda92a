"""Learns how long work takes from a stream of noisy timings."""

import math
from collections.abc import Sequence

import numpy as np

_NOISE = 0.08  # of one timing, in log seconds
_DRIFT = 0.03  # of the machine's speed from one timing to the next
_FORGETTING = 5e-5
_OUTLIER = 1.5  # standard deviations past which a timing pulls no harder
_LEAST_WEIGHT = 0.01


class TimeEstimator:
    """seconds = slowdown * sum(weight * nominal seconds * amount), tracked by a Kalman filter in log space.

    The slowdown may move quickly and the weights only slowly. So a noisy neighbour, who slows all work
    alike, leaves the ratios between costs alone, and those are what the gate decides by.
    """

    def __init__(self, nominal: Sequence[float], spread: float = 0.7) -> None:
        self._nominal = np.array(nominal)
        self._prior = np.array([0.0] + [1.0] * len(nominal))  # the log slowdown, then the weights
        self._state = self._prior.copy()
        self._covariance = np.diag([2.0] + [spread**2] * len(nominal))
        self._churn = np.diag([_DRIFT**2] + [2 * _FORGETTING * spread**2] * len(nominal))
        self.rates: list[float] = list(nominal)  # seconds for one of each amount

    def predict(self, amounts: Sequence[float]) -> float:
        return sum(map(float.__mul__, self.rates, map(float, amounts)))

    def observe(self, amounts: Sequence[float], seconds: float) -> None:
        state = self._state + _FORGETTING * (self._prior - self._state)
        covariance = self._covariance * (1 - 2 * _FORGETTING) + self._churn
        parts = self._nominal * amounts
        total = float(parts @ state[1:])
        slope = np.concatenate(([1.0], parts / total))
        error = math.log(max(seconds, 1e-7) / total) - state[0]
        spread = covariance @ slope
        variance = float(slope @ spread) + _NOISE**2
        variance *= max(1.0, abs(error) / (_OUTLIER * math.sqrt(variance)))
        state += spread * (error / variance)
        np.maximum(state[1:], _LEAST_WEIGHT, out=state[1:])
        self._state, self._covariance = state, covariance - np.outer(spread, spread / variance)
        self.rates = (math.exp(state[0]) * state[1:] * self._nominal).tolist()
