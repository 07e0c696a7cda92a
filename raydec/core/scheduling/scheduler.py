"""Decides which tokens each step computes, with continuous batching and chunked prefill."""

import heapq
import itertools
import math
from collections.abc import Callable, Mapping

from raydec.core.request import EngineRequest, RequestUpdate, SpeculationStats
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.sequence import Sequence
from raydec.core.scheduling.step_plan import (
    PromptLogprobsInput,
    SamplerOutput,
    SamplingInput,
    Segment,
    StepPlan,
    StepResult,
)
from raydec.core.speculation.depth_reason import DepthReason
from raydec.core.speculation.proposal import Proposal

_PREFILL_RESERVED_FRACTION = 0.5  # of the token budget that the decodes leave


class Scheduler:
    """Spends one token budget per step: first on decodes, then on prefill chunks and drafts.

    Drafts get at most half of what the decodes leave while prefill wants it, and only the pages that admission leaves.

    `schedule` plans a step and `commit` applies its result. With pipeline parallelism, one plan per stage may be in
    flight between the two. When pages run out, the running sequence that sorts last is preempted, to be recomputed.
    """

    def __init__(self, pool: PagePool, max_batch_tokens: int, max_running: int, num_stages: int = 1) -> None:
        self.pool = pool
        self.num_stages = num_stages
        self.max_batch_tokens = max_batch_tokens
        self.max_running = min(max_running, max_batch_tokens)  # so that all decodes fit in one step
        self.running: dict[str, Sequence] = {}
        self.waiting: dict[str, Sequence] = {}
        self.paused: set[str] = set()  # ids of sequences that must not decode yet; the engine sets this
        self.num_preemptions = 0
        # Called with a running sequence that has finished or been cancelled, while it still has its pages.
        self.on_end: Callable[[Sequence], None] = lambda sequence: None
        self._waiting_heap: list[Sequence] = []  # the waiting sequences, and cancelled ones that are dropped lazily
        self._num_waiting_tokens = 0
        self._arrival_counter = itertools.count()

    def add(self, request: EngineRequest) -> None:
        sequence = Sequence(request, next(self._arrival_counter))
        if request.id in self.running or request.id in self.waiting:
            raise ValueError(f"request {request.id} has already been added")
        if sequence.num_remaining < 1 or sequence.max_length > self.pool.num_pages * self.pool.page_size:
            raise ValueError(f"request {request.id} is already complete, or could never fit in the KV cache")
        self._enqueue(sequence)

    def cancel(self, request_id: str) -> None:
        """Aborts a request. An unknown id is ignored, since the request may have just finished."""
        if sequence := self.waiting.pop(request_id, None):
            sequence.cancelled = True
            self._num_waiting_tokens -= len(sequence.tokens)
            if len(self._waiting_heap) > 2 * len(self.waiting):  # most of the heap is cancelled, so rebuild it
                self._waiting_heap = sorted(self.waiting.values())
        elif sequence := self.running.get(request_id):
            sequence.cancelled = True
            if not sequence.in_flight:  # otherwise a rank is still writing its pages, and `commit` removes it
                self.on_end(sequence)
                self._remove(sequence)

    def next_decodes(self) -> list[Sequence]:
        """Returns the sequences that the next plan will decode, which are the ones to draft for.

        With pipeline parallelism this is one stage's share of them, so that every stage has a batch to work on.
        """
        decoding = [sequence for sequence in self.running.values() if sequence.is_decoding]
        ready = [sequence for sequence in decoding if not sequence.in_flight and sequence.id not in self.paused]
        return ready[: math.ceil(len(decoding) / self.num_stages)]

    def pending_prefill_tokens(self) -> int:
        """Returns how many tokens are still to be prefilled, over both running and waiting sequences."""
        prefilling = (sequence for sequence in self.running.values() if not sequence.is_decoding)
        return self._num_waiting_tokens + sum(len(sequence.tokens) - sequence.num_computed for sequence in prefilling)

    def next_prefill_tokens(self) -> int:
        """Estimates how many prefill tokens the next plan will hold."""
        num_tokens = self.pending_prefill_tokens()
        num_free_tokens = self.pool.num_free * self.pool.page_size
        out_of_pages = self._waiting_heap and len(self._waiting_heap[0].tokens) > num_free_tokens
        if out_of_pages or len(self.running) >= self.max_running:
            num_tokens -= self._num_waiting_tokens  # no waiting sequence can be admitted
        return min(num_tokens, self.max_batch_tokens)

    def schedule(self, drafts: Mapping[str, Proposal]) -> StepPlan:
        """Plans the next step. `drafts` has the proposals to verify, by request id, each within its `draft_limit`."""
        plan = StepPlan(segments=[], sampling_inputs=[])
        preemptions_before = self.num_preemptions
        decodes = []
        for sequence in sorted(self.next_decodes()):
            if self._reserve_next_token_or_preempt(sequence):
                decodes.append(sequence)
        token_budget = self.max_batch_tokens - len(decodes)
        num_drafts = sum(len(drafts[sequence.id].tokens) for sequence in decodes if sequence.id in drafts)
        prefill_budget = max(token_budget - num_drafts, math.ceil(token_budget * _PREFILL_RESERVED_FRACTION))
        # A step that had to preempt is short of pages, so admitting a sequence would only cause another preemption.
        chunks = self._choose_prefill_chunks(prefill_budget, may_admit=self.num_preemptions == preemptions_before)
        token_budget -= sum(end - sequence.num_computed for sequence, end in chunks)
        self._schedule_decodes(plan, decodes, drafts, token_budget)
        for sequence, end in chunks:
            self._add_segment(plan, sequence, end, proposal=None)
        return plan

    def commit(
        self, plan: StepPlan, result: StepResult, depth_reasons: Mapping[str, DepthReason] = {}
    ) -> list[RequestUpdate]:
        """Applies a step's result, as vLLM's `update_from_output` does. Returns an update per sequence that grew."""
        updates = []
        samples = zip(plan.sampling_inputs, result.sampler_outputs, strict=True)
        prompt_logprobs = iter(result.prompt_logprobs)
        for segment in plan.segments:
            sequence = self.running[segment.request_id]
            sequence.in_flight = False
            if segment.num_prompt_logprobs:
                # This overwrites instead of appending, because a preempted prefill starts again from the beginning.
                sequence.prompt_logprobs[segment.start :] = next(prompt_logprobs)

            sample = next(samples) if segment.num_sampled else None
            finished = sequence.cancelled
            if sample is None or sequence.cancelled:
                sequence.num_computed = min(segment.start + len(segment.tokens), len(sequence.tokens))
            else:
                update = self._append_output(sequence, *sample, depth_reasons.get(sequence.id))
                updates.append(update)
                finished = update.finish_reason is not None

            self.pool.cache_full_pages(sequence.page_table, sequence.tokens, sequence.num_computed)
            if finished:
                self.on_end(sequence)
                self._remove(sequence)
            else:
                self.pool.shrink(sequence.page_table, len(sequence.tokens))  # frees the pages of rejected drafts
        return updates

    def _schedule_decodes(
        self, plan: StepPlan, decodes: list[Sequence], drafts: Mapping[str, Proposal], draft_budget: int
    ) -> None:
        """Adds each decode to the plan, with as many of its drafts as fit."""
        for sequence in decodes:
            proposal = drafts.get(sequence.id)
            if proposal:
                proposal = self._reserve_drafts(sequence, proposal, draft_budget)
            if proposal:
                draft_budget -= len(proposal.tokens)
            self._add_segment(plan, sequence, sequence.num_computed + 1, proposal)

    def _choose_prefill_chunks(self, token_budget: int, may_admit: bool) -> list[tuple[Sequence, int]]:
        """Returns (sequence, end position) pairs that fill the budget: running sequences, then newly admitted ones."""
        prefilling = sorted(each for each in self.running.values() if not each.is_decoding and not each.in_flight)
        chunks = []
        while token_budget and (prefilling or may_admit):
            sequence = prefilling.pop(0) if prefilling else self._admit()
            if sequence is None:
                break
            end = min(sequence.num_computed + token_budget, len(sequence.tokens))
            end = self.pool.prefill_chunk_end(sequence.page_table, end)
            chunks.append((sequence, end))
            token_budget -= end - sequence.num_computed
        return chunks

    def _enqueue(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence
        self._num_waiting_tokens += len(sequence.tokens)
        heapq.heappush(self._waiting_heap, sequence)

    def _admit(self) -> Sequence | None:
        """Starts the first waiting sequence, if there is room for all of its tokens."""
        while self._waiting_heap and self._waiting_heap[0].cancelled:
            heapq.heappop(self._waiting_heap)
        if not self._waiting_heap or len(self.running) >= self.max_running:
            return None
        sequence = self._waiting_heap[0]
        use_prefix_cache = not sequence.needs_prompt_logprobs  # a cached token has no logits
        num_cached = self.pool.allocate(sequence.page_table, sequence.tokens, use_prefix_cache)
        if num_cached is None:
            return None
        heapq.heappop(self._waiting_heap)
        self.running[sequence.id] = self.waiting.pop(sequence.id)
        self._num_waiting_tokens -= len(sequence.tokens)
        sequence.num_computed = num_cached
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(num_cached, len(sequence.request.prompt))
        return sequence

    def _remove(self, sequence: Sequence) -> None:
        del self.running[sequence.id]
        self.pool.release(sequence.page_table)

    def _preempt(self, sequence: Sequence) -> None:
        self._remove(sequence)
        sequence.num_computed = 0
        sequence.is_decoding = False
        self._enqueue(sequence)
        self.num_preemptions += 1

    def _reserve_next_token_or_preempt(self, sequence: Sequence) -> bool:
        """Preempts until a decode's token fits in the cache. Returns False if the sequence itself was preempted."""
        while sequence.id in self.running:
            if self.pool.grow(sequence.page_table, len(sequence.tokens)):
                return True
            self._preempt(max(other for other in self.running.values() if not other.in_flight))
        return False

    def _reserve_drafts(self, sequence: Sequence, proposal: Proposal, token_budget: int) -> Proposal | None:
        """Takes pages for the drafts that fit the budget and the free pages, and returns them. It never preempts."""
        length = len(sequence.tokens)
        if proposal.sequence_length != length:  # it was drafted for an earlier step
            return None
        depth = min(len(proposal.tokens), token_budget, self.pool.max_length(sequence.page_table) - length)
        if depth == 0:
            return None
        self.pool.grow(sequence.page_table, length + depth)
        return proposal.truncated(depth)

    def _add_segment(self, plan: StepPlan, sequence: Sequence, end: int, proposal: Proposal | None) -> None:
        """Adds the sequence's uncomputed tokens before position `end` to the plan, followed by any drafts."""
        request = sequence.request
        start = sequence.num_computed
        drafts = proposal.tokens if proposal else []
        num_sampled = len(drafts) + 1 if end == len(sequence.tokens) else 0
        next_prompt_tokens = request.prompt[start + 1 : end + 1] if sequence.needs_prompt_logprobs else []
        first_page, new_pages = self.pool.take_unsent_pages(sequence.page_table)
        segment = Segment(
            request_id=sequence.id,
            tokens=sequence.tokens[start:end] + drafts,
            start=start,
            pages=new_pages,
            num_sampled=num_sampled,
            state=self.pool.plan_state_update(sequence.page_table, end),
            num_prompt_logprobs=len(next_prompt_tokens),
            table_id=sequence.page_table.table_id,
            first_page=first_page,
        )
        plan.segments.append(segment)
        if next_prompt_tokens:
            plan.prompt_logprobs_inputs.append(PromptLogprobsInput(next_prompt_tokens, request.sampling.logprobs or 0))
        if num_sampled:
            sampling_input = SamplingInput(
                sampling=request.sampling,
                choice=request.choice,
                prompt_length=len(request.prompt),
                position=end,
                history=list(sequence.tokens) if request.sampling.penalized else [],
                drafts=drafts,
                draft_probabilities=proposal.probabilities if proposal else None,
            )
            plan.sampling_inputs.append(sampling_input)
        sequence.in_flight = True

    def _append_output(
        self, sequence: Sequence, sampling_input: SamplingInput, output: SamplerOutput, depth_reason: DepthReason | None
    ) -> RequestUpdate:
        """Appends a step's tokens to the sequence, up to the first one that finishes it."""
        num_kept = 0
        finish_reason = None
        for token in output.tokens:
            sequence.tokens.append(token)
            num_kept += 1
            if token in sampling_input.sampling.stop_token_ids:
                finish_reason = "stop"
                break
            if sequence.num_remaining == 0:
                finish_reason = "length"
                break
        sequence.num_computed = len(sequence.tokens) - 1  # the newest token is the next step's input
        sequence.is_decoding = True

        is_first_token = sampling_input.position == sampling_input.prompt_length
        update = RequestUpdate(
            request_id=sequence.id,
            tokens=output.tokens[:num_kept],
            logprobs=output.logprobs[:num_kept],
            speculation=SpeculationStats(
                steps=0 if is_first_token else 1, drafted=len(sampling_input.drafts), accepted=num_kept - 1
            ),
            cached_tokens=sequence.cached_tokens or 0,
            finish_reason=finish_reason,
            prompt_logprobs=sequence.prompt_logprobs,
            depth_reason=depth_reason,
        )
        sequence.prompt_logprobs = []
        return update
