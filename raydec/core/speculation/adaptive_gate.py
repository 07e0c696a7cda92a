"""The gate behind `--depth auto`, which speculates only as far as it raises tokens per second.

A draft token is worth its survival probability: the probability that it and all the drafts before it are accepted.
The gate takes a batch's draft tokens, likeliest first, for as long as the step's expected tokens per second rise.

The probabilities come from `calibration.py` and the times from `cost_model.py`. Either may be wrong, so
`regret_budget.py` measures what speculation really saves, and stops it before it has lost much.
"""

from collections import Counter
from collections.abc import Mapping

from raydec.core.scheduling.sequence import Sequence
from raydec.core.scheduling.step_plan import StepRecord
from raydec.core.speculation import tuning
from raydec.core.speculation.calibration import AcceptanceCurve, Calibration
from raydec.core.speculation.cost_model import BatchShape, ModelCost, StepCostModel
from raydec.core.speculation.depth_reason import DepthReason
from raydec.core.speculation.draft_budgets import ModelDrafterPolicy
from raydec.core.speculation.drafter_speedups import DrafterSpeedups
from raydec.core.speculation.gate import DraftPlan
from raydec.core.speculation.proposal import COPIED, MODELLED, DraftBudget, DraftResult, Proposal
from raydec.core.speculation.regret_budget import RegretBudget


