"""The requests of a simulation, and bursts of them made to order."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

from raydec.core.errors import SetupError
from raydec.planner.figures import figure

MOST_REQUESTS = 2_000_000
MOST_SECONDS = 8 * 24 * 3600


class Arrival(NamedTuple):
    seconds: float
    prompt: int  # tokens
    output: int


@dataclass(frozen=True)
class Bursts:
    rate: float = figure("requests a second between bursts", 0.5)
    peak: float = figure("and during one", 5.0)
    every: float = figure("seconds from one burst to the next", 300.0, 1)
    length: float = figure("seconds that each lasts", 60.0)
    prompt: float = figure("tokens in the mean prompt", 1000.0, 1, 1e7)
    output: float = figure("and in the mean answer", 200.0, 1, 1e7)
    spread: float = figure("the deviation of those lengths' logarithms", 0.5, 0, 3)


def _check_count(count: float) -> None:
    if count > MOST_REQUESTS:
        raise SetupError(
            f"that is {count:,.0f} requests, and the limit is {MOST_REQUESTS:,}; lower --minutes or --scale"
        )


def generate(bursts: Bursts, seconds: float) -> list[Arrival]:
    """Poisson arrivals. Each burst comes in the middle of its period."""
    if bursts.length > bursts.every:
        raise SetupError(f"a burst's length ({bursts.length:g}) is above every ({bursts.every:g})")
    chance, lull = random.Random(0), (bursts.every - bursts.length) / 2
    phases = ((0.0, lull, bursts.rate), (lull, bursts.length, bursts.peak), (lull + bursts.length, lull, bursts.rate))
    spans = [
        (start, min(start + length, seconds), rate)
        for period in range(math.ceil(seconds / bursts.every))
        for offset, length, rate in phases
        if rate and (start := period * bursts.every + offset) < seconds
    ]
    _check_count(sum((end - start) * rate for start, end, rate in spans))

    def tokens(mean: float) -> int:
        return max(round(mean * chance.lognormvariate(-(bursts.spread**2) / 2, bursts.spread)), 1)

    arrivals = []
    for now, end, rate in spans:
        while (now := now + chance.expovariate(rate)) < end:
            arrivals.append(Arrival(now, tokens(bursts.prompt), tokens(bursts.output)))
    return arrivals


def scaled(arrivals: list[Arrival], times: float) -> list[Arrival]:
    """Thins or repeats requests. A repeat comes within the next second, so bursts keep their shape."""
    _check_count(len(arrivals) * times)
    chance = random.Random(0)
    return sorted(
        arrival._replace(seconds=arrival.seconds + chance.random()) if copy else arrival
        for arrival in arrivals
        for copy in range(int(times + chance.random()))
    )
