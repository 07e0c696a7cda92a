"""Measures each named drafter's speedup over plain decoding, which the router uses to choose among drafters."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from raydec.core.scheduling.step_plan import StepRecord
from raydec.core.speculation import tuning
from raydec.core.speculation.proposal import COPIED, MODELLED


class DrafterSpeedups:
    """For each drafter, the tokens that its streams produced, divided by their cost.

    The unit of cost is one stream's plain decode step, so a drafter that neither helps nor costs measures 1.
    """

    def __init__(self) -> None:
        self._tokens: defaultdict[str, float] = defaultdict(float)
        self._costs: defaultdict[str, float] = defaultdict(float)

    def observe(self, step: StepRecord, verify_cost: float, draft_costs: Mapping[str, float]) -> None:
        """Records a step. What verifying added to it, and each drafter's time, are in plain steps of its batch."""
        batch_size = len(step.decoding)
        drafters = {sequence.id: sequence.request.drafter for sequence in step.decoding}
        for name, num_streams in Counter(drafters.values()).items():
            self.add_steps(name, num_streams, draft_costs.get(name, 0.0) * batch_size)
        total_verified = sum(len(sampling_input.drafts) for sampling_input in step.plan.sampling_inputs)
        if not total_verified:
            return
        from_drafters = {each.request_id for each in step.draft_result.proposals if each.source in (COPIED, MODELLED)}
        for segment, sampling_input, output in step.samples():
            if segment.request_id in from_drafters:
                cost = verify_cost * batch_size * len(sampling_input.drafts) / total_verified
                self.add(drafters[segment.request_id], len(output.tokens) - 1, cost)

    def observe_plain(self, step: StepRecord, num_steps: int) -> None:
        """Records `num_steps` steps like this one, in which nothing was drafted."""
        for name, num_streams in Counter(sequence.request.drafter for sequence in step.decoding).items():
            self.add_steps(name, num_streams, 0.0, num_steps)

    def add(self, name: str, tokens: float, cost: float) -> None:
        """Records the accepted tokens of one draft, and what verifying it cost."""
        self._tokens[name] += tokens
        self._costs[name] += cost

    def add_steps(self, name: str, num_streams: int, drafting_cost: float, num_steps: int = 1) -> None:
        """Records steps of `num_streams` streams, each of which gets a token from the target anyway."""
        decay = (1 - 1 / tuning.MEMORY_STEPS) ** num_steps
        self._tokens[name] *= decay
        self._costs[name] *= decay
        self.add(name, num_streams * num_steps, num_streams * num_steps + drafting_cost)

    def forget(self, name: str) -> None:
        self._tokens.pop(name, None)
        self._costs.pop(name, None)

    def read(self) -> dict[str, float]:
        return {name: tokens / self._costs[name] for name, tokens in self._tokens.items() if self._costs[name] > 0}
