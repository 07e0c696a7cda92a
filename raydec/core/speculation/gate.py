"""Decides whom to draft for, and how many of the drafts to verify.

A draft is worth its chance of surviving, in tokens. Its price is the time that it adds, times the rate
at which tokens are coming anyway. Taking just the drafts worth their price maximises tokens a second.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from raydec.core.routing.drafter_choice import DrafterSpeedups
from raydec.core.scheduling.sequence import Sequence
from raydec.core.scheduling.step_plan import StepPlan, StepResult
from raydec.core.speculation.calibration import Calibration
from raydec.core.speculation.cost_model import BatchShape, DraftCostModel, ModelCost, StepCostModel
from raydec.core.speculation.proposal import (
    COPIED,
    MODELLED,
    PREDICTED,
    DraftBudget,
    DraftRequest,
    DraftResult,
    Proposal,
)
from raydec.core.speculation.regret_budget import RegretBudget, RequestPriors

_HOPELESS = 0.02  # a slot less likely than this isn't even priced
_PRIOR_ACCEPTANCE = 0.7
_HORIZON = 256  # tokens that a request is expected to last, at most
# A draft delays every stream and helps one. Near the optimum, asking it for more costs little throughput.
_BYSTANDER_MARGIN = 0.2
_REPEATS_A_LESSON = 6  # steps of one shape teach little, and learning costs 1% of a small one
_GAMBLES = (COPIED, PREDICTED)  # sources whose drafts may be deep and wrong
_PROBE_EVERY = 256  # rounds between looks at a deeper step than seems to pay


@dataclass(frozen=True, slots=True)
class StepRecord:
    """All that happened in one step."""

    decoding: list[Sequence]
    draft_result: DraftResult
    draft_seconds: float
    plan: StepPlan
    result: StepResult
    step_seconds: float


class Gate(Protocol):
    speedups: DrafterSpeedups

    def draft_requests(self, decoding: list[Sequence]) -> tuple[list[DraftRequest], float]:
        """What to ask of the drafter, and how many seconds the answer is worth waiting."""

    def select_drafts(self, decoding: list[Sequence], proposals: list[Proposal], prefill: int) -> dict[str, Proposal]:
        """The part of each proposal to verify, in a step that also reads `prefill` prompt tokens."""

    def observe(self, step_record: StepRecord) -> None: ...

    def release(self, request_id: str) -> None: ...


def _ask(sequence: Sequence, depth: int, effort: DraftBudget | None) -> DraftRequest:
    request = sequence.request
    depth = min(depth, sequence.draft_limit)
    return DraftRequest(
        sequence.id, sequence.tokens, len(request.prompt), request.sampling, request.choice, depth, effort,
        request.drafter, sequence.page_table.pages,
    )  # fmt: skip


class FixedGate:
    """Verifies all that is proposed, up to one depth, whether or not it pays."""

    def __init__(self, depth: int) -> None:
        self._depth, self.speedups = depth, DrafterSpeedups()

    def draft_requests(self, decoding: list[Sequence]) -> tuple[list[DraftRequest], float]:
        return [_ask(s, self._depth, DraftBudget()) for s in decoding if min(self._depth, s.draft_limit) > 0], 5.0

    def select_drafts(self, decoding: list[Sequence], proposals: list[Proposal], prefill: int) -> dict[str, Proposal]:
        return {proposal.request_id: proposal for proposal in proposals}

    def observe(self, step_record: StepRecord) -> None:
        pass

    def release(self, request_id: str) -> None:
        pass


def _plain_work(decoding: list[Sequence], prefill: int = 0) -> BatchShape:
    streams, context = len(decoding), sum(len(sequence.tokens) for sequence in decoding)
    return BatchShape(streams + bool(prefill), streams + prefill, streams, context + prefill, context + prefill**2 // 2)


class _Verdict(NamedTuple):
    drafter: str
    proposal: Proposal
    verified: int
    accepted: int


@dataclass
class _Modeller:
    """What is known of one drafter's model."""

    cost: DraftCostModel
    acceptance: float = _PRIOR_ACCEPTANCE  # of its first token
    probing: bool = False


