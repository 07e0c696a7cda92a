"""What a drafter is, and the plain values that pass between it and the gate."""

from dataclasses import dataclass, field, replace
from typing import Protocol

from raydec.core.request import DEFAULT_DRAFTER
from raydec.core.sampling import SamplingParams
from raydec.core.speculation.calibration import AcceptanceCurve

COPIED, MODELLED = "copied", "modelled"  # a draft's source, where a drafter made it
PREDICTED, FORCED = "predicted", "forced"  # and where the request's own prediction or grammar did
MAX_DRAFTER_PREFILL_TOKENS = (
    384  # tokens; a draft model reads a longer prompt over several rounds, which copy meanwhile
)


@dataclass(frozen=True, slots=True)
class DraftBudget:
    """How much of a model's time a draft is worth."""

    stop_thresholds: tuple[float, ...] = (
        0.0,
    )  # by its length: stop once the draft's chance of surviving is below this
    pass_threshold: float = 0.0  # and stop all once their chances, less their floors, add up to less than this
    curve: AcceptanceCurve | None = None  # from confidence to that chance
    max_prefill_tokens: int = 2**31  # don't start if more tokens than this must be read first

    def stop_threshold(self, length: int) -> float:
        return self.stop_thresholds[min(length, len(self.stop_thresholds) - 1)]


def worth_another_pass(drafts: list[tuple[float, int, DraftBudget]]) -> bool:
    """Takes each unfinished draft's chance of surviving and length. A pass reads all weights, however few share it."""
    margin = sum(survival - effort.stop_threshold(length) for survival, length, effort in drafts)
    return bool(drafts) and margin > drafts[0][2].pass_threshold


@dataclass(frozen=True, slots=True)
class DraftRequest:
    request_id: str
    tokens: list[int]  # the prompt and the output so far; the drafter doesn't change it
    prompt_length: int
    sampling: SamplingParams
    choice: int
    depth: int
    budget: DraftBudget | None  # None: only drafts that cost nothing
    drafter: str = DEFAULT_DRAFTER
    pages: list[int] = field(default_factory=list)  # the target's, which say where its hidden states are


@dataclass(frozen=True, slots=True)
class Proposal:
    request_id: str
    sequence_length: int  # of the sequence that it extends
    source: str
    tokens: list[int]
    confidences: list[float]  # each token's, given that those before it are accepted
    # float32 [len(tokens), V], when tokens were drawn for the rejection rule. Confidences then
    # depend only on what was known before each draw.
    probabilities: bytes | None = None
    from_prompt: bool = False  # a copy of the prompt fares differently from a copy of the answer's own text

    def truncated(self, depth: int) -> "Proposal":
        return replace(self, tokens=self.tokens[:depth], confidences=self.confidences[:depth])


@dataclass(frozen=True, slots=True)
class DraftResult:
    proposals: list[Proposal] = field(default_factory=list)
    passes: int = 0  # of a draft model
    rows: int = 0  # tokens in those passes
    prefill_rows: int = 0  # those among them that only brought the model up to date
    answered: bool = True  # False: the drafter was late or absent
    by_drafter: dict[str, "DraftResult"] = field(default_factory=dict)  # the counts of each, where there are several


class Drafter(Protocol):
    def propose(self, draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
        """At most one proposal an ask. One in another process gives up after `patience` seconds."""

    def release(self, request_id: str) -> None: ...
