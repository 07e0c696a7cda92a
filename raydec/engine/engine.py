"""The step loop."""

from collections.abc import Callable
from time import perf_counter

from raydec.core.gate import Gate, Round
from raydec.core.proposal import Drafted
from raydec.core.request import Request, Update
from raydec.core.scheduler import Scheduler
from raydec.engine.protocols import Drafter, Executor


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        gate: Gate,
        drafter: Drafter | None,
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        self.scheduler, self.executor, self.gate, self.drafter = scheduler, executor, gate, drafter
        self.last_round: Round | None = None
        self._clock = clock

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def cancel(self, request_id: str) -> None:
        self.scheduler.cancel(request_id)
        self._forget(request_id)

    def step(self) -> list[Update]:
        decoding = self.scheduler.decoding()
        asks, patience = self.gate.ask(decoding)
        asked = self._clock()
        drafted = self.drafter.propose(asks, patience) if self.drafter and asks else Drafted()
        answered = self._clock()
        plan = self.scheduler.plan(self.gate.choose(decoding, drafted.proposals, self.scheduler.next_prefill()))
        if not plan.segments:
            self.last_round = None
            return []
        self.executor.submit(plan)
        result = self.executor.collect()
        updates = self.scheduler.commit(plan, result)
        self.last_round = Round(decoding, drafted, answered - asked, plan, result, self._clock() - answered)
        self.gate.observe(self.last_round)
        for update in updates:
            if update.finish_reason:
                self._forget(update.request_id)
        return updates

    def _forget(self, request_id: str) -> None:
        self.gate.forget(request_id)
        if self.drafter:
            self.drafter.release(request_id)
