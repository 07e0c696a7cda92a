"""Bounds the time that speculation can lose, even when the gate's estimates are wrong.

Amounts are in plain steps: multiples of the time that the same batch would take to decode with no drafts.
"""

from collections import defaultdict

from raydec.core.speculation import tuning


class RegretAccount:
    """The time that one source of drafts has saved, less the time that it took. It may draft while in credit."""

    def __init__(self) -> None:
        self._balance = tuning.INITIAL_BALANCE_PLAIN_STEPS
        self._deferred = 0.0

    @property
    def in_credit(self) -> bool:
        return self._balance > 0

    @property
    def can_probe(self) -> bool:
        """Whether it can afford a draft that is not expected to pay, to measure its acceptance rate."""
        return self._balance > tuning.MIN_PROBE_BALANCE_PLAIN_STEPS

    def add(self, gain: float) -> None:
        self._balance = min(max(self._balance + gain, tuning.MIN_BALANCE_PLAIN_STEPS), tuning.MAX_BALANCE_PLAIN_STEPS)

    def add_allowance(self, elapsed: float) -> None:
        """Credits a small fraction of the elapsed time, so that a source in debt is eventually tried again."""
        self.add(tuning.EXPLORATION_ALLOWANCE * elapsed)

    def defer(self, cost: float) -> None:
        """Sets aside a cost that later steps gain from, such as a model drafter's prefill."""
        self._deferred += cost

    def amortize(self) -> None:
        """Charges one step's share of the deferred costs."""
        self.add(-self._deferred * tuning.AMORTIZATION_RATE)
        self._deferred *= 1 - tuning.AMORTIZATION_RATE


class RegretBudget:
    """How speculation has fared over one range of batch sizes: an account per source, and the overall speedup."""

    def __init__(self) -> None:
        self.ngram = RegretAccount()
        self.model_drafters: defaultdict[str, RegretAccount] = defaultdict(RegretAccount)  # by the drafter's name
        self._mean_tokens = 1.0
        self._mean_plain_steps = 1.0

    @property
    def speedup(self) -> float:
        """The recent token rate as a multiple of plain decoding's. It is never below 1."""
        return max(self._mean_tokens / self._mean_plain_steps, 1.0)

    def record(self, tokens_per_sequence: float, plain_steps: float) -> None:
        """Adds one step's yield and duration to the moving averages."""
        self._mean_tokens += tuning.SPEEDUP_LEARNING_RATE * (tokens_per_sequence - self._mean_tokens)
        self._mean_plain_steps += tuning.SPEEDUP_LEARNING_RATE * (plain_steps - self._mean_plain_steps)


class RequestPriors:
    """Tracks what each request has gained or lost, in tokens, from n-gram drafts and from its predicted output.

    A long copy that turns out wrong can cost several steps, and one output is too short for such losses to average
    out. So a request's copies are discounted until they have gained something, and further after a loss.
    """

    def __init__(self) -> None:
        self._gains: dict[str, float] = {}

    def weight(self, request_id: str) -> float:
        """Returns the factor, at most 1, by which to multiply the survival probabilities of the request's copies."""
        shortfall = max(tuning.PRIOR_BREAK_EVEN_TOKENS - self._gains.get(request_id, 0.0), 0.0)
        return 1 / (1 + tuning.PRIOR_DISCOUNT_PER_TOKEN * shortfall)

    def add(self, request_id: str, gained_tokens: float) -> None:
        gain = self._gains.get(request_id, 0.0) * tuning.PRIOR_DECAY + gained_tokens
        self._gains[request_id] = min(gain, tuning.PRIOR_MAX_GAIN_TOKENS)

    def release(self, request_id: str) -> None:
        self._gains.pop(request_id, None)
