"""Which of a deployment's drafters a request gets: the one it names, or the one that has gained most."""

from collections import defaultdict
from collections.abc import Mapping
from random import Random

from raydec.core.errors import RequestError
from raydec.core.request import DEFAULT_DRAFTER
from raydec.core.settings import EngineSettings

_EXPLORING = 0.1  # of requests, which keep the other drafters' gains up to date
_MEMORY = 2000  # steps of a stream


class DrafterSpeedups:
    """For each drafter, its streams' tokens, over their cost in plain decode steps."""

    def __init__(self) -> None:
        self._tokens, self._costs = defaultdict[str, float](float), defaultdict[str, float](float)

    def add(self, name: str, tokens: float, cost: float) -> None:
        self._tokens[name] += tokens
        self._costs[name] += max(cost, 0.0)

    def add_steps(self, name: str, streams: int, drafting: float) -> None:
        fading = (1 - 1 / _MEMORY) ** streams
        self._tokens[name], self._costs[name] = self._tokens[name] * fading, self._costs[name] * fading
        self.add(name, streams, streams + drafting)

    def read(self) -> dict[str, float]:
        return {name: tokens / self._costs[name] for name, tokens in self._tokens.items()}


def check_drafter(settings: EngineSettings, named: str | None, field: str) -> None:
    if named is not None and named not in (names := settings.named_drafters):
        raise RequestError(field, f"{named!r:.80} is not a drafter here; these are: {', '.join(names) or 'none'}")


def choose_drafter(settings: EngineSettings, named: str | None, gains: Mapping[str, float], chance: Random) -> str:
    """At a fixed depth no gain is measured, so a request that names none gets the default."""
    if named or not settings.drafters or isinstance(settings.depth, int):
        return named or DEFAULT_DRAFTER
    names = list(settings.named_drafters)
    if untried := [name for name in names if name not in gains]:
        return chance.choice(untried)
    return chance.choice(names) if chance.random() < _EXPLORING else max(names, key=gains.__getitem__)
