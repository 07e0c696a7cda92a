"""Spends one token budget a step on decodes, drafts and prefill chunks."""

import heapq
import itertools
from collections.abc import Mapping

from raydec.core.request import EngineRequest, RequestUpdate, Speculation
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
from raydec.core.speculation.proposal import Proposal


class Scheduler:
    def __init__(self, pool: PagePool, max_batch_tokens: int, max_running: int, stages: int = 1) -> None:
        self.pool, self.stages = pool, stages
        self.max_batch_tokens = max_batch_tokens
        self.max_running = min(max_running, max_batch_tokens)  # so that every decode fits every step
        self.running: dict[str, Sequence] = {}
        self.waiting: dict[str, Sequence] = {}
        self.preemptions = 0
        self.paused: set[str] = set()  # decodes that sit out the next plan
        self._queue: list[Sequence] = []  # a heap of `waiting`, and of cancelled ones not yet dropped
        self._waiting_tokens = 0
        self._arrivals = itertools.count()

    def add(self, request: EngineRequest) -> None:
        sequence = Sequence(request, next(self._arrivals))
        if request.id in self.running or request.id in self.waiting:
            raise ValueError(f"request {request.id} is already here")
        if sequence.remaining < 1 or sequence.max_length > self.pool.num_pages * self.pool.page_size:
            raise ValueError(f"request {request.id} is already complete, or could never fit the cache")
        self._enqueue(sequence)

    def cancel(self, request_id: str) -> None:
        if sequence := self.waiting.pop(request_id, None):
            sequence.cancelled = True
            self._waiting_tokens -= len(sequence.tokens)
            if len(self._queue) > 2 * len(self.waiting):
                self._queue = sorted(self.waiting.values())
        elif sequence := self.running.get(request_id):
            sequence.cancelled = True
            if not sequence.in_flight:  # otherwise a rank is still writing its pages
                self._remove(sequence)

    def decoding(self) -> list[Sequence]:
        """The sequences that the next plan can verify drafts for: a share, so that every stage has a batch."""
        decoding = [sequence for sequence in self.running.values() if sequence.decoding]
        free = [sequence for sequence in decoding if not sequence.in_flight and sequence.id not in self.paused]
        return free[: -(-len(decoding) // self.stages)]

    def pending_prefill_tokens(self) -> int:
        """Prompt tokens yet to be read, the queue's too."""
        unread = (len(s.tokens) - s.num_computed for s in self.running.values() if not s.decoding)
        return self._waiting_tokens + sum(unread)

    def next_prefill_tokens(self) -> int:
        """About how many prompt tokens the next plan will hold."""
        blocked = len(self.running) >= self.max_running or (
            self._queue and len(self._queue[0].tokens) > self.pool.num_free * self.pool.page_size
        )
        return min(self.pending_prefill_tokens() - (self._waiting_tokens if blocked else 0), self.max_batch_tokens)

    def schedule(self, drafts: Mapping[str, Proposal]) -> StepPlan:
        plan, preemptions = StepPlan([], []), self.preemptions
        decodes = [sequence for sequence in sorted(self.decoding()) if self._make_room(sequence)]
        budget = self.max_batch_tokens - len(decodes)
        draft_budget = budget // 2 if self.pending_prefill_tokens() else budget
        for sequence in decodes:
            proposal = drafts.get(sequence.id)
            depth = self._reserve_drafts(sequence, proposal, draft_budget) if proposal else 0
            self._append(plan, sequence, 1, proposal.truncated(depth) if proposal and depth else None)
            budget, draft_budget = budget - depth, draft_budget - depth
        prefills = sorted(s for s in self.running.values() if not s.decoding and not s.in_flight)
        while budget and (prefills or self.preemptions == preemptions):
            if (chosen := prefills.pop(0) if prefills else self._admit()) is None:
                break
            count = (
                self.pool.chunk_end(chosen.page_table, min(chosen.num_computed + budget, len(chosen.tokens)))
                - chosen.num_computed
            )
            self._append(plan, chosen, count, None)
            budget -= count
        return plan

    def commit(self, plan: StepPlan, result: StepResult) -> list[RequestUpdate]:
        updates, verdicts = [], zip(plan.sampling_inputs, result.sampler_outputs, strict=True)
        scores = iter(result.prompt_logprobs)
        for segment in plan.segments:
            sequence = self.running[segment.request_id]
            sequence.in_flight = False
            verdict = next(verdicts) if segment.num_sampled else None
            if segment.num_prompt_logprobs:
                sequence.prompt_logprobs[segment.start :] = next(scores)  # it starts again after a preemption
            update = None
            if verdict is None or sequence.cancelled:
                sequence.num_computed = min(segment.start + len(segment.tokens), len(sequence.tokens))
            else:
                updates.append(update := self._extend(sequence, *verdict))
            self.pool.cache_full_pages(sequence.page_table, sequence.tokens, sequence.num_computed)
            if sequence.cancelled or (update and update.finish_reason):
                self._remove(sequence)
            else:
                self.pool.shrink(sequence.page_table, len(sequence.tokens))  # what rejected drafts held
        return updates

    def _enqueue(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence
        self._waiting_tokens += len(sequence.tokens)
        heapq.heappush(self._queue, sequence)

    def _admit(self) -> Sequence | None:
        while self._queue and self._queue[0].cancelled:
            heapq.heappop(self._queue)
        if not self._queue or len(self.running) >= self.max_running:
            return None
        sequence = self._queue[0]
        if (cached := self.pool.allocate(sequence.page_table, sequence.tokens, reuse=not sequence.scoring)) is None:
            return None
        heapq.heappop(self._queue)
        self.running[sequence.id] = self.waiting.pop(sequence.id)
        self._waiting_tokens -= len(sequence.tokens)
        sequence.num_computed = cached
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(cached, len(sequence.request.prompt))
        return sequence

    def _remove(self, sequence: Sequence) -> None:
        del self.running[sequence.id]
        self.pool.release(sequence.page_table)

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempts from the back of the line until the next token fits, or `sequence` itself has gone."""
        while sequence.id in self.running:
            if self.pool.grow(sequence.page_table, len(sequence.tokens)):
                return True
            victim = max(other for other in self.running.values() if not other.in_flight)
            self._remove(victim)
            victim.num_computed, victim.decoding = 0, False
            self._enqueue(victim)
            self.preemptions += 1
        return False

    def _reserve_drafts(self, sequence: Sequence, proposal: Proposal, budget: int) -> int:
        """Drafts get only spare pages: nobody is preempted for a guess."""
        length = len(sequence.tokens)
        if proposal.sequence_length != length:
            return 0
        depth = min(
            len(proposal.tokens), sequence.draft_limit, budget, self.pool.max_length(sequence.page_table) - length
        )
        self.pool.grow(sequence.page_table, length + depth)
        return depth

    def _append(self, plan: StepPlan, sequence: Sequence, count: int, proposal: Proposal | None) -> None:
        request, end = sequence.request, sequence.num_computed + count
        drafts = proposal.tokens if proposal else []
        sampled = len(drafts) + 1 if end == len(sequence.tokens) else 0
        tokens = sequence.tokens[sequence.num_computed : end] + drafts
        pages, state = list(sequence.page_table.pages), self.pool.plan_state_update(sequence.page_table, end)
        scored = request.prompt[sequence.num_computed + 1 : end + 1] if sequence.scoring else []
        plan.segments.append(Segment(sequence.id, tokens, sequence.num_computed, pages, sampled, state, 0, len(scored)))
        if scored:
            plan.prompt_logprobs_inputs.append(PromptLogprobsInput(scored, request.sampling.logprobs or 0))
        if sampled:
            history = list(sequence.tokens) if request.sampling.penalized else []
            probabilities = proposal.probabilities if proposal else None
            plan.sampling_inputs.append(
                SamplingInput(
                    request.sampling, request.choice, len(request.prompt), end, history, drafts, probabilities
                )
            )
        sequence.in_flight = True

    def _extend(self, sequence: Sequence, sampling_input: SamplingInput, outcome: SamplerOutput) -> RequestUpdate:
        kept, reason = 0, None
        while kept < len(outcome.tokens) and reason is None:
            sequence.tokens.append(outcome.tokens[kept])
            kept += 1
            if sequence.tokens[-1] in sampling_input.sampling.stop_token_ids:
                reason = "stop"
            elif sequence.remaining == 0:
                reason = "length"
        sequence.num_computed = len(sequence.tokens) - 1
        sequence.decoding = True
        counts = Speculation(
            int(sampling_input.position > sampling_input.prompt_length), len(sampling_input.drafts), kept - 1
        )
        scores, sequence.prompt_logprobs, cached = sequence.prompt_logprobs, [], sequence.cached_tokens or 0
        return RequestUpdate(
            sequence.id, outcome.tokens[:kept], outcome.logprobs[:kept], counts, cached, reason, scores
        )
