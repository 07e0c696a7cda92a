"""The step loop."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

from raydec.core.drafter_health import DrafterHealth
from raydec.core.gate import Gate, Round
from raydec.core.plan import Plan
from raydec.core.proposal import Drafted, Drafter
from raydec.core.request import Request, Update
from raydec.core.scheduler import Scheduler
from raydec.core.sequence import Sequence
from raydec.engine.guidance import SLOW_SECONDS, Guidance
from raydec.engine.own_drafts import OwnDrafts
from raydec.engine.protocols import Executor


class _Flight(NamedTuple):
    """A plan that has been submitted, and not yet collected."""

    decoding: list[Sequence]
    drafted: Drafted
    draft_seconds: float
    plan: Plan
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
        guidance: Guidance | None = None,
    ) -> None:
        self.scheduler, self.executor, self.gate, self.drafter = scheduler, executor, gate, drafter
        self.health, self.guidance = health, guidance or Guidance(None)
        self._own_drafts = OwnDrafts(self.guidance.forced)
        self.last_round: Round | None = None
        self._clock, self._collected = clock, clock()
        self._flights: deque[_Flight] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self.guidance.unstarted)

    def add(self, request: Request) -> None:
        (self.guidance if request.grammar else self.scheduler).add(request)

    def cancel(self, request_id: str) -> None:
        self.scheduler.cancel(request_id)
        self._forget(request_id)

    def step(self, meanwhile: Callable[[], None] = lambda: None) -> list[Update]:
        """Fills the pipeline, then takes in its oldest batch. `meanwhile` runs between, and sees the round before."""
        failed = self._follow_grammars()
        while len(self._flights) < self.scheduler.stages and (launched := self._launch()):
            self._flights.append(launched)
        meanwhile()
        if not self._flights:
            self.last_round = None
            return failed
        decoding, drafted, draft_seconds, plan, planned = self._flights.popleft()
        result = self.executor.collect()
        left = [s.request_id for s in plan.segments if self.scheduler.running[s.request_id].cancelled]
        updates = self.scheduler.commit(plan, result)
        self.guidance.advance(updates)
        began, self._collected = max(planned, self._collected), self._clock()
        self.last_round = Round(decoding, drafted, draft_seconds, plan, result, self._collected - began)
        self.gate.observe(self.last_round)
        if self.health:
            self.health.observe(self.last_round)
        for request_id in left + [update.request_id for update in updates if update.finish_reason]:
            self._forget(request_id)
        return failed + updates

    def _follow_grammars(self) -> list[Update]:
        ready, self.scheduler.paused, failed = self.guidance.poll(0.0 if self.last_round else SLOW_SECONDS)
        for request in ready:
            self.scheduler.add(request)
        for update in failed:
            self.cancel(update.request_id)
        return failed

    def _launch(self) -> _Flight | None:
        decoding = self.scheduler.decoding()
        asks, patience = self.gate.ask(decoding)
        asks = self._own_drafts.unanswered(decoding, asks)
        asked = self._clock()
        if any(ask.effort for ask in asks):
            self.executor.publish_states()
        drafted = self.drafter.propose(asks, patience) if self.drafter and asks else Drafted()
        answered = self._clock()
        drafted = replace(drafted, proposals=self._own_drafts.merge(decoding, drafted.proposals))
        chosen = self.gate.choose(decoding, drafted.proposals, self.scheduler.next_prefill())
        self.guidance.mask(plan := self.scheduler.plan(self.guidance.admit(chosen)))
        if self.drafter and not drafted.answered:  # it may yet read pages that a preemption has just given away
            for sequence in decoding:
                if not sequence.decoding:
                    self.drafter.release(sequence.id)
        if not plan.segments:
            return None
        self.executor.submit(plan)
        return _Flight(decoding, drafted, answered - asked, plan, answered)

    def _forget(self, request_id: str) -> None:
        for keeper in (self.gate, self.guidance, self._own_drafts):
            keeper.forget(request_id)
        if self.drafter:
            self.drafter.release(request_id)