def depth_share(batch_size: int) -> int:
    """Returns the most drafts that a drafter is asked for, for each sequence in a batch of this size."""
    return max(tuning.MAX_DRAFT_TOKENS_PER_STEP // batch_size, 1)


class AdaptiveGate:
    """Chooses each sequence's draft depth at every step, from costs and acceptance rates that it learns as it serves.

    `model_drafters` has the cost of each model drafter, by drafter name. No drafter is asked for more than `max_depth`
    tokens. `num_stages` is the number of pipeline stages.
    """

    def __init__(
        self, target: ModelCost, model_drafters: Mapping[str, ModelCost], max_depth: int, num_stages: int = 1
    ) -> None:
        self.step_cost = StepCostModel(target)
        self.speedups = DrafterSpeedups()
        self.model_drafters = {name: ModelDrafterPolicy(cost, self.step_cost) for name, cost in model_drafters.items()}
        self._max_depth = max_depth
        self._regret_budget = RegretBudget(lambda shape: self.step_cost.predict(shape), num_stages)
        self._calibrations: dict[tuple[str, str, bool, bool], Calibration] = {}
        self._price = 1.0  # for the step being planned
        self._plain_seconds = 0.0  # the measured time of a plain step, when a step last speculated
        self._last_shape: tuple[int, ...] = ()
        self._num_shape_repeats = 0
        self._num_plans = 0  # of steps that were free to speculate
        self._num_misses = 0  # consecutive calls to the drafter that ran no model, and gave nothing worth verifying
        self._pause: DepthReason = "miss"
        self._num_paused_steps = 0  # plain steps that are still to come, for that reason
        self._num_unobserved_steps = 0

    # Before drafting: whether to speculate at all, and how much of a model drafter's time each sequence is worth.

    def plan_drafts(self, decoding: list[Sequence], backlog: bool = False) -> DraftPlan:
        draftable = [sequence for sequence in decoding if sequence.draft_limit > 0]
        if backlog or not draftable:
            return DraftPlan(pause="backlog" if backlog else "cap")
        if self._num_paused_steps:
            self._num_paused_steps -= 1
            return DraftPlan(pause=self._pause)
        shape = BatchShape.without_drafts(decoding)
        if pause := self._consult_regret_budget(shape):
            return DraftPlan(pause=pause)
        if self._num_plans % tuning.EXPLORE_EVERY_STEPS == 0:
            self._price *= tuning.EXPLORE_PRICE
        self._num_plans += 1

        depth = min(self._max_depth, depth_share(len(decoding)))
        timeout = tuning.BASE_TIMEOUT_SECONDS
        budgets: dict[str, DraftBudget] = {}
        for name, model in self.model_drafters.items():
            candidates = [sequence for sequence in draftable if sequence.request.drafter == name]
            if candidates and (granted := model.budgets(shape, candidates, depth, self._price, self._model_curve)):
                budgets |= granted
                timeout += tuning.TIMEOUT_DRAFTING_ROUNDS * model.longest_round_seconds(len(granted), depth)
        not_worth_a_model = {
            sequence.id
            for sequence in draftable
            if sequence.request.drafter in self.model_drafters and sequence.id not in budgets
        }
        requests = [sequence.draft_request(depth, budgets.get(sequence.id)) for sequence in draftable]
        return DraftPlan(requests, timeout, not_worth_a_model=not_worth_a_model)

    def _consult_regret_budget(self, shape: BatchShape) -> DepthReason | None:
        """Sets the step's price. Returns why the step must be a plain one, if it must."""
        plain_seconds = self._regret_budget.plain_seconds(shape)
        if plain_seconds is None or self._regret_budget.timing_is_due:
            return "timing"
        account = self._regret_budget.account(plain_seconds)
        margin = tuning.BATCH_MARGIN * (1 - 1 / shape.num_sequences)
        self._price = self._regret_budget.cost_overrun * (1 + margin)
        self._plain_seconds = plain_seconds
        if account.balance > 0:
            return None
        steps_to_repay = int(-account.balance / plain_seconds / tuning.LOSS_ALLOWANCE)
        self._pause = "debt"
        self._num_paused_steps = min(steps_to_repay, tuning.TIMING_INTERVAL_STEPS)
        return "debt"

    # After drafting: how many of the proposed tokens to verify.

    def select_drafts(
        self, decoding: list[Sequence], proposals: list[Proposal], num_prefill_tokens: int
    ) -> dict[str, Proposal]:
        if not proposals:
            return {}
        draft_tokens = self._sort_by_survival(decoding, proposals)
        # Looking past a loss finds the cheaper tokens behind it, as in an MoE whose experts are already active. But it
        # biases rejection sampling: whether a token is verified would depend on later drafts, and so on that token.
        may_look_ahead = all(proposal.probabilities is None for proposal in proposals)
        plain_seconds = self.step_cost.predict(BatchShape.without_drafts(decoding))
        shape = BatchShape.without_drafts(decoding, num_prefill_tokens)
        base_seconds = self.step_cost.predict(shape)

        num_selected = 0
        expected_tokens = float(len(decoding))
        best_rate = expected_tokens / plain_seconds
        attention_pairs = 0
        for num_drafts, (survival, proposal) in enumerate(draft_tokens, 1):
            expected_tokens += survival
            attention_pairs += proposal.sequence_length
            added_seconds = self.step_cost.predict(shape.with_drafts(num_drafts, attention_pairs)) - base_seconds
            rate = expected_tokens / (plain_seconds + self._price * max(added_seconds, 0.0))
            if rate > best_rate:
                num_selected = num_drafts
                best_rate = rate
            elif not may_look_ahead:
                break

        depths = Counter(proposal.request_id for _, proposal in draft_tokens[:num_selected])
        return {
            proposal.request_id: proposal.truncated(depths[proposal.request_id])
            for proposal in proposals
            if proposal.request_id in depths
        }

    def _sort_by_survival(self, decoding: list[Sequence], proposals: list[Proposal]) -> list[tuple[float, Proposal]]:
        """Returns a (survival probability, proposal) pair for each draft token in the batch, likeliest first.

        Survival never rises along a proposal, so any head of this list holds a prefix of each proposal.
        """
        sequences = {sequence.id: sequence for sequence in decoding}
        draft_tokens = []
        for proposal in proposals:
            calibration = self._calibration(sequences[proposal.request_id], proposal.source, proposal.from_prompt)
            curve = calibration.curve(proposal.request_id)
            survival = 1.0
            for confidence in proposal.confidences:
                survival *= curve.probability(confidence)
                if survival < tuning.MIN_SURVIVAL_PROBABILITY:
                    break
                draft_tokens.append((survival, proposal))
        draft_tokens.sort(key=lambda draft_token: -draft_token[0])
        return draft_tokens[: depth_share(len(decoding)) * len(decoding)]

    # After the step: learning from it.

    def observe(self, step: StepRecord) -> None:
        # Learning takes 1% of a small step, so only the last plain step of a pause is looked at.
        if self._num_paused_steps and step.undisturbed and len(step.plan.segments) == len(step.decoding):
            self._num_unobserved_steps += 1
            return
        num_steps = 1 + self._num_unobserved_steps
        self._num_unobserved_steps = 0
        shape = BatchShape.from_plan(step.plan)
        drafted = step.draft_result.num_passes or not step.undisturbed
        draft_seconds = self._update_draft_costs(step) if drafted else {}
        if step.decoding and step.undisturbed:
            self._book_plain(step, shape, num_steps)
        elif step.decoding:
            self._book_speculation(step, shape, draft_seconds)
            self._update_acceptance(step)
        for model in self.model_drafters.values():
            model.acceptance.fade(num_steps)
        self._update_step_cost(step, shape)

    def _book_plain(self, step: StepRecord, shape: BatchShape, num_steps: int) -> None:
        """Gives the regret budget the time of a plain step, which stands for `num_steps` of them."""
        if step.draft_result.num_passes:  # a block was drafted behind the last step, and then not wanted
            self._regret_budget.record_speculation(self._plain_seconds, 1, self._plain_seconds + step.draft_seconds)
        if shape.num_tokens == len(step.decoding):
            self._regret_budget.record_plain(shape, step.step_seconds, num_steps)
        self.speedups.observe_plain(step, num_steps)

    def _book_speculation(self, step: StepRecord, shape: BatchShape, draft_seconds: Mapping[str, float]) -> None:
        """Gives the regret budget the measured time of a step that drafted, or that drafting disturbed."""
        batch_size = len(step.decoding)
        num_drafts = sum(len(sampling_input.drafts) for sampling_input in step.plan.sampling_inputs)
        plain_shape = BatchShape.without_drafts(step.decoding)
        plain_seconds = self._regret_budget.plain_seconds(plain_shape)
        plain_seconds = plain_seconds or self._plain_seconds  # the load has changed while a late drafter still runs
        if not plain_seconds:
            return  # a pipeline's first plain steps come before its first timing
        if shape.num_tokens == batch_size + num_drafts:
            verify_seconds = step.step_seconds - plain_seconds
            if num_drafts:
                predicted = self.step_cost.predict(shape) / self.step_cost.predict(plain_shape) - 1
                self._regret_budget.record_cost(verify_seconds / plain_seconds, predicted)
        else:  # no plain step has the same prefill, so the drafts pay their share of the step's tokens
            verify_seconds = step.step_seconds * num_drafts / shape.num_tokens
        num_accepted = sum(len(output.tokens) - 1 for output in step.result.sampler_outputs)
        seconds = plain_seconds + verify_seconds + step.draft_seconds
        self._regret_budget.record_speculation(plain_seconds, 1 + num_accepted / batch_size, seconds)
        draft_costs = {name: each / plain_seconds for name, each in draft_seconds.items()}
        self.speedups.observe(step, verify_seconds / plain_seconds, draft_costs)
        if not step.paused:
            self._space_out_misses(step, num_drafts, plain_seconds)

    def _space_out_misses(self, step: StepRecord, num_drafts: int, plain_seconds: float) -> None:
        """Pauses for one step more after each call that finds nothing, until such calls take little of the time."""
        # A pause would also stop the drafts that come from a request's own grammar or prediction.
        has_own_drafts = any(each.request.grammar or each.request.prediction for each in step.decoding)
        self._num_misses = 0 if num_drafts or step.draft_result.num_passes or has_own_drafts else self._num_misses + 1
        spacing = int(step.draft_seconds / plain_seconds / tuning.MISS_TIME_FRACTION)
        self._pause = "miss"
        self._num_paused_steps = min(self._num_misses, spacing, tuning.TIMING_INTERVAL_STEPS)

    def _update_draft_costs(self, step: StepRecord) -> dict[str, float]:
        """Divides the step's drafting time among its drafters, as their predicted times are. Each learns its share."""
        names = {sequence.request.drafter for sequence in step.decoding}
        results = step.draft_result.by_drafter or dict.fromkeys(names, step.draft_result)

        def predict(name: str, result: DraftResult) -> float:
            if not result.num_passes or name not in self.model_drafters:
                return tuning.DRAFTER_CALL_SECONDS
            return self.model_drafters[name].cost.predict(result.num_passes, result.num_rows)

        predicted = {name: predict(name, result) for name, result in results.items()}
        shares = {name: step.draft_seconds * seconds / sum(predicted.values()) for name, seconds in predicted.items()}
        for name, result in results.items():
            if result.num_passes and name in self.model_drafters:  # it may have been removed during the step
                self.model_drafters[name].cost.observe(result.num_passes, result.num_rows, shares[name])
        return shares

    def _update_step_cost(self, step: StepRecord, shape: BatchShape) -> None:
        shape_without_context = (shape.num_sequences, shape.num_tokens, shape.num_sampled)
        self._num_shape_repeats = self._num_shape_repeats + 1 if shape_without_context == self._last_shape else 0
        self._last_shape = shape_without_context
        if self._num_shape_repeats % tuning.COST_UPDATE_EVERY_STEPS == 0:
            self.step_cost.observe(shape, step.result.mean_active_experts, step.step_seconds)

    def _update_acceptance(self, step: StepRecord) -> None:
        """Calibrates each proposal against the target's tokens."""
        if not step.draft_result.proposals:
            return
        sequences = {sequence.id: sequence for sequence in step.decoding}
        samples = {segment.request_id: (inputs, output) for segment, inputs, output in step.samples()}
        for proposal in step.draft_result.proposals:
            if proposal.request_id not in samples:
                continue  # the sequence was preempted
            sequence = sequences[proposal.request_id]
            sampling_input, output = samples[proposal.request_id]
            # The target's bonus token also shows, for free, whether the first unverified draft was right. That does
            # not hold under rejection sampling, where acceptance is not a matter of the two tokens being equal.
            num_verified = len(sampling_input.drafts)
            target_tokens = output.tokens if proposal.probabilities is None else output.tokens[:num_verified]
            matches = [draft == token for draft, token in zip(proposal.tokens, target_tokens, strict=False)]
            calibration = self._calibration(sequence, proposal.source, proposal.from_prompt)
            calibration.record(proposal.request_id, proposal.confidences[: len(matches)], matches.count(True))
            model = self.model_drafters.get(sequence.request.drafter)
            if model and matches and proposal.source == MODELLED:
                model.acceptance.record(matches[0])

    def release(self, request_id: str) -> None:
        self._num_misses = 0  # the request that takes its place may have more to copy
        for calibration in self._calibrations.values():
            calibration.release(request_id)

    def replace_drafter(self, name: str, model: ModelCost | None) -> None:
        """A new version of a model keeps its timings and its calibration, and gets a fresh trial of its acceptance."""
        self.speedups.forget(name)
        before = self.model_drafters.pop(name, None)
        if model:
            self.model_drafters[name] = ModelDrafterPolicy(model, self.step_cost)
            if before and before.model == model:
                self.model_drafters[name].cost = before.cost

    def _model_curve(self, sequence: Sequence) -> AcceptanceCurve:
        return self._calibration(sequence, MODELLED, from_prompt=False).curve(sequence.id)

    def _calibration(self, sequence: Sequence, source: str, from_prompt: bool) -> Calibration:
        """Returns the calibration for one kind of draft. The kinds are accepted at different rates."""
        request = sequence.request
        kind = (source, request.drafter, from_prompt, request.sampling.greedy)
        if kind not in self._calibrations:
            self._calibrations[kind] = Calibration(is_copied=source == COPIED)
        return self._calibrations[kind]
