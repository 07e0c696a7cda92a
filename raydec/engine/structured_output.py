"""Constrains requests to their grammars, with a token bitmask for the next position and for each draft position.

A fast grammar's masks are computed on the engine's thread. A slow grammar's are computed in a thread pool while its
sequence sits out the steps, so that it delays no other request.
"""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from raydec.core.request import EngineRequest, RequestUpdate, SpeculationStats
from raydec.core.scheduling.step_plan import StepPlan
from raydec.core.speculation.proposal import Proposal
from raydec.text.grammar_compiler import GrammarCompiler, describe_failure

if TYPE_CHECKING:
    from llguidance import LLMatcher

# A grammar is slow while one mask takes longer than this. It is also the time per step for one request's draft masks.
SLOW_SECONDS = 0.004
_NUM_THREADS = 8


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] & (1 << (token % 8)))


class _Lookahead(NamedTuple):
    """A copy of a request's matcher that has consumed some draft tokens."""

    drafts: list[int]
    matcher: "LLMatcher"


class _GrammarState:
    """One request's position in its grammar, and the masks that follow from it."""

    def __init__(self, compiled: "Future[LLMatcher]") -> None:
        self.compiled = compiled
        self.background_work: Future[Any] | None = compiled  # while this runs, the other fields are not ready
        self.masks: list[bytes] = []  # for the next token, then for the token after each draft
        self.forced_tokens: list[int] = []  # the tokens that must come next, which llguidance calls fast-forward tokens
        self.error: str | None = None
        self.slow = True
        self._lookahead: _Lookahead | None = None

    def start(self, output: list[int]) -> None:
        """Computes the first mask. `output` is what the request had generated before a failover."""
        self._matcher = self.compiled.result().deep_copy()
        self._matcher.consume_tokens(output)
        self.advance([])

    def advance(self, tokens: list[int]) -> None:
        """Consumes the tokens of one step, and computes the next mask."""
        start_time = perf_counter()
        lookahead = self._lookahead
        self._lookahead = None
        if lookahead and lookahead.drafts == tokens[:-1]:  # every draft was accepted, so only the last token is new
            self._matcher = lookahead.matcher
            tokens = tokens[-1:]
        self._matcher.consume_tokens(tokens)
        self.forced_tokens = self._matcher.compute_ff_tokens()
        self.masks = [self._matcher.compute_bitmask()]
        self.error = describe_failure(self._matcher) if self._matcher.is_error() else None
        self.slow = perf_counter() - start_time > SLOW_SECONDS

    def trim(self, proposal: Proposal) -> Proposal:
        """Computes the mask after each draft token, and returns the part of the proposal that has masks.

        A copy of the matcher consumes the drafts, because llguidance's rollback miscounts an EOS token.
        """
        del self.masks[1:]
        if self.slow:
            return proposal.truncated(0)
        deadline = perf_counter() + SLOW_SECONDS
        lookahead = None
        for token in proposal.tokens:
            if perf_counter() > deadline:
                break
            if not _allows(self.masks[-1], token):
                if proposal.probabilities is not None:
                    # Rejection sampling is unbiased only if it sees the draft that it rejects, so this one stays.
                    # The row after it is never used, and any mask will do.
                    self.masks.append(self.masks[-1])
                break
            if lookahead is None:
                lookahead = self._lookahead = _Lookahead([], self._matcher.deep_copy())
            lookahead.drafts.append(token)
            lookahead.matcher.consume_token(token)
            mask = lookahead.matcher.compute_bitmask()
            if lookahead.matcher.is_error():  # a wrong draft may run into one of llguidance's limits
                self._lookahead = None
                break
            self.masks.append(mask)
        return proposal.truncated(len(self.masks) - 1)

    def wait(self) -> None:
        """Waits for any background work, and raises its exception if it failed."""
        if self.background_work:
            self.background_work.result()
        self.background_work = None


class GrammarStatus(NamedTuple):
    """Where the requests that have grammars stand, before a step."""

    ready: list[EngineRequest]  # new requests whose first mask is ready, so that they can be scheduled
    pending: set[str]  # ids of requests whose grammar is compiling, or whose next mask is being computed
    failures: list[RequestUpdate]  # the final update of each request whose grammar has failed


class StructuredOutputManager:
    """Holds the grammar state of an engine's requests. Without a compiler, the engine takes no grammars.

    In each step the engine calls `poll`, `trim_drafts`, `attach_masks` and `advance`, in that order.
    """

    def __init__(self, grammars: GrammarCompiler | None) -> None:
        self.waiting: dict[str, EngineRequest] = {}  # requests that do not have their first mask yet
        self.grammars = grammars
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "grammar")
        self._states: dict[str, _GrammarState] = {}

    def add(self, request: EngineRequest) -> None:
        """Starts compiling a request's grammar. `poll` returns the request when it is ready."""
        assert self.grammars, "this engine was built without a grammar compiler"
        self._states[request.id] = _GrammarState(self.grammars.compile(request.grammar or ""))
        self.waiting[request.id] = request

    def release(self, request_id: str) -> None:
        self.waiting.pop(request_id, None)
        self._states.pop(request_id, None)

    def poll(self, timeout: float) -> GrammarStatus:
        """Checks the background work, after waiting up to `timeout` seconds for any of it to finish."""
        if timeout:
            futures = [state.background_work for state in self._states.values() if state.background_work]
            if futures:
                wait(futures, timeout, FIRST_COMPLETED)
        status = GrammarStatus([], set(), [])
        for request_id, state in self._states.items():
            if state.background_work is state.compiled:
                if not state.compiled.done():
                    status.pending.add(request_id)
                    continue
                state.background_work = self._threads.submit(state.start, self.waiting[request_id].output)
            if state.background_work and not state.background_work.done():
                status.pending.add(request_id)
                continue
            state.wait()
            if state.error:
                status.failures.append(_failure(request_id, state.error))
            elif request_id in self.waiting:
                status.ready.append(self.waiting.pop(request_id))
        return status

    def forced_tokens(self, request_id: str) -> list[int]:
        """Returns the tokens that the request's grammar forces next, if it has one."""
        state = self._states.get(request_id)
        return state.forced_tokens if state else []

    def trim_drafts(self, proposals: dict[str, Proposal]) -> dict[str, Proposal]:
        """Cuts each proposal at the first token that its grammar forbids, or that there is no time to mask."""
        trimmed = {
            request_id: state.trim(proposals[request_id])
            for request_id, state in self._states.items()
            if request_id in proposals
        }
        return proposals | trimmed

    def attach_masks(self, plan: StepPlan) -> None:
        """Adds a mask for each sampled row to the plan's sampling inputs, in place."""
        if not self._states:
            return
        for index, segment in enumerate(plan.sampled_segments()):
            if state := self._states.get(segment.request_id):
                state.wait()  # this blocks only for a sequence that was preempted while its mask was pending
                masks = state.masks[: segment.num_sampled]
                plan.sampling_inputs[index] = replace(plan.sampling_inputs[index], masks=masks)

    def advance(self, updates: list[RequestUpdate]) -> None:
        """Moves each grammar past the tokens that a step has committed."""
        for update in updates:
            state = self._states.get(update.request_id)
            if state is None or update.finish_reason:
                continue
            if state.slow:
                state.background_work = self._threads.submit(state.advance, update.tokens)
            else:
                state.advance(update.tokens)


def _failure(request_id: str, error: str) -> RequestUpdate:
    return RequestUpdate(
        request_id,
        tokens=[],
        logprobs=[],
        speculation=SpeculationStats(),
        cached_tokens=0,
        finish_reason="error",
        error=error,
    )
