"""The step loop."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

from raydec.core.request import EngineRequest, RequestUpdate
from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.scheduling.sequence import Sequence
from raydec.core.scheduling.step_plan import StepPlan
from raydec.core.speculation.drafter_health import DrafterHealth
from raydec.core.speculation.gate import Gate, StepRecord
from raydec.core.speculation.proposal import Drafter, DraftResult
from raydec.engine.protocols import Executor
from raydec.engine.request_drafts import RequestDrafts
from raydec.engine.structured_output import SLOW_SECONDS, StructuredOutputManager


class _InFlightStep(NamedTuple):
    """A plan that has been submitted, and not yet collected."""

    decoding: list[Sequence]
    draft_result: DraftResult
    draft_seconds: float
    plan: StepPlan
    planned: float


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        gate: Gate,
        drafter: Drafter | None,
        clock: Callable[[], float] = perf_counter,
        health: DrafterHealth | None = None,
        structured_output: StructuredOutputManager | None = None,
    ) -> None:
        self.scheduler, self.executor, self.gate, self.drafter = scheduler, executor, gate, drafter
        self.health, self.structured_output = health, structured_output or StructuredOutputManager(None)
        self._own_drafts = RequestDrafts(self.structured_output.forced)
        self.last_step: StepRecord | None = None
        self._clock, self._collected = clock, clock()
        self._flights: deque[_InFlightStep] = deque()
        self._grammar_failures: list[RequestUpdate] = []

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self.structured_output.unstarted)

    def add(self, request: EngineRequest) -> None:
        (self.structured_output if request.grammar else self.scheduler).add(request)

    def cancel(self, request_id: str) -> None:
        self.scheduler.cancel(request_id)
        self._forget(request_id)

    def step(self) -> list[RequestUpdate]:
        """Runs one whole step, for callers that have nothing to do while the forward pass runs."""
        self.launch()
        return self.collect()

    def launch(self) -> None:
        """Drafts, schedules and submits batches until every pipeline stage has one."""
        self._grammar_failures += self._follow_grammars()
        while len(self._flights) < self.scheduler.stages and (launched := self._launch()):
            self._flights.append(launched)

    def collect(self) -> list[RequestUpdate]:
        """Waits for the oldest submitted batch, commits its tokens, and records it in `last_step`."""
        failed = self._grammar_failures
        self._grammar_failures = []
        if not self._flights:
            self.last_step = None
            return failed
        decoding, drafted, draft_seconds, plan, planned = self._flights.popleft()
        result = self.executor.collect()
        left = [s.request_id for s in plan.segments if self.scheduler.running[s.request_id].cancelled]
        updates = self.scheduler.commit(plan, result)
        self.structured_output.advance(updates)
        began, self._collected = max(planned, self._collected), self._clock()
        self.last_step = StepRecord(decoding, drafted, draft_seconds, plan, result, self._collected - began)
        self.gate.observe(self.last_step)
        if self.health:
            self.health.observe(self.last_step)
        for request_id in left + [update.request_id for update in updates if update.finish_reason]:
            self._forget(request_id)
        return failed + updates

    def _follow_grammars(self) -> list[RequestUpdate]:
        ready, self.scheduler.paused, failed = self.structured_output.poll(0.0 if self.last_step else SLOW_SECONDS)
        for request in ready:
            self.scheduler.add(request)
        for update in failed:
            self.cancel(update.request_id)
        return failed

    def _launch(self) -> _InFlightStep | None:
        decoding = self.scheduler.decoding()
        draft_requests, timeout = self.gate.draft_requests(decoding)
        draft_requests = self._own_drafts.unanswered(decoding, draft_requests)
        asked = self._clock()
        if any(draft_request.budget for draft_request in draft_requests):
            self.executor.publish_states()
        drafted = self.drafter.propose(draft_requests, timeout) if self.drafter and draft_requests else DraftResult()
        answered = self._clock()
        drafted = replace(drafted, proposals=self._own_drafts.merge(decoding, drafted.proposals))
        chosen = self.gate.select_drafts(decoding, drafted.proposals, self.scheduler.next_prefill_tokens())
        self.structured_output.mask(plan := self.scheduler.schedule(self.structured_output.admit(chosen)))
        if self.drafter and not drafted.answered:  # it may yet read pages that a preemption has just given away
            for sequence in decoding:
                if not sequence.decoding:
                    self.drafter.release(sequence.id)
        if not plan.segments:
            return None
        self.executor.submit(plan)
        return _InFlightStep(decoding, drafted, answered - asked, plan, answered)

    def _forget(self, request_id: str) -> None:
        for keeper in (self.gate, self.structured_output, self._own_drafts):
            keeper.release(request_id)
        if self.drafter:
            self.drafter.release(request_id)
