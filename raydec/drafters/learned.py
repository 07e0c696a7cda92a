"""What all learned drafters share: they draft from the target's hidden states, unless an n-gram match is long.

Their attention layers all have a sliding window, so each request's KV cache is a ring buffer in a state slot. Before a
draft, any context that the ring lacks is computed from the hidden states that the target has stored. So the draft is
the same after a prefix cache hit, a restart of the drafter, or a step that it sat out.

`block.py` and `chain.py` hold the two ways of drafting.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from raydec.core.sampling import SamplingParams
from raydec.core.scheduling.graph_buckets import GRAPH_BUCKETS
from raydec.core.speculation.draft_command import DraftCommand, DraftRows
from raydec.core.speculation.proposal import DraftBudget, DraftRequest, DraftResult, Proposal
from raydec.drafters.draft_sampler import DraftSampler, PartialDraft
from raydec.drafters.ngram import LONG_MATCH_TOKENS, NgramDrafter, ngram_proposal
from raydec.models.cache_config import pages_for
from raydec.models.learned.spec import LearnedDrafterSpec
from raydec.worker.draft_runner import DraftOutput, DraftRunner
from raydec.worker.hidden_states import slot_mapping_of

# A context token needs only its keys and values, so this many cost about as much as one row of a full pass.
CONTEXT_TOKENS_PER_ROW = 4
# Once a step has this much context to compute, further requests get n-gram drafts and wait for the next step.
_MAX_CONTEXT_TOKENS_PER_STEP = 16384
_WARM_UP_VOCAB_SIZE = 64  # warm-up requests use token ids below this

Span = tuple[DraftRequest, range]  # a request, and a range of its positions


class BlockAhead(NamedTuple):
    """A draft that was made behind the target's last step, before it was asked for."""

    sequence_length: int  # of the sequence that it continues
    fill: Callable[[PartialDraft], None]


@dataclass
class _Ring:
    """One request's KV cache."""

    state_slot: int
    context_end: int = 0  # the position up to which its keys and values come from the target's hidden states
    block_ahead: BlockAhead | None = None


