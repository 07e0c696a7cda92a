"""Maps a drafter's confidence in a token to the probability that the target accepts it, learnt from past drafts."""

from bisect import bisect
from collections import defaultdict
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


class AcceptanceRate:
    """A moving average of how often drafts are right, which starts at a prior."""

    def __init__(self, prior: float) -> None:
        self._prior_hits = prior * tuning.PRIOR_TRIALS
        self._hits = 0.0
        self._trials = 0.0

    @property
    def value(self) -> float:
        return (self._hits + self._prior_hits) / (self._trials + tuning.PRIOR_TRIALS)

    def record(self, correct: bool) -> None:
        self._scale(1 - 1 / tuning.MAX_TRIALS)
        self._hits += correct
        self._trials += 1

    def fade(self, num_steps: int) -> None:
        """Ages the evidence by some steps, so that a rate that is no longer observed returns to its prior."""
        self._scale((1 - 1 / tuning.MEMORY_STEPS) ** num_steps)

    def _scale(self, factor: float) -> None:
        self._hits *= factor
        self._trials *= factor


class _RequestRecord:
    """How one request's recent draft tokens fared, beside how the rates over all requests said that they would."""

    def __init__(self) -> None:
        self._observed = [0.0, 0.0]  # misses, then hits
        self._expected = [0.0, 0.0]

    @property
    def odds_ratio(self) -> float:
        miss_ratio, hit_ratio = (
            (observed + tuning.PRIOR_TRIALS) / (expected + tuning.PRIOR_TRIALS)
            for observed, expected in zip(self._observed, self._expected, strict=True)
        )
        return hit_ratio / miss_ratio

    def record(self, correct: bool, probability: float) -> None:
        decay = 1 - 1 / tuning.MAX_TRIALS
        self._observed = [decay * self._observed[0] + (not correct), decay * self._observed[1] + correct]
        self._expected = [decay * self._expected[0] + 1 - probability, decay * self._expected[1] + probability]


class Calibration:
    """Learns the acceptance rate in each confidence bin for one kind of draft, and each live request's own odds.

    A bin starts at its own confidence. For copies it starts at the square of that: they are proposed whether or not
    they are verified, so a low estimate is soon corrected for free, while a high one is paid for.
    """

    def __init__(self, is_copied: bool = False) -> None:
        confidences = [(low + high) / 2 for low, high in pairwise((0, *tuning.CONFIDENCE_BIN_EDGES, 1))]
        self._bins = [AcceptanceRate(confidence**2 if is_copied else confidence) for confidence in confidences]
        self._bin_rates = [each.value for each in self._bins]
        self._requests: defaultdict[str, _RequestRecord] = defaultdict(_RequestRecord)

    def curve(self, request_id: str) -> AcceptanceCurve:
        return AcceptanceCurve(tuple(self._bin_rates), self._requests[request_id].odds_ratio)

    def record(self, request_id: str, confidences: list[float], num_correct: int) -> None:
        """Learns from one proposal. Its first `num_correct` tokens were right, and the next, if given, was wrong."""
        for index, confidence in enumerate(confidences):
            correct = index < num_correct
            bin_index = bisect(tuning.CONFIDENCE_BIN_EDGES, confidence)
            self._requests[request_id].record(correct, self._bin_rates[bin_index])
            self._bins[bin_index].record(correct)
            self._bin_rates[bin_index] = self._bins[bin_index].value

    def release(self, request_id: str) -> None:
        self._requests.pop(request_id, None)
