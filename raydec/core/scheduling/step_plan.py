"""The plain values that pass between the scheduler and the ranks."""

from dataclasses import dataclass, field

from raydec.core.request import Logprob
from raydec.core.sampling import SamplingParams


@dataclass(frozen=True, slots=True)
class StateUpdate:
    """What a pass does with a sequence's slot."""

    state_slot: int
    num_committed: int  # tokens that its recurrent state has taken in
    commit_until: int  # and will have afterwards; later ones can still be undone
    fresh: bool  # the slot's first pass for this sequence
    restore: int | None = None  # a snapshot to copy in first
    save: int | None = None  # where to copy it afterwards, as a snapshot at `to_absorb`


@dataclass(frozen=True, slots=True)
class Segment:
    """One request's rows in a forward pass."""

    request_id: str
    tokens: list[int]  # those not yet cached, then any drafts
    start: int  # the first one's position
    pages: list[int]
    num_sampled: int  # how many of the last rows need logits
    state: StateUpdate | None = None
    num_evicted: int = 0  # tokens after the first page that `pages` no longer covers
    num_prompt_logprobs: int = 0  # rows before the sampled ones that need logits too, for the prompt's logprobs


@dataclass(frozen=True, slots=True)
class SamplingInput:
    """How to turn a segment's logits into tokens. Row i follows `drafts[:i]`, and gives position + i."""

    sampling: SamplingParams
    choice: int
    prompt_length: int
    position: int
    history: list[int]  # every token before `position`; empty unless a penalty needs them
    drafts: list[int]
    draft_probabilities: bytes | None = None  # float32 [at least len(drafts), V], for the rejection rule
    masks: list[bytes] | None = None  # a grammar's, for each row: a bit a token, lowest first, set where allowed


@dataclass(frozen=True, slots=True)
class PromptLogprobsInput:
    """The prompt tokens that follow a segment's scored rows."""

    tokens: list[int]
    alternatives: int


@dataclass(frozen=True, slots=True)
class StepPlan:
    segments: list[Segment]
    sampling_inputs: list[SamplingInput]  # one for each segment with sampled rows, in order
    prompt_logprobs_inputs: list[PromptLogprobsInput] = field(default_factory=list)  # and for each with scored rows


@dataclass(frozen=True, slots=True)
class SamplerOutput:
    tokens: list[int]  # the accepted drafts, then one token of the target's
    logprobs: list[Logprob]


@dataclass(frozen=True, slots=True)
class StepResult:
    sampler_outputs: list[SamplerOutput]  # one for each draw
    active_experts: float = 0.0  # distinct experts touched, as a mean over the expert layers
    prompt_logprobs: list[list[Logprob]] = field(default_factory=list)
