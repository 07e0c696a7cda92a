"""Decides whether a model drafter should run in a step, and tells it when more work would stop paying."""

from collections.abc import Callable
from itertools import pairwise

from raydec.core.scheduling.sequence import Sequence
from raydec.core.speculation import tuning
from raydec.core.speculation.calibration import AcceptanceCurve, AcceptanceRate
from raydec.core.speculation.cost_model import BatchShape, DraftCostModel, ModelCost, StepCostModel
from raydec.core.speculation.proposal import MAX_DRAFTER_PREFILL_TOKENS, DraftBudget


class ModelDrafterPolicy:
    """What the gate has learnt about one drafter that runs a model, and the budgets that follow from it."""

    def __init__(self, model: ModelCost, step_cost: StepCostModel) -> None:
        self.model = model
        self.cost = DraftCostModel(model)
        self.acceptance = AcceptanceRate(tuning.PRIOR_ACCEPTANCE)  # of its first draft token
        self._step_cost = step_cost

    def longest_round_seconds(self, num_drafting: int, depth: int) -> float:
        return self.cost.predict(depth, MAX_DRAFTER_PREFILL_TOKENS + depth * num_drafting)

    def budgets(
        self,
        shape: BatchShape,
        candidates: list[Sequence],
        max_depth: int,
        price: float,
        curve_of: Callable[[Sequence], AcceptanceCurve],
    ) -> dict[str, DraftBudget]:
        """Returns a budget for each candidate, by request id, or none if no depth would beat the plain step `shape`.

        Every predicted cost is multiplied by `price`.
        """
        num_drafting = len(candidates)
        acceptance = self.acceptance.value
        depths = [depth for depth in tuning.PRICED_DEPTHS if depth <= max_depth]
        step_seconds = {depth: self._step_seconds(shape, depth * num_drafting) for depth in (0, *depths)}
        plain_seconds = step_seconds[0]

        def tokens_per_second(depth: int) -> float:
            tokens = shape.num_sequences + num_drafting * sum(acceptance ** (index + 1) for index in range(depth))
            added_seconds = self.cost.round_seconds(num_drafting, depth) + step_seconds[depth] - plain_seconds
            return tokens / (plain_seconds + price * max(added_seconds, 0.0))

        best_rate = max(map(tokens_per_second, depths))
        saved_seconds_per_token = plain_seconds / shape.num_sequences - 1 / best_rate
        if saved_seconds_per_token <= 0:
            return {}

        # This converts a cost in seconds into the survival probability at which a draft's next token repays it.
        threshold_per_second = price * best_rate / acceptance
        stop_thresholds = tuple(
            seconds * threshold_per_second for seconds in self._next_token_seconds(step_seconds, num_drafting)
        )
        pass_threshold = (self.cost.predict(1, 1) - self.cost.predict(0, 0)) * threshold_per_second
        budgets = {}
        for sequence in candidates:
            # The drafter may prefill as much as it is expected to save over the rest of the output.
            saved_seconds = saved_seconds_per_token * min(sequence.num_remaining, tuning.PAYBACK_HORIZON_TOKENS)
            if price < 1:  # a step that only explores is not worth any prefill
                saved_seconds = 0.0
            budgets[sequence.id] = DraftBudget(
                stop_thresholds=stop_thresholds,
                pass_threshold=pass_threshold,
                curve=curve_of(sequence),
                max_prefill_tokens=max_depth + 1 + int(saved_seconds / (price * self.cost.row_seconds)),
            )
        return budgets

    def _step_seconds(self, shape: BatchShape, num_drafts: int) -> float:
        mean_context = shape.context_tokens // shape.num_sequences
        return self._step_cost.predict(shape.with_drafts(num_drafts, num_drafts * mean_context))

    def _next_token_seconds(self, step_seconds: dict[int, float], num_drafting: int) -> list[float]:
        """Returns the cost of drafting and verifying one more token, for a draft of each length from 0.

        It depends on the length, because the first drafts may be free in a memory-bound step and the later ones not.
        """
        if self.cost.block_size > 1:
            return [0.0]  # one pass drafts the whole block, so stopping early saves nothing
        row_seconds = (self.cost.predict(1, num_drafting) - self.cost.predict(1, 1)) / num_drafting
        return [
            row_seconds + (step_seconds[high] - step_seconds[low]) / ((high - low) * num_drafting)
            for low, high in pairwise(step_seconds)
            for _ in range(low, high)
        ]
