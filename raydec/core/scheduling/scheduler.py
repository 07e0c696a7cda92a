"""Decides which tokens each step computes, with continuous batching and chunked prefill."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from raydec.core.request import EngineRequest, RequestUpdate, SpeculationStats
from raydec.core.scheduling.admission import AdmissionQueue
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
from raydec.core.scheduling.step_sizer import PrefillBudget, StepSizer
from raydec.core.scheduling.waiting_queue import MAX_TURNS_OVERTAKEN
from raydec.core.speculation.depth_reason import DepthReason
from raydec.core.speculation.proposal import Proposal

_PREFILL_RESERVED_FRACTION = 0.5  # of the token budget that the decodes leave
# A sequence that a more urgent one has preempted generates this many tokens before that can happen again.
PROTECTED_OUTPUT_TOKENS = 32


class Scheduler:
    """Spends one token budget per step: first on decodes, then on prefill chunks and drafts.

    Drafts get at most half of what the decodes leave while prefill wants it, and only the pages that admission leaves.
    With a `sizer`, the chunks must fit a time too. The most urgent prompt is prefilled first, and then the shortest.

    `schedule` plans a step and `commit` applies its result. With pipeline parallelism, one plan per stage may be in
    flight between the two. When pages run out, the running sequence that sorts last is preempted, to be recomputed.
    """

    def __init__(
        self,
        pool: PagePool,
        max_batch_tokens: int,
        max_running: int,
        num_stages: int = 1,
        sizer: StepSizer | None = None,
    ) -> None:
        self.pool = pool
        self.sizer = sizer
        self.num_stages = num_stages
        self.max_batch_tokens = max_batch_tokens
        self.max_running = min(max_running, max_batch_tokens)  # so that all decodes fit in one step
        self.running: dict[str, Sequence] = {}
        self._queue = AdmissionQueue(pool)
        self.waiting = self._queue.sequences
        self.paused: set[str] = set()  # ids of sequences that must not decode yet; the engine sets this
        self.num_preemptions = 0
        # Called with a running sequence that has finished or been cancelled, while it still has its pages.
        self.on_end: Callable[[Sequence], None] = lambda sequence: None
        self._num_steps_overtaken = 0  # in a row, in which the oldest prompt was not the first to be prefilled
        self._arrival_counter = itertools.count()

    def add(self, request: EngineRequest) -> None:
        sequence = Sequence(request, next(self._arrival_counter))
        if request.id in self.running or request.id in self.waiting:
            raise ValueError(f"request {request.id} has already been added")
        if sequence.num_remaining < 1 or sequence.max_length > self.pool.num_pages * self.pool.page_size:
            raise ValueError(f"request {request.id} is already complete, or could never fit in the KV cache")
        self._queue.add(sequence)

    def cancel(self, request_id: str) -> None:
        """Aborts a request. An unknown id is ignored, since the request may have just finished."""
        if sequence := self.waiting.get(request_id):
            self._queue.cancel(sequence)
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
        return self._queue.num_tokens + sum(len(sequence.tokens) - sequence.num_computed for sequence in prefilling)

    def next_prefill_tokens(self) -> int:
        """Estimates how many prefill tokens the next plan will hold."""
        num_tokens = self.pending_prefill_tokens()
        num_free_tokens = self.pool.num_free * self.pool.page_size
        first = self._queue.first()
        out_of_pages = first and len(first.tokens) > num_free_tokens
        if out_of_pages or len(self.running) >= self.max_running:
            num_tokens -= self._queue.num_tokens  # no waiting sequence can be admitted
        return min(num_tokens, self.max_batch_tokens)

    def has_backlog(self, decodes: list[Sequence], num_prefill_tokens: int) -> bool:
        """Returns whether this many prefill tokens are more than a step with these decodes can hold."""
        if num_prefill_tokens + len(decodes) > self.max_batch_tokens:
            return True
        time_budget = self._time_budget(decodes) if num_prefill_tokens else None
        return time_budget is not None and time_budget.take(0, num_prefill_tokens, True) < num_prefill_tokens

    def schedule(self, drafts: Mapping[str, Proposal]) -> StepPlan:
        """Plans the next step. `drafts` has the proposals to verify, by request id, each within its `draft_limit`."""
        plan = StepPlan(segments=[], sampling_inputs=[])
        preemptions_before = self.num_preemptions
        decodes = []
        for sequence in sorted(self.next_decodes()):
            if self._reserve_next_token_or_preempt(sequence):
                decodes.append(sequence)
        # A step that had to preempt is short of pages, so admitting a sequence would only cause another preemption.
        if self.waiting and self.num_preemptions == preemptions_before:
            self._admit()
            self._preempt_for_most_urgent()
            decodes = [sequence for sequence in decodes if sequence.is_decoding]
        token_budget = self.max_batch_tokens - len(decodes)
        num_drafts = sum(len(drafts[sequence.id].tokens) for sequence in decodes if sequence.id in drafts)
        prefill_budget = max(token_budget - num_drafts, math.ceil(token_budget * _PREFILL_RESERVED_FRACTION))
        chunks = self._choose_prefill_chunks(
            decodes, prefill_budget, may_admit=self.num_preemptions == preemptions_before
        )
        token_budget -= sum(end - sequence.num_computed for sequence, end in chunks)
        self._schedule_decodes(plan, decodes, drafts, token_budget)
        for sequence, end in chunks:
            self._add_segment(plan, sequence, end, proposal=None)
        if plan.segments and (host_copies := self.pool.take_host_copies()):
            plan.segments[0] = replace(plan.segments[0], host_copies=host_copies)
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
            self._queue.release_followers(sequence)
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

    def _time_budget(self, decodes: list[Sequence]) -> PrefillBudget | None:
        if self.sizer is None:
            return None
        return self.sizer.budget(decodes, has_streams=any(each.is_decoding for each in self.running.values()))

    def _choose_prefill_chunks(
        self, decodes: list[Sequence], token_budget: int, may_admit: bool
    ) -> list[tuple[Sequence, int]]:
        """Returns (sequence, end position) pairs that fill the budgets of tokens and of time."""
        prefilling = [each for each in self.running.values() if not each.is_decoding and not each.in_flight]
        if not prefilling or not token_budget:
            return []
        self._sort_for_prefill(prefilling)
        time_budget = self._time_budget(decodes)
        chunks = []
        while token_budget and prefilling:
            sequence = prefilling.pop(0)
            start = sequence.num_computed
            end = self.pool.prefill_chunk_end(sequence.page_table, min(start + token_budget, len(sequence.tokens)))
            if time_budget:
                end = start + time_budget.take(start, end - start, ends_prompt=end == len(sequence.tokens))
            if end == start:
                break
            chunks.append((sequence, end))
            token_budget -= end - start
            self.pool.cache_scheduled_pages(sequence.page_table, sequence.tokens, end)
            if self._queue.release_followers(sequence) and may_admit:
                prefilling = sorted(prefilling + self._admit(), key=self._queue.prefill_urgency)
        return chunks

    def _sort_for_prefill(self, prefilling: list[Sequence]) -> None:
        """Puts the oldest prompt first in one step of every few, so that a stream of short ones can't starve it."""
        oldest = min(prefilling, key=lambda sequence: sequence.arrival_order)
        prefilling.sort(key=self._queue.prefill_urgency)
        if self._num_steps_overtaken >= MAX_TURNS_OVERTAKEN:
            prefilling.remove(oldest)
            prefilling.insert(0, oldest)
        self._num_steps_overtaken = 0 if prefilling[0] is oldest else self._num_steps_overtaken + 1

    def _admit(self) -> list[Sequence]:
        """Starts waiting sequences in order, while there is room for all of the next one's tokens, and returns them."""
        admitted = []
        while len(self.running) < self.max_running and (sequence := self._queue.first()):
            if self._queue.follow_a_leader(sequence, self.running.values()):
                continue
            if not self._start(sequence):
                break
            admitted.append(sequence)
        return admitted

    def _preempt_for_most_urgent(self) -> None:
        """Makes room for the most urgent waiting sequence, by preempting those of a higher priority value."""
        sequence = self._queue.most_urgent()
        if sequence is None:
            return
        victims = sorted(
            each
            for each in self.running.values()
            if each.request.priority > sequence.request.priority
            and not each.in_flight
            and len(each.tokens) >= each.protected_length
        )
        num_pages = self.pool.num_free + sum(len(each.page_table.pages) for each in victims)
        if not victims or num_pages * self.pool.page_size < len(sequence.tokens):
            return
        if self._queue.follow_a_leader(sequence, self.running.values()):
            return
        while victims:
            victim = victims.pop()
            victim.protected_length = len(victim.tokens) + PROTECTED_OUTPUT_TOKENS
            self._preempt(victim)
            if self._start(sequence):
                return

    def _start(self, sequence: Sequence) -> bool:
        """Gives a waiting sequence its pages. Returns False if there are too few."""
        use_prefix_cache = not sequence.needs_prompt_logprobs  # a cached token has no logits
        num_cached = self.pool.allocate(sequence.page_table, sequence.tokens, use_prefix_cache)
        if num_cached is None:
            return False
        sequence.num_computed = num_cached
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(num_cached, len(sequence.request.prompt))
        self._queue.start(sequence)
        self.running[sequence.id] = sequence
        return True

    def _remove(self, sequence: Sequence) -> None:
        del self.running[sequence.id]
        self._queue.release_followers(sequence, is_leaving=True)
        self.pool.release(sequence.page_table)

    def _preempt(self, sequence: Sequence) -> None:
        self._remove(sequence)
        sequence.num_computed = 0
        sequence.is_decoding = False
        self._queue.add(sequence)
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
            num_top = max(request.sampling.logprobs or 0, request.sampling.prompt_logprobs or 0)
            plan.prompt_logprobs_inputs.append(PromptLogprobsInput(next_prompt_tokens, num_top))
        if num_sampled:
            sampling_input = SamplingInput(
                sampling=request.sampling,
                choice=request.choice,
                prompt_length=len(request.prompt),
                position=end,
                history=list(sequence.tokens) if request.sampling.needs_history else [],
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
