"""The requests that arrive in a simulation, and a generator of bursty synthetic traffic."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

from raydec.core.errors import SetupError
from raydec.planner.overrides import overridable

MAX_SIMULATED_REQUESTS = 2_000_000
MAX_SIMULATED_SECONDS = 8 * 24 * 3600


class Arrival(NamedTuple):
    """One request: when it arrives, and the lengths of its prompt and its output in tokens."""

    seconds: float  # since the start of the simulation
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class BurstPattern:
    """Periodic bursts over a base rate. The field names are public: users set them with `--bursts NAME=VALUE`."""

    rate: float = overridable("requests per second between bursts", 0.5)
    peak: float = overridable("requests per second during a burst", 5.0)
    every: float = overridable("seconds from one burst's start to the next", 300.0, low=1)
    length: float = overridable("seconds that a burst lasts", 60.0)
    prompt: float = overridable("mean prompt tokens", 1000.0, low=1, high=1e7)
    output: float = overridable("mean output tokens", 200.0, low=1, high=1e7)
    spread: float = overridable("standard deviation of the logarithm of those token counts", 0.5, low=0, high=3)


def _check_request_count(count: float) -> None:
    if count > MAX_SIMULATED_REQUESTS:
        raise SetupError(
            f"that is {count:,.0f} requests, and the limit is {MAX_SIMULATED_REQUESTS:,}; lower --minutes or --scale"
        )


def _constant_rate_intervals(pattern: BurstPattern, seconds: float) -> list[tuple[float, float, float]]:
    """Splits the time into (start, end, requests per second) intervals. A burst is in the middle of its period."""
    quiet_seconds = (pattern.every - pattern.length) / 2
    phases = (  # (offset in the period, duration, rate)
        (0.0, quiet_seconds, pattern.rate),
        (quiet_seconds, pattern.length, pattern.peak),
        (quiet_seconds + pattern.length, quiet_seconds, pattern.rate),
    )
    intervals = []
    for period in range(math.ceil(seconds / pattern.every)):
        for offset, duration, rate in phases:
            start = period * pattern.every + offset
            if rate and start < seconds:
                intervals.append((start, min(start + duration, seconds), rate))
    return intervals


def generate_arrivals(pattern: BurstPattern, seconds: float) -> list[Arrival]:
    """Generates `seconds` of Poisson arrivals with log-normal lengths, from a fixed seed."""
    if pattern.length > pattern.every:
        raise SetupError(f"a burst's length ({pattern.length:g}) is above every ({pattern.every:g}), its period")
    intervals = _constant_rate_intervals(pattern, seconds)
    _check_request_count(sum((end - start) * rate for start, end, rate in intervals))
    rng = random.Random(0)

    def random_length(mean: float) -> int:
        factor = rng.lognormvariate(-(pattern.spread**2) / 2, pattern.spread)  # its mean is 1
        return max(round(mean * factor), 1)

    arrivals = []
    for start, end, rate in intervals:
        now = start + rng.expovariate(rate)
        while now < end:
            arrivals.append(Arrival(now, random_length(pattern.prompt), random_length(pattern.output)))
            now += rng.expovariate(rate)
    return arrivals


def scale_arrivals(arrivals: list[Arrival], factor: float) -> list[Arrival]:
    """Multiplies the traffic by dropping or repeating requests at random.

    A repeat arrives within a second of its original, so bursts keep their shape.
    """
    _check_request_count(len(arrivals) * factor)
    rng = random.Random(0)
    scaled = []
    for arrival in arrivals:
        num_copies = int(factor + rng.random())
        if num_copies:
            scaled.append(arrival)
        for _ in range(num_copies - 1):
            scaled.append(arrival._replace(seconds=arrival.seconds + rng.random()))
    return sorted(scaled)