class AdaptiveGate:
    def __init__(self, target: ModelCost, draft_models: Mapping[str, ModelCost], max_depth: int) -> None:
        self.step_cost, self.speedups = StepCostModel(target), DrafterSpeedups()
        self._modellers = {name: _Modeller(DraftCostModel(model)) for name, model in draft_models.items()}
        self._max_depth = max_depth
        self._calibrations: defaultdict[tuple[str, str, bool, bool], Calibration] = defaultdict(Calibration)
        self._ledgers: defaultdict[int, RegretBudget] = defaultdict(RegretBudget)
        self._trust = RequestPriors()
        self._rounds = self._repeats = 0
        self._last_shape: tuple[int, ...] = ()

    def _ledger(self, decoding: list[Sequence]) -> RegretBudget:
        return self._ledgers[len(decoding).bit_length()]

    def _calibration(self, source: str, sequence: Sequence, from_prompt: bool = False) -> Calibration:
        return self._calibrations[source, sequence.request.drafter, from_prompt, sequence.request.sampling.greedy]

    def draft_requests(self, decoding: list[Sequence]) -> tuple[list[DraftRequest], float]:
        eligible = [sequence for sequence in decoding if sequence.draft_limit > 0]
        if not eligible:
            return [], 0.0
        plain = self.step_cost.predict(_plain_work(decoding))
        efforts, timeout = dict[str, DraftBudget](), 0.005 + plain / 4
        for name, modeller in self._modellers.items():
            own = [sequence for sequence in eligible if sequence.request.drafter == name]
            if own and (granted := self._efforts(name, decoding, own, plain)):
                efforts |= granted
                timeout += 3 * modeller.cost.predict(self._max_depth, 512 + self._max_depth * len(granted))
        if not self._ledger(decoding).copying.in_credit:
            eligible = [sequence for sequence in eligible if sequence.id in efforts]
        return [_ask(sequence, self._max_depth, efforts.get(sequence.id)) for sequence in eligible], timeout

    def _efforts(
        self, name: str, decoding: list[Sequence], eligible: list[Sequence], plain: float
    ) -> dict[str, DraftBudget]:
        """Who gets a drafter's time, and how much of it."""
        ledger, streams, work = self._ledger(decoding), len(eligible), _plain_work(decoding)
        modeller, account = self._modellers[name], ledger.modelling[name]
        cost, acceptance, modeller.probing = modeller.cost, modeller.acceptance, False
        if not account.in_credit:
            return {}
        verifying = self._slot_seconds(work, streams, 0, 2)
        drafting = cost.predict(1, streams * cost.block) / streams
        price = (drafting + verifying) * len(decoding) / plain  # of one more drafted token, in plain tokens
        if price >= acceptance:
            modeller.probing = account.can_explore
            return {min(eligible, key=lambda s: len(s.tokens)).id: DraftBudget((1.0,))} if modeller.probing else {}
        saving = (1 - (1 + price) / (1 + acceptance)) * plain / len(decoding)  # seconds a token
        # From seconds to the survival that a draft needs for its next token to repay them.
        worth = ledger.speedup * len(decoding) / plain / acceptance
        lone_pass = cost.predict(1, 1) - cost.predict(0, 0)
        own_row = (cost.predict(1, streams) - cost.predict(1, 1)) / streams
        floors: tuple[float, ...] = (0.0,)  # a block's later tokens are drafted already
        if cost.block == 1:  # the first slots may hide behind the reading of weights, and the later ones don't
            middle, deep = self._slot_seconds(work, streams, 2, 4), self._slot_seconds(work, streams, 4, 8)
            floors = tuple((slot + own_row) * worth for slot in (verifying, verifying, middle, middle, deep))
        return {
            sequence.id: DraftBudget(
                floors,
                lone_pass * worth,
                self._calibration(MODELLED, sequence).curve(sequence.id),
                4 + int(saving * min(sequence.remaining, _HORIZON) / cost.row_seconds),
            )
            for sequence in eligible
        }

    def _slot_seconds(self, plain: BatchShape, streams: int, shallow: int, deep: int) -> float:
        """What verifying one more draft costs, as `streams` of the step's go from one depth to the other."""
        low, high = (
            self.step_cost.predict(plain.with_drafts(depth * streams, depth * streams * plain.pairs // plain.sequences))
            for depth in (shallow, deep)
        )
        return (high - low) / ((deep - shallow) * streams)

    def select_drafts(self, decoding: list[Sequence], proposals: list[Proposal], prefill: int) -> dict[str, Proposal]:
        if not proposals:
            return {}
        slots = self._rank(decoding, proposals)
        rate = self._ledger(decoding).speedup * len(decoding) / self.step_cost.predict(_plain_work(decoding))
        if all(proposal.source in _GAMBLES for proposal in proposals):  # a model's drafts have passed a price already
            rate *= 1 + _BYSTANDER_MARGIN * (1 - 1 / len(decoding))
        self._rounds += 1
        if self._rounds % _PROBE_EVERY == 0:
            rate /= 2
        # Under the rejection rule a slot's fate may not depend on its own token, and so not on later slots.
        may_look_ahead = all(proposal.probabilities is None for proposal in proposals)
        work = _plain_work(decoding, prefill)
        base = self.step_cost.predict(work)
        admitted, best, tokens, pairs = 0, 0.0, 0.0, 0
        for count, (survival, proposal) in enumerate(slots, 1):
            tokens, pairs = tokens + survival, pairs + proposal.sequence_length
            profit = tokens - rate * (self.step_cost.predict(work.with_drafts(count, pairs)) - base)
            if profit > best:
                admitted, best = count, profit
            elif not may_look_ahead or profit < best - 0.5:
                break
        depths = Counter(proposal.request_id for _, proposal in slots[:admitted])
        return {p.request_id: p.truncated(depths[p.request_id]) for p in proposals if p.request_id in depths}

    def _rank(self, decoding: list[Sequence], proposals: list[Proposal]) -> list[tuple[float, Proposal]]:
        """Every draft slot's chance of surviving, best first. A request's slots stay in their order."""
        sequences, slots = {sequence.id: sequence for sequence in decoding}, []
        for proposal in proposals:
            calibration = self._calibration(proposal.source, sequences[proposal.request_id], proposal.from_prompt)
            curve = calibration.curve(proposal.request_id)
            survival = self._trust.weight(proposal.request_id) if proposal.source in _GAMBLES else 1.0
            for confidence in proposal.confidences:
                survival *= curve.probability(confidence)
                if survival < _HOPELESS:
                    break
                slots.append((survival, proposal))
        return sorted(slots, key=lambda slot: -slot[0])

    def observe(self, step_record: StepRecord) -> None:
        work = BatchShape.of(step_record.plan)
        self._repeats = self._repeats + 1 if work[:3] == self._last_shape else 0
        self._last_shape = work[:3]
        if self._repeats % _REPEATS_A_LESSON == 0:
            self.step_cost.observe(work, step_record.result.active_experts, step_record.step_seconds)
        shares = self._drafting_shares(step_record)
        for name, modeller in self._modellers.items():
            if name in shares and (own := shares[name][0]).passes:
                modeller.cost.observe(own.passes, own.rows, shares[name][1])
            modeller.acceptance += (_PRIOR_ACCEPTANCE - modeller.acceptance) / 4000  # old verdicts fade
        if step_record.decoding:
            self._settle(step_record, work, self._calibrate(step_record), shares)

    def _drafting_shares(self, step_record: StepRecord) -> dict[str, tuple[DraftResult, float]]:
        """Each drafter's counts, and its part of the round's seconds. An answer that was late has no counts."""
        parts = step_record.draft_result.by_drafter or dict.fromkeys(
            {s.request.drafter for s in step_record.decoding}, step_record.draft_result
        )
        costs = {
            name: self._modellers[name].cost.predict(part.passes, part.rows) if part.passes else 1e-9
            for name, part in parts.items()
        }
        return {
            name: (part, step_record.draft_seconds * costs[name] / sum(costs.values())) for name, part in parts.items()
        }

    def _calibrate(self, step_record: StepRecord) -> list[_Verdict]:
        sequences = {sequence.id: sequence for sequence in step_record.decoding}
        sampled = (segment.request_id for segment in step_record.plan.segments if segment.num_sampled)
        outcomes = dict(
            zip(
                sampled,
                zip(step_record.plan.sampling_inputs, step_record.result.sampler_outputs, strict=True),
                strict=True,
            )
        )
        verdicts = []
        for proposal in step_record.draft_result.proposals:
            if proposal.request_id not in outcomes:
                continue  # preempted
            sampling_input, outcome = outcomes[proposal.request_id]
            name = sequences[proposal.request_id].request.drafter
            verdicts.append(_Verdict(name, proposal, len(sampling_input.drafts), len(outcome.tokens) - 1))
            # The target's own token also judges the first draft that wasn't verified, at no cost.
            judged = outcome.tokens if proposal.probabilities is None else outcome.tokens[: len(sampling_input.drafts)]
            hits = [ours == theirs for ours, theirs in zip(proposal.tokens, judged, strict=False)]
            calibration = self._calibration(proposal.source, sequences[proposal.request_id], proposal.from_prompt)
            calibration.record(proposal.request_id, proposal.confidences[: len(hits)], sum(hits))
            if hits and proposal.source == MODELLED:
                self._modellers[name].acceptance += 0.03 * (hits[0] - self._modellers[name].acceptance)
        return verdicts

    def _settle(
        self,
        step_record: StepRecord,
        work: BatchShape,
        verdicts: list[_Verdict],
        shares: dict[str, tuple[DraftResult, float]],
    ) -> None:
        """Books what the round saved and cost, in plain decode steps."""
        ledger, streams = self._ledger(step_record.decoding), len(step_record.decoding)
        plain, verifying = self.step_cost.predict(_plain_work(step_record.decoding)), 0.0
        if count := sum(verdict.verified for verdict in verdicts):
            undrafted = work.with_drafts(
                -count,
                -sum(
                    len(sampling_input.drafts) * sampling_input.position
                    for sampling_input in step_record.plan.sampling_inputs
                ),
            )
            added = self.step_cost.predict(work, step_record.result.active_experts) - self.step_cost.predict(undrafted)
            verifying = added / plain
        gains, spent = dict.fromkeys([ledger.copying, *(ledger.modelling[name] for name in self._modellers)], 0.0), {}
        for name, (part, seconds) in shares.items():
            modeller, spent[name] = self._modellers.get(name), seconds / plain
            if modeller and part.prefill_rows and not modeller.probing:
                reading = min(part.prefill_rows * modeller.cost.row_seconds / plain, spent[name])
                ledger.modelling[name].defer(reading)
                spent[name] -= reading
            modelled = modeller and (part.passes or not part.answered)
            gains[ledger.modelling[name] if modelled else ledger.copying] -= spent[name]
        drafting = sum(spent.values())
        for name, proposal, verified, accepted in verdicts:
            gain = accepted / streams - (price := verifying * verified / max(count, 1))
            if proposal.source in (COPIED, MODELLED):
                gains[ledger.copying if proposal.source == COPIED else ledger.modelling[name]] += gain
                self.speedups.add(name, accepted, price * streams)
            if proposal.source in _GAMBLES:
                self._trust.add(proposal.request_id, gain * streams)
        for name, own in Counter(sequence.request.drafter for sequence in step_record.decoding).items():
            self.speedups.add_steps(name, own, spent.get(name, 0.0) * streams)
        for account, gain in gains.items():
            account.add(gain)
            account.accrue(step_record.step_seconds / plain)
        for name in {
            verdict.drafter for verdict in verdicts if verdict.verified and verdict.proposal.source == MODELLED
        }:
            ledger.modelling[name].pay_instalment()
        ledger.record(1 + sum(verdict.accepted for verdict in verdicts) / streams, 1 + max(verifying, 0.0) + drafting)

    def release(self, request_id: str) -> None:
        self._trust.release(request_id)
        for calibration in self._calibrations.values():
            calibration.release(request_id)
