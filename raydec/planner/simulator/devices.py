"""Stand-ins for a replica's ranks and its drafter. They compute nothing, and move a clock by the roofline's times."""

from collections import deque
from dataclasses import dataclass, field

from raydec.core.cost import Work
from raydec.core.plan import Outcome, Plan, StepResult
from raydec.core.proposal import BACKLOG_A_ROUND, COPIED, Ask, Drafted, Effort, Proposal, worth_another_pass
from raydec.planner.prediction import Prediction
from raydec.planner.roofline import Roofline
from raydec.planner.simulator.acceptance import Offer, Offers

RIGHT, WRONG = 1, 0  # the target's token is always RIGHT


class Clock:
    def __init__(self, now: float) -> None:
        self.now = now

    def __call__(self) -> float:
        return self.now


class Ranks:
    """An executor. Each stage takes an equal share of a step, and works on one plan at a time."""

    def __init__(self, roofline: Roofline, clock: Clock) -> None:
        self._roofline, self._clock = roofline, clock
        self._free_at = [0.0] * roofline.target.pp
        self._flights: deque[tuple[float, StepResult]] = deque()

    def submit(self, plan: Plan) -> None:
        roofline, work, done = self._roofline, Work.of(plan), self._clock.now
        share = sum(roofline.step(work)) / len(self._free_at)
        for stage, free_at in enumerate(self._free_at):
            self._free_at[stage] = done = max(done, free_at) + share
        outcomes = [Outcome([RIGHT] * (1 + [*draw.drafts, WRONG].index(WRONG)), []) for draw in plan.draws]
        experts = roofline.experts_touched(roofline.target.work, work.sequences, work.tokens)
        self._flights.append((done, StepResult(outcomes, experts)))

    def collect(self) -> StepResult:
        done, result = self._flights.popleft()
        self._clock.now = max(self._clock.now, done)
        return result

    def publish_states(self) -> None:
        pass


@dataclass
class _Draft:
    ask: Ask
    offer: Offer
    effort: Effort
    most: int
    depth: int = 0
    survival: float = 1.0

    def extend(self) -> bool:
        """By a token. Returns whether another is worth drafting."""
        self.survival *= self.effort.curve.chance(self.offer.confidences[self.depth]) if self.effort.curve else 1.0
        self.depth += 1
        return self.depth < self.most and self.survival > self.effort.floor(self.depth)


def _proposal(ask: Ask, offer: Offer, depth: int) -> Proposal:
    tokens = [RIGHT] * min(offer.right, depth) + [WRONG] * (depth - offer.right)
    return Proposal(
        ask.request_id, len(ask.tokens), offer.source, tokens, offer.confidences[:depth], None, offer.from_prompt
    )


@dataclass
class Drafter:
    """It spends what the gate grants, as the real ones do. With `foresight` it drafts only what will be accepted."""

    layout: Prediction
    clock: Clock
    foresight: bool
    offers: dict[str, Offers] = field(default_factory=dict)  # by request
    _caught_up: dict[str, int] = field(default_factory=dict)  # the tokens of each that a draft model has read

    def propose(self, asks: list[Ask], patience: float) -> Drafted:
        shape, proposals, drafts, allowance = self.layout.subject.drafter, [], [], BACKLOG_A_ROUND
        for ask in asks:
            if (offer := self.offers[ask.request_id](len(ask.tokens) - ask.prompt_length)) is None:
                continue
            most = min(ask.depth, len(offer.confidences), offer.right if self.foresight else ask.depth)
            if most and offer.source == COPIED:
                proposals.append(_proposal(ask, offer, most))
            elif most and shape and ask.effort:
                backlog = 0 if shape.learned else self._backlog(ask)
                if backlog <= ask.effort.max_backlog:
                    unread, allowance = max(backlog - allowance, 0), max(allowance - backlog, 0)
                    self._caught_up[ask.request_id] = len(ask.tokens) - unread
                    drafts += [] if unread else [_Draft(ask, offer, ask.effort, min(most, shape.most_drafts or most))]
        backlog = BACKLOG_A_ROUND - allowance
        passes, rows = self._draft(drafts, backlog, sum(len(ask.tokens) for ask in asks) // len(asks))
        for draft in drafts:
            proposals.append(_proposal(draft.ask, draft.offer, draft.depth))
            self._caught_up[draft.ask.request_id] += min(draft.offer.right, draft.depth - 1)
        if proposals or not self.foresight:
            self.clock.now += self.layout.assumed.draft_call_us / 1e6
        return Drafted(proposals, passes, rows + backlog, backlog)

    def release(self, request_id: str) -> None:
        self.offers.pop(request_id, None)
        self._caught_up.pop(request_id, None)

    def _backlog(self, ask: Ask) -> int:
        behind = len(ask.tokens) - self._caught_up.get(ask.request_id, 0)
        return max(min(behind, self.layout.settings.draft_context) - 2, 0)  # two new tokens are usual

    def _draft(self, drafts: list[_Draft], backlog: int, context: int) -> tuple[int, int]:
        """Sets each draft's depth, and returns the passes and the rows that this took."""
        roofline, passes, rows = self.layout.roofline, 0, 0
        if roofline.block > 1 and drafts:
            self.clock.now += roofline.drafting_pass(len(drafts), max(draft.most for draft in drafts), context)
            for draft in drafts:
                while draft.extend():
                    pass
            return 1, len(drafts) * roofline.block
        while backlog or (worth_another_pass([(d.survival, d.depth, d.effort) for d in drafts]) if passes else drafts):
            self.clock.now += roofline.drafting_pass(max(len(drafts), 1), 1, context, backlog)
            passes, rows, backlog = passes + 1, rows + len(drafts), 0
            drafts = [draft for draft in drafts if draft.extend()]
        return passes, rows
