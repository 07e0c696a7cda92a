"""Learns what a drafter's confidence is worth, from what the target really accepted."""

import math
from bisect import bisect
from dataclasses import dataclass

_EDGES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.87, 0.93, 0.97, 0.99)
_PRIOR_TRIALS = 4.0  # the weight of the drafter's own word
_MEMORY = 200.0  # trials a bin
_LEAN_RATE, _LEAN_DECAY = 0.18, 0.97


@dataclass(frozen=True, slots=True)
class AcceptanceCurve:
    """From a confidence to the chance of acceptance."""

    rates: tuple[float, ...]
    odds: float = 1.0  # how much better this request has done than the rest

    def probability(self, confidence: float) -> float:
        rate = self.rates[bisect(_EDGES, confidence)]
        return rate * self.odds / (rate * self.odds + 1 - rate)


class Calibration:
    """Acceptance by confidence bin, for one source of drafts, and a lean for each live request."""

    def __init__(self) -> None:
        self._rates = [(low + high) / 2 for low, high in zip((0, *_EDGES), (*_EDGES, 1), strict=True)]
        self._trials = [_PRIOR_TRIALS] * len(self._rates)
        self._leans: dict[str, float] = {}  # log odds

    def curve(self, request_id: str) -> AcceptanceCurve:
        return AcceptanceCurve(tuple(self._rates), math.exp(self._leans.get(request_id, 0.0)))

    def record(self, request_id: str, confidences: list[float], agreed: int) -> None:
        """The first `agreed` drafts were right. One more confidence, if given, is a wrong draft's."""
        curve, lean = self.curve(request_id), self._leans.get(request_id, 0.0)
        for index, confidence in enumerate(confidences):
            hit, place = index < agreed, bisect(_EDGES, confidence)
            lean = _LEAN_DECAY * lean + _LEAN_RATE * (hit - curve.probability(confidence))
            self._trials[place] = min(self._trials[place] + 1, _MEMORY)
            self._rates[place] += (hit - self._rates[place]) / self._trials[place]
        self._leans[request_id] = lean

    def release(self, request_id: str) -> None:
        self._leans.pop(request_id, None)
