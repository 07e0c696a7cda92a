"""Holds requests to their grammars, at every drafted position. A slow grammar delays only its own stream."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

from raydec.core.request import EngineRequest, RequestUpdate, Speculation
from raydec.core.scheduling.step_plan import StepPlan
from raydec.core.speculation.proposal import Proposal
from raydec.text.grammar_compiler import GrammarCompiler, describe_failure

if TYPE_CHECKING:
    from llguidance import LLMatcher

SLOW_SECONDS = 0.004  # of a step, for one request's masks
_THREADS = 8


class _Guide:
    def __init__(self, compiled: "Future[LLMatcher]") -> None:
        self.compiled = compiled
        self._scout: tuple[list[int], LLMatcher] | None = None  # some drafts, and a copy that has read them
        self.masks: list[bytes] = []  # for the next token, and for the one after each draft
        self.forced: list[int] = []
        self.error: str | None = None
        self.slow = True
        self.work: Future[Any] | None = compiled

    def start(self, output: list[int]) -> None:
        self._matcher = self.compiled.result().deep_copy()
        self._matcher.consume_tokens(output)
        self.advance([])

    def advance(self, tokens: list[int]) -> None:
        start, scout, self._scout = perf_counter(), self._scout, None
        if scout and scout[0] == tokens[:-1]:
            self._matcher, tokens = scout[1], tokens[-1:]
        self._matcher.consume_tokens(tokens)
        self.forced = self._matcher.compute_ff_tokens()
        self.masks = [self._matcher.compute_bitmask()]
        self.error = describe_failure(self._matcher) if self._matcher.is_error() else None
        self.slow = perf_counter() - start > SLOW_SECONDS

    def admit(self, proposal: Proposal) -> Proposal:
        """As much of it as there are masks for. A copy reads it, since llguidance's rollback miscounts an EOS."""
        deadline, read = perf_counter() + SLOW_SECONDS, list[int]()
        del self.masks[1:]
        for token in () if self.slow else proposal.tokens:
            if perf_counter() > deadline:
                break
            if not self.masks[-1][token >> 3] >> (token & 7) & 1:
                # The rejection rule must see the draft that it rejects. The row after it is never used.
                self.masks += self.masks[-1:] * (proposal.probabilities is not None)
                break
            if not read:
                self._scout = read, (scout := self._matcher.deep_copy())
            read.append(token)
            scout.consume_token(token)
            mask = scout.compute_bitmask()
            if scout.is_error():  # a wrong draft may meet one of llguidance's limits
                self._scout = None
                break
            self.masks.append(mask)
        return proposal.truncated(len(self.masks) - 1)


class StructuredOutputManager:
    def __init__(self, grammars: GrammarCompiler | None) -> None:
        self._grammars, self._threads = grammars, ThreadPoolExecutor(_THREADS, "grammar")
        self._guides: dict[str, _Guide] = {}
        self.unstarted: dict[str, EngineRequest] = {}

    def add(self, request: EngineRequest) -> None:
        assert self._grammars, "only a server's engine takes grammars"
        self._guides[request.id] = _Guide(self._grammars.compile(request.grammar or ""))
        self.unstarted[request.id] = request

    def release(self, request_id: str) -> None:
        self.unstarted.pop(request_id, None)
        self._guides.pop(request_id, None)

    def poll(self, seconds: float) -> tuple[list[EngineRequest], set[str], list[RequestUpdate]]:
        """Requests that can now start, those whose next mask isn't ready, and those whose grammar has failed."""
        if seconds and (works := [guide.work for guide in self._guides.values() if guide.work]):
            wait(works, seconds, FIRST_COMPLETED)
        ready, behind, failed = [], set(), []
        for request_id, guide in self._guides.items():
            if guide.work is guide.compiled and guide.work.done():
                guide.work = self._threads.submit(guide.start, self.unstarted[request_id].output)
            if guide.work and (guide.work is guide.compiled or not guide.work.done()):
                behind.add(request_id)
                continue
            self._finish(guide)
            if guide.error:
                failed.append(RequestUpdate(request_id, [], [], Speculation(), 0, "error", error=guide.error))
            elif request_id in self.unstarted:
                ready.append(self.unstarted.pop(request_id))
        return ready, behind, failed

    @staticmethod
    def _finish(guide: _Guide) -> None:
        if guide.work:
            guide.work.result()
        guide.work = None

    def forced(self, request_id: str) -> list[int]:
        return self._guides[request_id].forced if request_id in self._guides else []

    def admit(self, chosen: dict[str, Proposal]) -> dict[str, Proposal]:
        return chosen | {name: guide.admit(chosen[name]) for name, guide in self._guides.items() if name in chosen}

    def mask(self, plan: StepPlan) -> None:
        for index, segment in enumerate(s for s in plan.segments if s.num_sampled and self._guides):
            if guide := self._guides.get(segment.request_id):
                self._finish(guide)  # waits only if it was preempted while it was behind
                plan.sampling_inputs[index] = replace(
                    plan.sampling_inputs[index], masks=guide.masks[: segment.num_sampled]
                )

    def advance(self, updates: list[RequestUpdate]) -> None:
        for update in updates:
            if (guide := self._guides.get(update.request_id)) and not update.finish_reason:
                if guide.slow:
                    guide.work = self._threads.submit(guide.advance, update.tokens)
                else:
                    guide.advance(update.tokens)
