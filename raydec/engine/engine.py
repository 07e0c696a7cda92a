"""The step loop. A step proposes drafts, gates them, schedules a batch and executes it, then commits and observes."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

from raydec.core.request import EngineRequest, RequestUpdate
from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.scheduling.sequence import Sequence
from raydec.core.scheduling.step_plan import DraftAheadCost, StepPlan, StepRecord, StepResult
from raydec.core.speculation.answer_index import AnswerIndex
from raydec.core.speculation.depth_reason import DepthReason
from raydec.core.speculation.drafter_health import DrafterHealth
from raydec.core.speculation.gate import DraftPlan, Gate
from raydec.core.speculation.loaded_drafter import LoadedDrafter
from raydec.core.speculation.proposal import Drafter, DraftResult, Proposal
from raydec.engine.depth_reasons import depth_reasons
from raydec.engine.protocols import Executor
from raydec.engine.request_drafts import RequestDrafts
from raydec.engine.structured_output import StructuredOutputManager

_IDLE_GRAMMAR_WAIT_SECONDS = 0.004


class _TimedDrafts(NamedTuple):
    """A step's proposals, with the clock's readings around the call to the drafter."""

    result: DraftResult
    start_time: float
    end_time: float


class _InFlightStep(NamedTuple):
    """A step that has been submitted to the executor, and not yet collected."""

    decoding: list[Sequence]
    drafts: _TimedDrafts
    plan: StepPlan
    paused: bool  # the gate made it a plain step
    depth_reasons: dict[str, DepthReason]  # by request id


class Engine:
    """Generates tokens for a changing set of requests, one step at a time. vLLM's counterpart is `EngineCore`.

    A step has two halves, `launch` and `collect`, so that the caller can do other work while the forward pass runs.
    Only one thread may use an engine. `raydec.core.speculation` explains how a step's draft depths are decided.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        gate: Gate,
        drafter: Drafter | None,
        clock: Callable[[], float] = perf_counter,
        health: DrafterHealth | None = None,
        structured_output: StructuredOutputManager | None = None,
        answers: AnswerIndex | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self.gate = gate
        self.drafter = drafter
        self.health = health
        self.loaded_drafters: Mapping[str, LoadedDrafter] = {}  # by name
        self.structured_output = structured_output or StructuredOutputManager(None)
        self.last_step: StepRecord | None = None  # what the last `collect` finished; None if nothing was in flight
        self._request_drafts = RequestDrafts(self.structured_output.forced_tokens, answers)
        self._clock = clock
        self._last_commit_time = clock()
        self._in_flight: deque[_InFlightStep] = deque()
        self._draft_ahead: DraftAheadCost | None = None  # from the last step, to be charged to the next one's drafts
        self._learning_seconds = 0.0  # spent on the last step that drafted, and charged to the next one's drafts
        self._drafter_may_be_busy = False  # its last answer was late
        self._num_plain_launches = 0  # consecutive steps with no drafts, and no drafter at work
        self._grammar_failures: list[RequestUpdate] = []  # found by `launch`, and returned by the next `collect`

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished."""
        return bool(self.scheduler.running or self.scheduler.waiting or self.structured_output.waiting)

    def add(self, request: EngineRequest) -> None:
        """Queues a request. One with a grammar reaches the scheduler only when its first mask is ready."""
        if request.grammar:
            self.structured_output.add(request)
        else:
            self.scheduler.add(request)

    def cancel(self, request_id: str) -> None:
        """Aborts a request, with no final update. An unknown id is ignored."""
        self.scheduler.cancel(request_id)
        self._release(request_id)

    def set_drafters(self, drafters: Mapping[str, LoadedDrafter]) -> None:
        """Says what `drafter` now serves under each name. It may be called at any point of a step."""
        for name in {*drafters, *self.loaded_drafters}:
            if drafters.get(name) == self.loaded_drafters.get(name):
                continue
            loaded = drafters.get(name, LoadedDrafter())
            self.gate.replace_drafter(name, loaded.cost)
            if self.health:
                self.health.replace_drafter(name, loaded.trained_acceptance)
                if not loaded.suits_target:
                    self.health.report_target_mismatch(name)
        self.loaded_drafters = drafters

    def step(self) -> list[RequestUpdate]:
        """Runs one whole step, for callers that have nothing to do while the forward pass runs."""
        self.launch()
        return self.collect()

    def launch(self) -> None:
        """Proposes, gates, schedules and submits batches, until every pipeline stage has one or no work is left."""
        self._poll_grammars()
        while len(self._in_flight) < self.scheduler.num_stages:
            decoding = self.scheduler.next_decodes()
            num_prefill_tokens = self.scheduler.next_prefill_tokens()
            backlog = self.scheduler.has_backlog(decoding, num_prefill_tokens)
            draft_plan, drafts = self._propose(decoding, backlog)
            selected = self._select(decoding, draft_plan, drafts.result, num_prefill_tokens)
            plan = self.scheduler.schedule(self.structured_output.trim_drafts(selected))
            self.structured_output.attach_masks(plan)
            if not drafts.result.answered:
                self._release_preempted_from_drafter(decoding)
            if not plan.segments:
                break
            self.executor.submit(plan)
            reasons = depth_reasons(decoding, draft_plan, drafts.result, selected, plan)
            self._in_flight.append(_InFlightStep(decoding, drafts, plan, bool(draft_plan.pause), reasons))

    def collect(self) -> list[RequestUpdate]:
        """Waits for the oldest submitted batch, commits its tokens, and records it in `last_step`."""
        failures = self._grammar_failures
        self._grammar_failures = []
        if not self._in_flight:
            self.last_step = None
            return failures
        step = self._in_flight.popleft()
        result = self.executor.collect()
        cancelled = self._cancelled_in_flight(step.plan)
        updates = self.scheduler.commit(step.plan, result, step.depth_reasons)
        self.structured_output.advance(updates)
        self.last_step = self._observe(step, result)
        finished = [update.request_id for update in updates if update.finish_reason]
        for sequence in step.decoding:
            if sequence.id in finished:
                self._request_drafts.remember(sequence)
        for request_id in cancelled + finished:
            self._release(request_id)
        return failures + updates

    def _poll_grammars(self) -> None:
        """Starts the requests whose grammar is ready, pauses those whose next mask is not, and ends failed ones."""
        # If the last step had nothing to run, wait briefly for a grammar instead of spinning.
        status = self.structured_output.poll(timeout=0.0 if self.last_step else _IDLE_GRAMMAR_WAIT_SECONDS)
        self.scheduler.paused = status.pending
        for request in status.ready:
            self.scheduler.add(request)
        for update in status.failures:
            self.cancel(update.request_id)
        self._grammar_failures += status.failures

    def _propose(self, decoding: list[Sequence], backlog: bool) -> tuple[DraftPlan, _TimedDrafts]:
        """Gathers at most one proposal per sequence, from the drafter or from the request itself."""
        start_time = self._clock()
        draft_plan = self.gate.plan_drafts(decoding, backlog)
        draft_requests = self._request_drafts.skip_predicted(decoding, draft_plan.requests)
        if any(draft_request.may_run_model for draft_request in draft_requests):
            self.executor.publish_hidden_states()
        result = DraftResult()
        if self.drafter and (draft_requests or self._drafter_may_be_busy):
            result = self.drafter.propose(draft_requests, draft_plan.timeout)
            self._drafter_may_be_busy = not result.answered
        if not draft_plan.pause:
            start_time -= self._learning_seconds
            result = replace(result, proposals=self._request_drafts.merge(decoding, result.proposals))
        if ahead := self._draft_ahead:  # it is charged even if its drafts are not wanted after all
            result = replace(result, num_passes=result.num_passes + 1, num_rows=result.num_rows + ahead.num_rows)
            start_time -= ahead.seconds
            self._draft_ahead = None
        return draft_plan, _TimedDrafts(result, start_time, self._clock())

    def _select(
        self, decoding: list[Sequence], draft_plan: DraftPlan, draft_result: DraftResult, num_prefill_tokens: int
    ) -> dict[str, Proposal]:
        """Returns the drafts to verify, and keeps count of the steps that speculation leaves alone."""
        if decoding:
            is_plain = draft_plan.pause and draft_result.answered
            self._num_plain_launches = self._num_plain_launches + 1 if is_plain else 0
        return {} if draft_plan.pause else self.gate.select_drafts(decoding, draft_result.proposals, num_prefill_tokens)

    def _observe(self, step: _InFlightStep, result: StepResult) -> StepRecord:
        """Times a committed step, and lets the gate and the drafter's health check learn from it."""
        # In a pipeline the steps overlap, so each counts only the time since the one before it ended.
        start_time = max(step.drafts.end_time, self._last_commit_time)
        self._last_commit_time = self._clock()
        self._draft_ahead = result.draft_ahead
        if result.draft_ahead:
            start_time += result.draft_ahead.seconds
        step_record = StepRecord(
            decoding=step.decoding,
            draft_result=step.drafts.result,
            draft_seconds=step.drafts.end_time - step.drafts.start_time,
            plan=step.plan,
            result=result,
            step_seconds=self._last_commit_time - start_time,
            paused=step.paused,
            # In a pipeline, the steps ahead of this one and behind it affect its time too.
            undisturbed=self._num_plain_launches >= len(self._in_flight) + self.scheduler.num_stages,
        )
        self.gate.observe(step_record)
        if self.scheduler.sizer:
            self.scheduler.sizer.observe(step_record)
        if self.health:
            self.health.observe(step_record)
        if not step_record.undisturbed:
            self._learning_seconds = self._clock() - self._last_commit_time
        return step_record

    def _cancelled_in_flight(self, plan: StepPlan) -> list[str]:
        """Returns the requests that were cancelled while the plan ran.

        They need releasing again, because observing the step gives the gate new state for them.
        """
        running = self.scheduler.running
        return [segment.request_id for segment in plan.segments if running[segment.request_id].cancelled]

    def _release_preempted_from_drafter(self, decoding: list[Sequence]) -> None:
        """Makes a drafter that timed out forget the sequences that were just preempted.

        It may still be reading their hidden states, from pages that now belong to other sequences.
        """
        for sequence in decoding:
            if self.drafter and not sequence.is_decoding:
                self.drafter.release(sequence.id)

    def _release(self, request_id: str) -> None:
        self.gate.release(request_id)
        self.structured_output.release(request_id)
        self._request_drafts.release(request_id)
        if self.drafter:
            self.drafter.release(request_id)
