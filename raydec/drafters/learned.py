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
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from raydec.core.sampling import SamplingParams
from raydec.core.scheduling.graph_buckets import GRAPH_BUCKETS
from raydec.core.scheduling.step_plan import Segment, StateUpdate
from raydec.core.speculation.proposal import DraftBudget, DraftRequest, DraftResult, Proposal
from raydec.drafters.draft_sampler import DraftSampler, PartialDraft
from raydec.drafters.ngram import LONG_MATCH_TOKENS, NgramDrafter, ngram_proposal
from raydec.models.batch import ForwardBatch, build_batch
from raydec.models.cache_config import PAGE_SIZE, CacheConfig, pages_for
from raydec.models.learned.head import DraftHead
from raydec.models.learned.networks import DraftNetwork
from raydec.models.learned.spec import LearnedDrafterSpec
from raydec.worker.cuda_graphs import CaptureFunction, GraphRunner
from raydec.worker.hidden_states import read_hidden_states, slot_mapping_of
from raydec.worker.sampler import upload

# A context token needs only its keys and values, so this many cost about as much as one row of a full pass.
_CONTEXT_TOKENS_PER_ROW = 4
# Once a step has this much context to compute, further requests get n-gram drafts and wait for the next step.
_MAX_CONTEXT_TOKENS_PER_STEP = 16384
_WARM_UP_VOCAB_SIZE = 64  # warm-up requests use token ids below this

Rows = tuple[DraftRequest, int, list[int]]  # one request's part of a pass: the request, its first position, its tokens
Span = tuple[DraftRequest, range]  # a request, and a range of its positions


@dataclass
class _Ring:
    """One request's KV cache."""

    state_slot: int
    context_end: int = 0  # the position up to which its keys and values come from the target's hidden states


