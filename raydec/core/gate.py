"""Decides whom to draft for, and how many of the drafts to verify.

A draft is worth its chance of surviving, in tokens. Its price is the time that it adds, times the rate
at which tokens are coming anyway. Taking just the drafts worth their price maximises tokens a second.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from raydec.core.calibration import Calibration
from raydec.core.cost import DraftCost, Footprint, StepCost, Work
from raydec.core.ledger import Ledger, Trust
from raydec.core.plan import Plan, StepResult
from raydec.core.proposal import COPIED, MODELLED, Ask, Drafted, Effort, Proposal
from raydec.core.sequence import Sequence

_HOPELESS = 0.02  # a slot less likely than this isn't even priced
_PRIOR_ACCEPTANCE = 0.7
_HORIZON = 256  # tokens that a request is expected to last, at most
# A draft delays every stream and helps one. Near the optimum, asking it for more costs little throughput.
_BYSTANDER_MARGIN = 0.2
_REPEATS_A_LESSON = 6  # steps of one shape teach little, and learning costs 1% of a small one
_PROBE_EVERY = 256  # rounds between looks at a deeper step than seems to pay


@dataclass(frozen=True, slots=True)
class Round:
    """All that happened in one step."""

    decoding: list[Sequence]
    drafted: Drafted
    draft_seconds: float
    plan: Plan
    result: StepResult
    step_seconds: float


class Gate(Protocol):
    def ask(self, decoding: list[Sequence]) -> tuple[list[Ask], float]:
        """What to ask of the drafter, and how many seconds the answer is worth waiting."""

    def choose(self, decoding: list[Sequence], proposals: list[Proposal], prefill: int) -> dict[str, Proposal]:
        """The part of each proposal to verify, in a step that also reads `prefill` prompt tokens."""

    def observe(self, played: Round) -> None: ...

    def forget(self, request_id: str) -> None: ...


def _ask(sequence: Sequence, depth: int, effort: Effort | None) -> Ask:
    request = sequence.request
    depth = min(depth, sequence.draft_limit)
    return Ask(sequence.id, sequence.tokens, len(request.prompt), request.sampling, request.choice, depth, effort)


class FixedGate:
    """Verifies all that is proposed, up to one depth, whether or not it pays."""

    def __init__(self, depth: int) -> None:
        self._depth = depth

    def ask(self, decoding: list[Sequence]) -> tuple[list[Ask], float]:
        return [_ask(s, self._depth, Effort()) for s in decoding if min(self._depth, s.draft_limit) > 0], 5.0

    def choose(self, decoding: list[Sequence], proposals: list[Proposal], prefill: int) -> dict[str, Proposal]:
        return {proposal.request_id: proposal for proposal in proposals}

    def observe(self, played: Round) -> None:
        pass

    def forget(self, request_id: str) -> None:
        pass


def _plain_work(decoding: list[Sequence], prefill: int = 0) -> Work:
    streams, context = len(decoding), sum(len(sequence.tokens) for sequence in decoding)
    return Work(streams + bool(prefill), streams + prefill, streams, context + prefill, context + prefill**2 // 2)


class _Verdict(NamedTuple):
    proposal: Proposal
    verified: int
    accepted: int


class AdaptiveGate:
    def __init__(self, target: Footprint, draft_model: Footprint | None, max_depth: int) -> None:
        self.step_cost = StepCost(target)
        self._draft_cost = DraftCost(draft_model) if draft_model else None
        self._max_depth = max_depth
        self._calibrations: defaultdict[tuple[str, bool, bool], Calibration] = defaultdict(Calibration)
        self._ledgers: defaultdict[int, Ledger] = defaultdict(Ledger)
        self._acceptance = _PRIOR_ACCEPTANCE  # of the draft model's first token
        self._trust = Trust()
        self._probing = False
        self._rounds = self._repeats = 0
        self._last_shape: tuple[int, ...] = ()

    def _ledger(self, decoding: list[Sequence]) -> Ledger:
        return self._ledgers[len(decoding).bit_length()]

    def _calibration(self, source: str, sequence: Sequence, from_prompt: bool = False) -> Calibration:
        return self._calibrations[source, from_prompt, sequence.request.sampling.greedy]

    def ask(self, decoding: list[Sequence]) -> tuple[list[Ask], float]:
        eligible = [sequence for sequence in decoding if sequence.draft_limit > 0]
        if not eligible:
            return [], 0.0
        plain = self.step_cost.predict(_plain_work(decoding))
        efforts = self._efforts(decoding, eligible, plain)
        if not self._ledger(decoding).copying.in_credit:
            eligible = [sequence for sequence in eligible if sequence.id in efforts]
        patience = 0.005 + plain / 4
        if efforts and self._draft_cost:
            patience += 3 * self._draft_cost.predict(self._max_depth, 512 + self._max_depth * len(efforts))
        return [_ask(sequence, self._max_depth, efforts.get(sequence.id)) for sequence in eligible], patience

    def _efforts(self, decoding: list[Sequence], eligible: list[Sequence], plain: float) -> dict[str, Effort]:
        """Who gets the draft model's time, and how much of it."""
        ledger, streams, work = self._ledger(decoding), len(eligible), _plain_work(decoding)
        self._probing = False
        if self._draft_cost is None or not ledger.modelling.in_credit:
            return {}
        deeper = work.with_drafts(2 * streams, 2 * work.pairs * streams // len(decoding))
        verifying = (self.step_cost.predict(deeper) - plain) / (2 * streams)
        drafting = self._draft_cost.predict(1, streams) / streams
        price = (drafting + verifying) * len(decoding) / plain  # of one more drafted token, in plain tokens
        if price >= self._acceptance:
            self._probing = ledger.modelling.can_explore
            return {min(eligible, key=lambda s: len(s.tokens)).id: Effort(1.0)} if self._probing else {}
        saving = (1 - (1 + price) / (1 + self._acceptance)) * plain / len(decoding)  # seconds a token
        # From seconds to the survival that a draft needs for its next token to repay them.
        worth = ledger.speedup * len(decoding) / plain / self._acceptance
        lone_pass = self._draft_cost.predict(1, 1) - self._draft_cost.predict(0, 0)
        own_row = (self._draft_cost.predict(1, streams) - self._draft_cost.predict(1, 1)) / streams
        return {
            sequence.id: Effort(
                (verifying + own_row) * worth,
                lone_pass * worth,
                self._calibration(MODELLED, sequence).curve(sequence.id),
                4 + int(saving * min(sequence.remaining, _HORIZON) / self._draft_cost.row_seconds),
            )
            for sequence in eligible
        }

    def choose(self, decoding: list[Sequence], proposals: list[Proposal], prefill: int) -> dict[str, Proposal]:
        if not proposals:
            return {}
        slots = self._rank(decoding, proposals)
        rate = self._ledger(decoding).speedup * len(decoding) / self.step_cost.predict(_plain_work(decoding))
        if all(proposal.source == COPIED for proposal in proposals):  # a model's drafts have passed a price already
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
            tokens, pairs = tokens + survival, pairs + proposal.length
            profit = tokens - rate * (self.step_cost.predict(work.with_drafts(count, pairs)) - base)
            if profit > best:
                admitted, best = count, profit
            elif not may_look_ahead or profit < best - 0.5:
                break
        depths = Counter(proposal.request_id for _, proposal in slots[:admitted])
        return {p.request_id: p.first(depths[p.request_id]) for p in proposals if p.request_id in depths}

    def _rank(self, decoding: list[Sequence], proposals: list[Proposal]) -> list[tuple[float, Proposal]]:
        """Every draft slot's chance of surviving, best first. A request's slots stay in their order."""
        sequences, slots = {sequence.id: sequence for sequence in decoding}, []
        for proposal in proposals:
            calibration = self._calibration(proposal.source, sequences[proposal.request_id], proposal.from_prompt)
            curve = calibration.curve(proposal.request_id)
            survival = self._trust.weight(proposal.request_id) if proposal.source == COPIED else 1.0
            for confidence in proposal.confidences:
                survival *= curve.chance(confidence)
                if survival < _HOPELESS:
                    break
                slots.append((survival, proposal))
        return sorted(slots, key=lambda slot: -slot[0])

    def observe(self, played: Round) -> None:
        work, drafted = Work.of(played.plan), played.drafted
        self._repeats = self._repeats + 1 if work[:3] == self._last_shape else 0
        self._last_shape = work[:3]
        if self._repeats % _REPEATS_A_LESSON == 0:
            self.step_cost.observe(work, played.result.experts, played.step_seconds)
        if self._draft_cost and drafted.passes:
            self._draft_cost.observe(drafted.passes, drafted.rows, played.draft_seconds)
        self._acceptance += (_PRIOR_ACCEPTANCE - self._acceptance) / 4000  # old verdicts fade
        if played.decoding:
            self._settle(played, work, self._calibrate(played))

    def _calibrate(self, played: Round) -> list[_Verdict]:
        sequences = {sequence.id: sequence for sequence in played.decoding}
        sampled = (segment.request_id for segment in played.plan.segments if segment.sampled)
        outcomes = dict(zip(sampled, zip(played.plan.draws, played.result.outcomes, strict=True), strict=True))
        verdicts = []
        for proposal in played.drafted.proposals:
            if proposal.request_id not in outcomes:
                continue  # preempted
            draw, outcome = outcomes[proposal.request_id]
            verdicts.append(_Verdict(proposal, len(draw.drafts), len(outcome.tokens) - 1))
            # The target's own token also judges the first draft that wasn't verified, at no cost.
            judged = outcome.tokens if proposal.probabilities is None else outcome.tokens[: len(draw.drafts)]
            hits = [ours == theirs for ours, theirs in zip(proposal.tokens, judged, strict=False)]
            calibration = self._calibration(proposal.source, sequences[proposal.request_id], proposal.from_prompt)
            calibration.record(proposal.request_id, proposal.confidences[: len(hits)], sum(hits))
            if hits and proposal.source == MODELLED:
                self._acceptance += 0.03 * (hits[0] - self._acceptance)
        return verdicts

    def _settle(self, played: Round, work: Work, verdicts: list[_Verdict]) -> None:
        """Books what the round saved and cost, in plain decode steps."""
        ledger, drafted, streams = self._ledger(played.decoding), played.drafted, len(played.decoding)
        plain = self.step_cost.predict(_plain_work(played.decoding))
        verifying, drafting = 0.0, played.draft_seconds / plain
        if count := sum(verdict.verified for verdict in verdicts):
            undrafted = work.with_drafts(-count, -sum(len(draw.drafts) * draw.position for draw in played.plan.draws))
            added = self.step_cost.predict(work, played.result.experts) - self.step_cost.predict(undrafted)
            verifying = added / plain
        if self._draft_cost and drafted.backlog and not self._probing:
            reading = min(drafted.backlog * self._draft_cost.row_seconds / plain, drafting)
            ledger.modelling.defer(reading)
            drafting -= reading
        gains = {COPIED: 0.0, MODELLED: 0.0}
        gains[MODELLED if drafted.passes or (self._draft_cost and not drafted.answered) else COPIED] -= drafting
        for proposal, verified, accepted in verdicts:
            gain = accepted / streams - verifying * verified / max(count, 1)
            gains[proposal.source] += gain
            if proposal.source == COPIED:
                self._trust.add(proposal.request_id, gain * streams)
        for source, account in ((COPIED, ledger.copying), (MODELLED, ledger.modelling)):
            account.add(gains[source])
            account.accrue(played.step_seconds / plain)
        if any(verdict.verified and verdict.proposal.source == MODELLED for verdict in verdicts):
            ledger.modelling.pay_instalment()
        ledger.record(1 + sum(verdict.accepted for verdict in verdicts) / streams, 1 + max(verifying, 0.0) + drafting)

    def forget(self, request_id: str) -> None:
        self._trust.forget(request_id)
        for calibration in self._calibrations.values():
            calibration.forget(request_id)
