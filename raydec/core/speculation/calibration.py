"""Maps a drafter's confidence in a token to the probability that the target accepts it, learnt from past drafts."""

import math
from bisect import bisect
from dataclasses import dataclass
from itertools import pairwise

from raydec.core.speculation import tuning


@dataclass(frozen=True, slots=True)
class AcceptanceCurve:
    """A frozen copy of a calibration for one request, which can be sent to the drafter."""

    bin_rates: tuple[float, ...]  # the acceptance rate in each confidence bin, over all requests
    odds_ratio: float = 1.0  # this request's odds of acceptance, relative to those rates

    def probability(self, confidence: float) -> float:
        """Returns the probability that a draft token is accepted, given that the drafts before it were."""
        rate = self.bin_rates[bisect(tuning.CONFIDENCE_BIN_EDGES, confidence)]
        return rate * self.odds_ratio / (rate * self.odds_ratio + 1 - rate)


class Calibration:
    """Learns the acceptance rate in each confidence bin for one kind of draft, and a bias for each live request."""

    def __init__(self) -> None:
        self._bin_rates = [(low + high) / 2 for low, high in pairwise((0, *tuning.CONFIDENCE_BIN_EDGES, 1))]
        self._bin_trials = [tuning.BIN_PRIOR_TRIALS] * len(self._bin_rates)
        self._request_biases: dict[str, float] = {}  # in log odds

    def curve(self, request_id: str) -> AcceptanceCurve:
        return AcceptanceCurve(tuple(self._bin_rates), math.exp(self._request_biases.get(request_id, 0.0)))

    def record(self, request_id: str, confidences: list[float], num_correct: int) -> None:
        """Learns from one proposal. Its first `num_correct` tokens were right, and the next, if given, was wrong."""
        curve = self.curve(request_id)
        bias = self._request_biases.get(request_id, 0.0)
        for index, confidence in enumerate(confidences):
            observed = 1.0 if index < num_correct else 0.0
            error = observed - curve.probability(confidence)
            bias = tuning.REQUEST_BIAS_DECAY * bias + tuning.REQUEST_BIAS_LEARNING_RATE * error
            bin_index = bisect(tuning.CONFIDENCE_BIN_EDGES, confidence)
            self._bin_trials[bin_index] = min(self._bin_trials[bin_index] + 1, tuning.BIN_MAX_TRIALS)
            self._bin_rates[bin_index] += (observed - self._bin_rates[bin_index]) / self._bin_trials[bin_index]
        self._request_biases[request_id] = bias

    def release(self, request_id: str) -> None:
        self._request_biases.pop(request_id, None)
