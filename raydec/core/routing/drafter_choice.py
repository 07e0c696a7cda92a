"""Chooses among a deployment's named drafters for a request."""

from collections.abc import Collection, Mapping, Sequence
from random import Random

from raydec.core.errors import RequestError
from raydec.core.request import DEFAULT_DRAFTER
from raydec.core.settings import EngineSettings

_EXPLORATION_PROBABILITY = 0.1  # of a random choice, which keeps every drafter's measured speedup up to date


def check_drafter(names: Collection[str], requested: str | None, field: str) -> None:
    """Raises a RequestError for `field` if the request names a drafter that the deployment lacks."""
    if requested is not None and requested not in names:
        raise RequestError(field, f"{requested!r:.80} is not a drafter here; these are: {', '.join(names) or 'none'}")


def choose_drafter(
    settings: EngineSettings, names: Sequence[str], requested: str | None, speedups: Mapping[str, float], rng: Random
) -> str:
    """Returns the drafter that the request names, or else makes an epsilon-greedy choice by measured speedup.

    No speedup is measured at a fixed depth, so there a request that names no drafter gets the default one.
    """
    if requested:
        return requested
    if len(names) < 2 or isinstance(settings.depth, int):
        return DEFAULT_DRAFTER
    unmeasured = [name for name in names if name not in speedups]
    if unmeasured:
        return rng.choice(unmeasured)
    if rng.random() < _EXPLORATION_PROBABILITY:
        return rng.choice(names)
    return max(names, key=speedups.__getitem__)
