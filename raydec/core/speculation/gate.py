"""The interface of a gate, which is the engine's policy on speculation, and the gate for a fixed depth."""

from dataclasses import dataclass, field
from typing import Protocol

from raydec.core.scheduling.sequence import Sequence
from raydec.core.scheduling.step_plan import StepRecord
from raydec.core.speculation import tuning
from raydec.core.speculation.cost_model import ModelCost
from raydec.core.speculation.depth_reason import DepthReason
from raydec.core.speculation.drafter_speedups import DrafterSpeedups
from raydec.core.speculation.proposal import DraftBudget, DraftRequest, Proposal


@dataclass(frozen=True, slots=True)
class DraftPlan:
    """What a gate asks of the drafter in one step."""

    requests: list[DraftRequest] = field(default_factory=list)
    timeout: float = 0.0  # for the drafter's answer, in seconds
    pause: DepthReason | None = None  # if set, the step takes no drafts from any source, for this reason
    not_worth_a_model: set[str] = field(default_factory=set)  # ids of requests whose model drafter may only copy


class Gate(Protocol):
    """Decides, at every step, which sequences to draft for and how many of their drafts to verify."""

    speedups: DrafterSpeedups  # what each drafter has gained, by which the router chooses among several

    def plan_drafts(self, decoding: list[Sequence], backlog: bool = False) -> DraftPlan:
        """Chooses what to ask of the drafter. `backlog` says that prompts are waiting for more than a step's tokens."""

    def select_drafts(
        self, decoding: list[Sequence], proposals: list[Proposal], num_prefill_tokens: int
    ) -> dict[str, Proposal]:
        """Returns the part of each proposal to verify, by request id. The step may also hold prefill tokens."""

    def observe(self, step_record: StepRecord) -> None:
        """Learns from a finished step."""

    def release(self, request_id: str) -> None:
        """Drops what it holds for a request that has ended."""

    def replace_drafter(self, name: str, model: ModelCost | None) -> None:
        """Takes note that another drafter, or none, now has this name. `model` is the cost of its model, if any."""


class FixedGate:
    """Asks for `depth` draft tokens and verifies all that are proposed, whether or not they pay.

    This is `--depth N`, which behaves like vLLM's `num_speculative_tokens`.
    """

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self.speedups = DrafterSpeedups()  # stays empty, since this gate measures nothing

    def plan_drafts(self, decoding: list[Sequence], backlog: bool = False) -> DraftPlan:
        draftable = [sequence for sequence in decoding if self._depth > 0 and sequence.draft_limit > 0]
        draft_requests = [sequence.draft_request(self._depth, DraftBudget()) for sequence in draftable]
        return DraftPlan(draft_requests, tuning.FIXED_DEPTH_TIMEOUT_SECONDS)

    def select_drafts(
        self, decoding: list[Sequence], proposals: list[Proposal], num_prefill_tokens: int
    ) -> dict[str, Proposal]:
        return {proposal.request_id: proposal for proposal in proposals}

    def observe(self, step_record: StepRecord) -> None:
        pass

    def release(self, request_id: str) -> None:
        pass

    def replace_drafter(self, name: str, model: ModelCost | None) -> None:
        pass
