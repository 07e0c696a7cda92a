"""The values that describe one step: the scheduler's plan, the ranks' result, and the record of both."""

from collections import abc
from dataclasses import dataclass, field

from raydec.core.request import Logprob
from raydec.core.sampling import SamplingParams
from raydec.core.scheduling.sequence import Sequence
from raydec.core.speculation.proposal import DraftResult


@dataclass(frozen=True, slots=True)
class StateUpdate:
    """What one forward pass does with a sequence's state slot."""

    state_slot: int
    num_committed: int  # tokens folded into the recurrent state before this pass
    commit_until: int  # tokens folded in after this pass; any later ones, such as drafts, can still be undone
    fresh: bool  # whether this is the sequence's first pass in the slot
    restore_from: int | None = None  # the slot of a snapshot to copy in before the pass
    save_to: int | None = None  # the slot to copy the state to after the pass, as a snapshot at `commit_until`


@dataclass(frozen=True, slots=True)
class HostCopies:
    """Copies between the device's cache and its tier in host memory. All the saves come first.

    Each pairs a page or a state slot on the device with a slot in host memory.
    """

    saves: list[tuple[int, int]]
    loads: list[tuple[int, int]]


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence's rows in a forward pass: a prefill chunk, or its last token followed by its drafts.

    A sequence of 40 tokens that verifies 2 drafts has `start` 39, three `tokens`, and `num_sampled` 3.
    """

    request_id: str
    tokens: list[int]  # the input token of each row
    start: int  # the position of the first row
    pages: abc.Sequence[int]  # the sequence's page table, from `first_page` on
    num_sampled: int  # how many of the last rows are sampled from; 0 for a chunk that does not finish the prefill
    state: StateUpdate | None = None  # None if the model has no state slots
    num_evicted: int = 0  # tokens after the first page that `pages` no longer covers
    num_prompt_logprobs: int = 0  # rows just before the sampled ones whose logits give the prompt's logprobs
    # The ranks keep a copy of the page table under this id, so that a step sends only what changed. None keeps no copy.
    table_id: int | None = None
    first_page: int = 0  # the ranks' copy is right up to here
    # Only in a step's first segment: the copies of pages, and of snapshots, to make before the forward pass.
    host_copies: tuple[HostCopies | None, HostCopies | None] | None = None


@dataclass(frozen=True, slots=True)
class SamplingInput:
    """What the sampler needs to turn one segment's logits into tokens: vLLM's `SamplingMetadata`, for one sequence.

    It covers `len(drafts) + 1` rows of logits. Row i follows `drafts[:i]`, and gives the token at `position + i`.
    """

    sampling: SamplingParams
    choice: int
    prompt_length: int
    position: int
    history: list[int]  # every token before `position`; empty unless the sampler needs them
    drafts: list[int]
    draft_probabilities: bytes | None = None  # float32 [at least len(drafts), V], for rejection sampling
    masks: list[bytes] | None = None  # a grammar bitmask per row: one bit per token, lowest first, set if allowed


@dataclass(frozen=True, slots=True)
class PromptLogprobsInput:
    """What is needed to turn one segment's logits into the logprobs of its prompt tokens."""

    tokens: list[int]  # the prompt token that follows each of those rows
    num_top_logprobs: int


@dataclass(frozen=True, slots=True)
class StepPlan:
    """The work of one step, as plain values that can be sent to the ranks. vLLM's counterpart is `SchedulerOutput`."""

    segments: list[Segment]
    sampling_inputs: list[SamplingInput]  # one per segment that has sampled rows, in order
    # One per segment that has rows for prompt logprobs, in order.
    prompt_logprobs_inputs: list[PromptLogprobsInput] = field(default_factory=list)

    def sampled_segments(self) -> list[Segment]:
        """Returns the segments that have sampled rows. They line up with `sampling_inputs`."""
        return [segment for segment in self.segments if segment.num_sampled]


@dataclass(frozen=True, slots=True)
class SamplerOutput:
    """The tokens that one step gives one sequence."""

    tokens: list[int]  # the accepted drafts, then one token of the target's own (the bonus or recovered token)
    logprobs: list[Logprob]  # one per token, or empty if the request did not ask for them


@dataclass(frozen=True, slots=True)
class DraftAheadCost:
    """The drafter's pass that ran behind a step's sampler, to draft for the next step."""

    num_rows: int  # as in `DraftResult`
    seconds: float


@dataclass(frozen=True, slots=True)
class StepResult:
    """What the ranks return for a `StepPlan`. vLLM's counterpart is `ModelRunnerOutput`."""

    sampler_outputs: list[SamplerOutput]  # one per sampling input
    mean_active_experts: float = 0.0  # distinct experts that the batch was routed to, per MoE layer
    prompt_logprobs: list[list[Logprob]] = field(default_factory=list)  # one list per prompt logprobs input
    draft_ahead: DraftAheadCost | None = None


@dataclass(frozen=True, slots=True)
class StepRecord:
    """A finished step with its timings, which the gate learns from and the metrics are built from.

    It refers to live sequences, so it stays in the engine's process.
    """

    decoding: list[Sequence]  # the sequences that were due to decode, including any that the step then preempted
    draft_result: DraftResult  # every proposal, before the gate chose how much of it to verify
    draft_seconds: float  # spent waiting for the drafter, or by the drafter behind the previous step
    plan: StepPlan
    result: StepResult
    step_seconds: float  # from the drafter's answer, or the previous step's end if that is later, to the commit
    paused: bool = False  # the gate made it a plain step
    undisturbed: bool = False  # no drafter was at work, and no drafts were verified, in or beside this step

    def samples(self) -> abc.Iterator[tuple[Segment, SamplingInput, SamplerOutput]]:
        """Yields each segment that was sampled from, with the sampler's input and output for it."""
        return zip(self.plan.sampled_segments(), self.plan.sampling_inputs, self.result.sampler_outputs, strict=True)
