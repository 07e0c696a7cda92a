"""Stand-ins for a replica's ranks and its drafter. They compute nothing, and move a clock by the roofline's times."""

from collections import deque
from dataclasses import dataclass, field

from raydec.core.scheduling.step_plan import SamplerOutput, StepPlan, StepResult
from raydec.core.speculation.cost_model import BatchShape
from raydec.core.speculation.proposal import (
    COPIED,
    MAX_DRAFTER_PREFILL_TOKENS,
    DraftBudget,
    DraftRequest,
    DraftResult,
    Proposal,
    worth_another_pass,
)
from raydec.planner.estimate import LayoutEstimate
from raydec.planner.roofline import Roofline
from raydec.planner.simulator.acceptance import Offer, Offers

RIGHT, WRONG = 1, 0  # the target's token is always RIGHT


class SimulatedClock:
    def __init__(self, now: float) -> None:
        self.now = now

    def __call__(self) -> float:
        return self.now


class SimulatedExecutor:
    """An executor. Each stage takes an equal share of a step, and works on one plan at a time."""

    def __init__(self, roofline: Roofline, clock: SimulatedClock) -> None:
        self._roofline, self._clock = roofline, clock
        self._free_at = [0.0] * roofline.target.pp
        self._flights: deque[tuple[float, StepResult]] = deque()

    def submit(self, plan: StepPlan) -> None:
        roofline, work, done = self._roofline, BatchShape.of(plan), self._clock.now
        share = sum(roofline.step(work)) / len(self._free_at)
        for stage, free_at in enumerate(self._free_at):
            self._free_at[stage] = done = max(done, free_at) + share
        outcomes = [
            SamplerOutput([RIGHT] * (1 + [*draw.drafts, WRONG].index(WRONG)), []) for draw in plan.sampling_inputs
        ]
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
    draft_request: DraftRequest
    offer: Offer
    effort: DraftBudget
    most: int
    depth: int = 0
    survival: float = 1.0

    def extend(self) -> bool:
        """By a token. Returns whether another is worth drafting."""
        self.survival *= self.effort.curve.probability(self.offer.confidences[self.depth]) if self.effort.curve else 1.0
        self.depth += 1
        return self.depth < self.most and self.survival > self.effort.stop_threshold(self.depth)


def _proposal(draft_request: DraftRequest, offer: Offer, depth: int) -> Proposal:
    tokens = [RIGHT] * min(offer.right, depth) + [WRONG] * (depth - offer.right)
    return Proposal(
        draft_request.request_id,
        len(draft_request.tokens),
        offer.source,
        tokens,
        offer.confidences[:depth],
        None,
        offer.from_prompt,
    )


@dataclass
class SimulatedDrafter:
    """It spends what the gate grants, as the real ones do. With `foresight` it drafts only what will be accepted."""

    layout: LayoutEstimate
    clock: SimulatedClock
    foresight: bool
    offers: dict[str, Offers] = field(default_factory=dict)  # by request
    _caught_up: dict[str, int] = field(default_factory=dict)  # the tokens of each that a draft model has read

    def propose(self, draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
        shape, proposals, drafts, allowance = self.layout.subject.drafter, [], [], MAX_DRAFTER_PREFILL_TOKENS
        for draft_request in draft_requests:
            if (
                offer := self.offers[draft_request.request_id](len(draft_request.tokens) - draft_request.prompt_length)
            ) is None:
                continue
            most = min(
                draft_request.depth, len(offer.confidences), offer.right if self.foresight else draft_request.depth
            )
            if most and offer.source == COPIED:
                proposals.append(_proposal(draft_request, offer, most))
            elif most and shape and draft_request.budget:
                backlog = 0 if shape.learned else self._backlog(draft_request)
                if backlog <= draft_request.budget.max_prefill_tokens:
                    unread, allowance = max(backlog - allowance, 0), max(allowance - backlog, 0)
                    self._caught_up[draft_request.request_id] = len(draft_request.tokens) - unread
                    drafts += (
                        []
                        if unread
                        else [_Draft(draft_request, offer, draft_request.budget, min(most, shape.most_drafts or most))]
                    )
        backlog = MAX_DRAFTER_PREFILL_TOKENS - allowance
        passes, rows = self._draft(
            drafts, backlog, sum(len(draft_request.tokens) for draft_request in draft_requests) // len(draft_requests)
        )
        for draft in drafts:
            proposals.append(_proposal(draft.draft_request, draft.offer, draft.depth))
            self._caught_up[draft.draft_request.request_id] += min(draft.offer.right, draft.depth - 1)
        if proposals or not self.foresight:
            self.clock.now += self.layout.assumed.draft_call_us / 1e6
        return DraftResult(proposals, passes, rows + backlog, backlog)

    def release(self, request_id: str) -> None:
        self.offers.pop(request_id, None)
        self._caught_up.pop(request_id, None)

    def _backlog(self, draft_request: DraftRequest) -> int:
        behind = len(draft_request.tokens) - self._caught_up.get(draft_request.request_id, 0)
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