class LearnedDrafter(ABC):
    """Keeps each request's ring up to date with the target's hidden states. A subclass drafts from it.

    `runner` has the drafter's first shard. If there are more, `broadcast` sends each command to them.
    """

    # The first row of a draft lies this many positions before the end of the sequence.
    _FIRST_ROW_FROM_END: ClassVar[int]

    def __init__(
        self,
        *,
        learned: LearnedDrafterSpec,
        runner: DraftRunner,
        sampler: DraftSampler,
        broadcast: Callable[[DraftCommand], None] | None = None,
    ) -> None:
        self.hidden_states = runner.hidden_states
        self._learned = learned
        self._runner = runner
        self._head = runner.head
        self._sampler = sampler
        self._broadcast = broadcast or (lambda command: None)
        self._device = runner.network.kernels.device
        self._ngram = NgramDrafter()
        self._rings: dict[str, _Ring] = {}  # by request id, least recently used first
        self._free_state_slots = list(reversed(range(runner.cache_config.max_running)))
        self._latest_drafts: list[PartialDraft] = []  # those of the last `propose` that came from the model

    @torch.inference_mode()
    def warm_up(self, max_length: int) -> None:
        """Compiles the kernels. On a GPU it also captures a graph for each batch size, so that no step stalls."""
        sampled = SamplingParams(seed=0)
        greedy = SamplingParams(seed=0, temperature=0)
        on_gpu = self._device.type == "cuda"
        context_sizes = GRAPH_BUCKETS if on_gpu else [1]
        batches = [([sampled], size + self._FIRST_ROW_FROM_END) for size in context_sizes]  # (requests, their length)
        if on_gpu:
            batches += [([greedy], 2)]
            max_requests = self._runner.cache_config.max_running
            batches += [([greedy] + [sampled] * (count - 1), 2) for count in range(2, max_requests + 1)]
        for samplings, length in batches:
            template = DraftRequest(
                request_id="",
                tokens=random.Random(0).choices(range(_WARM_UP_VOCAB_SIZE), k=min(length, max_length)),
                prompt_length=1,
                sampling=sampled,
                choice=0,
                depth=1,
                budget=DraftBudget(),
                pages=[0] * pages_for(length),
            )
            requests = [replace(template, request_id=str(index), sampling=each) for index, each in enumerate(samplings)]
            self.propose(requests, timeout=0.0)
            for request in requests:
                self.release(request.request_id)

    @torch.inference_mode()
    def propose(self, draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
        proposals: list[Proposal] = []
        drafts: list[PartialDraft] = []
        drafted_ahead: list[PartialDraft] = []
        missing_context: list[Span] = []
        num_context_tokens = 0
        for request in draft_requests:
            ngram_draft = self._ngram.lookup(request)
            missing = self._missing_positions(request)
            if (
                request.budget
                and len(request.tokens) > 1
                and ngram_draft.match_length < LONG_MATCH_TOKENS
                and num_context_tokens < _MAX_CONTEXT_TOKENS_PER_STEP
                and len(missing) <= request.budget.max_prefill_tokens * CONTEXT_TOKENS_PER_ROW
            ):
                depth = min(request.depth, self._learned.max_drafts or request.depth)
                # A published drafter has learnt to copy, and raydec's own have had far less data.
                index = self._ngram.indexes[request.request_id] if self._learned.training_record else None
                draft = PartialDraft(request, request.budget, depth, ngram_index=index)
                if self._fill_from_block_ahead(draft):
                    drafted_ahead.append(draft)
                    continue
                drafts.append(draft)
                missing_context.append((request, missing))
                num_context_tokens += len(missing)
            elif ngram_draft.tokens:
                proposals.append(ngram_proposal(request, ngram_draft))
        self._latest_drafts = drafted_ahead + drafts
        self._assign_rings([draft.request for draft in self._latest_drafts])
        proposals += [draft.to_proposal() for draft in drafted_ahead]
        if not drafts:
            return DraftResult(proposals)

        self._fill_rings(missing_context)
        passes, rows = self._draft(drafts)
        proposals += [draft.to_proposal() for draft in drafts]
        return DraftResult(
            proposals,
            num_passes=passes,
            num_rows=rows + num_context_tokens // CONTEXT_TOKENS_PER_ROW,
        )

    def release(self, request_id: str) -> None:
        self._ngram.release(request_id)
        if ring := self._rings.pop(request_id, None):
            self._free_state_slots.append(ring.state_slot)

    @abstractmethod
    def _draft(self, drafts: list[PartialDraft]) -> tuple[int, int]:
        """Fills the drafts, whose rings are up to date. Returns the number of passes, and of rows in them."""

    def _fill_from_block_ahead(self, draft: PartialDraft) -> bool:
        """Fills the draft from a block that was drafted ahead for it, and returns whether there was one."""
        ring = self._rings.get(draft.request.request_id)
        if not ring or not ring.block_ahead or ring.block_ahead.sequence_length != len(draft.request.tokens):
            return False
        ring.block_ahead.fill(draft)
        return True

    def _first_row_position(self, request: DraftRequest) -> int:
        return len(request.tokens) - self._FIRST_ROW_FROM_END

    def _missing_positions(self, request: DraftRequest) -> range:
        """The positions that the draft's first row attends to, and that the request's ring does not hold yet."""
        first_row = self._first_row_position(request)
        ring = self._rings.get(request.request_id)
        context_end = ring.context_end if ring else 0
        return range(max(context_end, first_row + 1 - self._runner.window), first_row)

    def _assign_rings(self, requests: list[DraftRequest]) -> None:
        """Gives each request a ring if it has none, and marks the rings as recently used and as up to date."""
        # All are taken out first, so that none of them is evicted for another request of this step.
        existing = [self._rings.pop(request.request_id, None) for request in requests]
        for request, ring in zip(requests, existing, strict=True):
            ring = ring or _Ring(self._take_state_slot())
            ring.context_end = len(request.tokens) - 1
            self._rings[request.request_id] = ring

    def _take_state_slot(self) -> int:
        if self._free_state_slots:
            return self._free_state_slots.pop()
        # Preempted requests keep their rings, and so may hold every state slot.
        least_recently_used = next(iter(self._rings))
        return self._rings.pop(least_recently_used).state_slot

    def _fill_rings(self, spans: list[Span]) -> None:
        """Computes the keys and values of `spans`, in batches no larger than the largest CUDA graph."""
        pending = [(request, positions) for request, positions in spans if positions]
        while pending:
            chunks: list[Span] = []
            room = GRAPH_BUCKETS[-1]
            while pending and room:
                request, positions = pending.pop()
                if len(positions) > room:
                    pending.append((request, positions[room:]))
                    positions = positions[:room]
                chunks.append((request, positions))
                room -= len(positions)
            # A chain network pairs the hidden state at each position with the next token. A block network reads none.
            rows = [
                self._rows(request, positions.start, request.tokens[positions.start + 1 : positions.stop + 1])
                for request, positions in chunks
            ]
            slots = [slot for request, positions in chunks for slot in slot_mapping_of(request.pages, positions)]
            self._store_context(rows, slots)

    def _rows(self, request: DraftRequest, start: int, tokens: list[int]) -> DraftRows:
        return DraftRows(self._rings[request.request_id].state_slot, start, tokens)

    def _store_context(self, rows: list[DraftRows], hidden_slots: list[int]) -> None:
        command = DraftCommand(kind="context", rows=rows, hidden_slots=hidden_slots)
        self._broadcast(command)
        self._runner.store_context(command)

    def _run_pass(self, command: DraftCommand, target_samples: Tensor | None = None) -> DraftOutput:
        self._broadcast(command)
        return self._runner.draft(command, target_samples)