class LearnedDrafter(ABC):
    """Keeps each request's ring up to date with the target's hidden states. A subclass drafts from it.

    `window` is the widest of the network's sliding windows, in tokens. `capture` records CUDA graphs, on a GPU.
    """

    # The first row of a draft lies this many positions before the end of the sequence.
    _FIRST_ROW_FROM_END: ClassVar[int]

    def __init__(
        self,
        *,
        learned: LearnedDrafterSpec,
        network: DraftNetwork,
        head: DraftHead,
        sampler: DraftSampler,
        cache_config: CacheConfig,
        window: int,
        capture: CaptureFunction | None,
    ) -> None:
        self.hidden_states = torch.empty(0)  # [the target's KV slots, H], once `attach_hidden_states` has set it
        self._learned = learned
        self._head = head
        self._sampler = sampler
        self._window = window
        self._device = network.kernels.device
        self._ngram = NgramDrafter()
        self._ring_pages = cache_config.ring_pages(window)
        self._rings: dict[str, _Ring] = {}  # by request id, least recently used first
        self._free_state_slots = list(reversed(range(cache_config.max_running)))

        caches = [
            layer.attention.new_cache(network.kernels, cache_config, self._ring_pages) for layer in network.layers
        ]
        self._store_context: Callable[..., Any] = partial(network.store_context, caches)
        self._forward: Callable[..., Any] = partial(network.forward, caches)
        if network.kernels.name.startswith("gpu"):
            table_width = 1  # the page tables are placeholders, since only the rings are read
            streams = cache_config.max_running
            self._store_context = GraphRunner(self._store_context, self._device, capture, streams, table_width)
            self._forward = GraphRunner(self._forward, self._device, capture, streams, table_width)

    def warm_up(self, hidden_size: int, max_length: int, max_requests: int) -> None:
        """Compiles the kernels. On a GPU it also captures a graph for each batch size, so that no step stalls."""
        self.hidden_states = torch.zeros(PAGE_SIZE, hidden_size, device=self._device)
        on_gpu = self._device.type == "cuda"
        context_sizes = GRAPH_BUCKETS if on_gpu else [1]
        shapes = [(1, size + self._FIRST_ROW_FROM_END) for size in context_sizes]  # (requests, tokens in each)
        if on_gpu:
            shapes += [(num_requests, 2) for num_requests in range(2, max_requests + 1)]
        for num_requests, length in shapes:
            template = DraftRequest(
                request_id="",
                tokens=random.Random(0).choices(range(_WARM_UP_VOCAB_SIZE), k=min(length, max_length)),
                prompt_length=1,
                sampling=SamplingParams(seed=0),
                choice=0,
                depth=1,
                budget=DraftBudget(),
                pages=[0] * pages_for(length),
            )
            requests = [replace(template, request_id=str(index)) for index in range(num_requests)]
            self.propose(requests, timeout=0.0)
            for request in requests:
                self.release(request.request_id)

    @torch.inference_mode()
    def propose(self, draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
        proposals: list[Proposal] = []
        drafts: list[PartialDraft] = []
        missing_context: list[Span] = []
        num_context_tokens = 0
        num_prefill_tokens = 0  # context beyond what one step of the target can have added
        for request in draft_requests:
            ngram_draft = self._ngram.lookup(request)
            missing = self._missing_positions(request)
            if (
                request.budget
                and len(request.tokens) > 1
                and ngram_draft.match_length < LONG_MATCH_TOKENS
                and num_context_tokens < _MAX_CONTEXT_TOKENS_PER_STEP
                and len(missing) <= request.budget.max_prefill_tokens * _CONTEXT_TOKENS_PER_ROW
            ):
                depth = min(request.depth, self._learned.max_drafts or request.depth)
                drafts.append(PartialDraft(request, request.budget, depth))
                missing_context.append((request, missing))
                num_context_tokens += len(missing)
                num_prefill_tokens += max(len(missing) - depth - 1, 0)
            elif ngram_draft.tokens:
                proposals.append(ngram_proposal(request, ngram_draft))
        if not drafts:
            return DraftResult(proposals)

        self._assign_rings([draft.request for draft in drafts])
        self._fill_rings(missing_context)
        passes, rows = self._draft(drafts)
        proposals += [draft.to_proposal() for draft in drafts]
        return DraftResult(
            proposals,
            num_passes=passes,
            num_rows=rows + num_context_tokens // _CONTEXT_TOKENS_PER_ROW,
            num_prefill_rows=num_prefill_tokens // _CONTEXT_TOKENS_PER_ROW,
        )

    def release(self, request_id: str) -> None:
        self._ngram.release(request_id)
        if ring := self._rings.pop(request_id, None):
            self._free_state_slots.append(ring.state_slot)

    @abstractmethod
    def _draft(self, drafts: list[PartialDraft]) -> tuple[int, int]:
        """Fills the drafts, whose rings are up to date. Returns the number of passes, and of rows in them."""

    def _first_row_position(self, request: DraftRequest) -> int:
        return len(request.tokens) - self._FIRST_ROW_FROM_END

    def _missing_positions(self, request: DraftRequest) -> range:
        """The positions that the draft's first row attends to, and that the request's ring does not hold yet."""
        first_row = self._first_row_position(request)
        ring = self._rings.get(request.request_id)
        context_end = ring.context_end if ring else 0
        return range(max(context_end, first_row + 1 - self._window), first_row)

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
                (request, positions.start, request.tokens[positions.start + 1 : positions.stop + 1])
                for request, positions in chunks
            ]
            self._store_context(self._build_batch(rows), self._read_hidden_states(chunks))

    def _build_batch(self, rows: list[Rows]) -> ForwardBatch:
        segments = []
        for request, start, tokens in rows:
            state_slot = self._rings[request.request_id].state_slot
            state = StateUpdate(state_slot, num_committed=0, commit_until=0, fresh=False)
            segments.append(Segment(request.request_id, tokens, start, pages=[0], num_sampled=0, state=state))
        recurrent = False
        return build_batch(segments, self._ring_pages, recurrent)

    def _read_hidden_states(self, spans: list[Span]) -> Tensor:
        """Returns the target's stored hidden states at the positions of `spans`, as [total positions, H]."""
        slots = [slot for request, positions in spans for slot in slot_mapping_of(request.pages, positions)]
        return read_hidden_states(self.hidden_states, slots, self._device)

    def _select_rows(self, tensor: Tensor, rows: list[int]) -> Tensor:
        return tensor.index_select(0, upload(torch.tensor(rows), self._device))
