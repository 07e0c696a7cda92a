"""Works out what speculation saved and cost in each step, and books it to the source of the drafts.

Gains and costs are in plain steps: multiples of the time that the same batch would take to decode with no drafts.
An accepted token saves 1 / batch size of a plain step.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from raydec.core.scheduling.step_plan import StepRecord
from raydec.core.speculation import tuning
from raydec.core.speculation.cost_model import BatchShape, DraftCostModel, StepCostModel
from raydec.core.speculation.drafter_speedups import DrafterSpeedups
from raydec.core.speculation.proposal import COPIED, COPY_SOURCES, MODELLED, DraftResult, Proposal
from raydec.core.speculation.regret_budget import RegretBudget, RequestPriors

_NO_PASS_SECONDS = 1e-9  # the predicted time of a drafter that ran no model; not 0, so that shares are defined


@dataclass
class ModelDrafterStats:
    """What the gate has learnt about one drafter that runs a model."""

    cost: DraftCostModel
    acceptance: float = tuning.PRIOR_ACCEPTANCE  # a moving average of how often its first token is right
    probing: bool = False  # it was last asked only to measure that rate, and was not expected to pay


class ProposalOutcome(NamedTuple):
    """How one proposal fared in a step."""

    drafter: str
    proposal: Proposal
    num_verified: int
    num_accepted: int


class DrafterTime(NamedTuple):
    """One drafter's work in a step, and its share of the time that the step waited for drafts."""

    draft_result: DraftResult
    seconds: float


def split_draft_time(
    step_record: StepRecord, model_drafters: Mapping[str, ModelDrafterStats]
) -> dict[str, DrafterTime]:
    """Divides a step's drafting time among its drafters, by name, in proportion to their predicted times.

    An answer that timed out has no counts of passes, so the drafters of the batch share its time equally.
    """
    results = step_record.draft_result.by_drafter
    if not results:
        names = {sequence.request.drafter for sequence in step_record.decoding}
        results = dict.fromkeys(names, step_record.draft_result)
    predicted_seconds = {
        name: model_drafters[name].cost.predict(result.num_passes, result.num_rows)
        if result.num_passes
        else _NO_PASS_SECONDS
        for name, result in results.items()
    }
    total_seconds = sum(predicted_seconds.values())
    return {
        name: DrafterTime(result, step_record.draft_seconds * predicted_seconds[name] / total_seconds)
        for name, result in results.items()
    }


class SpeculationAccounting:
    """Keeps the record of speculation's gains: per source of drafts, per request and per drafter."""

    def __init__(self, step_cost: StepCostModel, model_drafters: Mapping[str, ModelDrafterStats]) -> None:
        self.request_priors = RequestPriors()
        self.speedups = DrafterSpeedups()
        self._step_cost = step_cost
        self._model_drafters = model_drafters
        self._regret_budgets: defaultdict[int, RegretBudget] = defaultdict(RegretBudget)

    def regret_budget(self, batch_size: int) -> RegretBudget:
        """Returns the budget for a batch size. What pays changes with load, so each power of two has its own."""
        return self._regret_budgets[batch_size.bit_length()]

    def record_step(
        self,
        step_record: StepRecord,
        shape: BatchShape,
        outcomes: list[ProposalOutcome],
        drafter_times: Mapping[str, DrafterTime],
    ) -> None:
        """Books a step that had at least one decode. `shape` is the shape of its plan."""
        batch_size = len(step_record.decoding)
        budget = self.regret_budget(batch_size)
        plain_seconds = self._step_cost.predict(BatchShape.without_drafts(step_record.decoding))
        net_gains = dict.fromkeys([budget.ngram, *(budget.model_drafters[name] for name in self._model_drafters)], 0.0)

        # Each source pays for the time that it took to draft.
        draft_costs = {}
        for name, (draft_result, seconds) in drafter_times.items():
            draft_costs[name] = self._defer_prefill(budget, name, draft_result, seconds, plain_seconds)
            ran_model = name in self._model_drafters and (draft_result.num_passes or not draft_result.answered)
            net_gains[budget.model_drafters[name] if ran_model else budget.ngram] -= draft_costs[name]

        # Each proposal earns its accepted tokens, less its share of the time that verification added.
        total_verified = sum(outcome.num_verified for outcome in outcomes)
        verify_cost = self._verify_seconds(step_record, shape, total_verified) / plain_seconds
        for name, proposal, num_verified, num_accepted in outcomes:
            cost = verify_cost * num_verified / max(total_verified, 1)
            gain = num_accepted / batch_size - cost
            if proposal.source in (COPIED, MODELLED):  # the drafter proposed it, and not the request itself
                net_gains[budget.ngram if proposal.source == COPIED else budget.model_drafters[name]] += gain
                self.speedups.add(name, num_accepted, cost * batch_size)
            if proposal.source in COPY_SOURCES:
                self.request_priors.add(proposal.request_id, gain * batch_size)

        for name, num_sequences in Counter(sequence.request.drafter for sequence in step_record.decoding).items():
            self.speedups.add_steps(name, num_sequences, draft_costs.get(name, 0.0) * batch_size)
        for account, gain in net_gains.items():
            account.add(gain)
            account.add_allowance(step_record.step_seconds / plain_seconds)
        for name in {each.drafter for each in outcomes if each.num_verified and each.proposal.source == MODELLED}:
            budget.model_drafters[name].amortize()
        budget.record(
            tokens_per_sequence=1 + sum(outcome.num_accepted for outcome in outcomes) / batch_size,
            plain_steps=1 + max(verify_cost, 0.0) + sum(draft_costs.values()),
        )

    def _defer_prefill(
        self, budget: RegretBudget, name: str, draft_result: DraftResult, seconds: float, plain_seconds: float
    ) -> float:
        """Defers the cost of a model drafter's prefill, since later steps gain from it. Returns the cost due now.

        A probe's prefill is due at once, because no later gain is expected.
        """
        cost = seconds / plain_seconds
        model = self._model_drafters.get(name)
        if model is None or model.probing or not draft_result.num_prefill_rows:
            return cost
        prefill_cost = min(draft_result.num_prefill_rows * model.cost.row_seconds / plain_seconds, cost)
        budget.model_drafters[name].defer(prefill_cost)
        return cost - prefill_cost

    def _verify_seconds(self, step_record: StepRecord, shape: BatchShape, num_drafts: int) -> float:
        """Estimates the time that the drafts added to a step. It uses the cost model, since one timing is too noisy."""
        if not num_drafts:
            return 0.0
        draft_pairs = sum(len(each.drafts) * each.position for each in step_record.plan.sampling_inputs)
        with_drafts = self._step_cost.predict(shape, step_record.result.mean_active_experts)
        without_drafts = self._step_cost.predict(shape.with_drafts(-num_drafts, -draft_pairs))
        return with_drafts - without_drafts
