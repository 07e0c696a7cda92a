"""Measures each named drafter's speedup over plain decoding, which the router uses to choose among drafters."""

from collections import defaultdict

_WINDOW_STREAM_STEPS = 2000  # the time constant of the moving average, in steps summed over streams


class DrafterSpeedups:
    """For each drafter, the tokens that its streams produced, divided by their cost.

    The unit of cost is one stream's plain decode step, so a drafter that neither helps nor costs measures 1.
    """

    def __init__(self) -> None:
        self._tokens: defaultdict[str, float] = defaultdict(float)
        self._costs: defaultdict[str, float] = defaultdict(float)

    def add(self, name: str, tokens: float, cost: float) -> None:
        """Records the accepted tokens of one draft, and what verifying it cost."""
        self._tokens[name] += tokens
        self._costs[name] += max(cost, 0.0)

    def add_steps(self, name: str, num_streams: int, drafting_cost: float) -> None:
        """Records one step of `num_streams` streams, each of which gets a token from the target anyway."""
        decay = (1 - 1 / _WINDOW_STREAM_STEPS) ** num_streams
        self._tokens[name] *= decay
        self._costs[name] *= decay
        self.add(name, num_streams, num_streams + drafting_cost)

    def read(self) -> dict[str, float]:
        return {name: tokens / self._costs[name] for name, tokens in self._tokens.items()}
