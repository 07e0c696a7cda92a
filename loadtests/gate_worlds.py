"""Simulated machines and drafters for the real engine, scheduler and gate to run against.

No world's costs have the form of the gate's cost model. The tests hold the gate to its bound in each of them.
"""

import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from loadtests.mispricing import misprice
from raydec.core.request import DEFAULT_DRAFTER, EngineRequest, RequestUpdate
from raydec.core.sampling import SamplingParams
from raydec.core.scheduling.graph_buckets import round_up_to_bucket
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.scheduling.step_plan import SamplerOutput, StepPlan, StepResult
from raydec.core.speculation.adaptive_gate import AdaptiveGate
from raydec.core.speculation.cost_model import ModelCost
from raydec.core.speculation.gate import FixedGate, Gate
from raydec.core.speculation.proposal import (
    COPIED,
    MAX_DRAFTER_PREFILL_TOKENS,
    MODELLED,
    DraftRequest,
    DraftResult,
    Proposal,
    worth_another_pass,
)
from raydec.engine.engine import Engine
from raydec.worker.verify import verify_coupled

RIGHT = 1  # the token that the target samples
WRONG = 2
MAX_DEPTH = 16
MAX_BATCH_TOKENS = 512

# What the gate is told of the models, from which its priors come.
SMALL_MOE = ModelCost(2.5e8, 7.5e8, 1e8, 1e5, 1e5, expert_bytes=7.5e7, num_experts=32, top_k=8)
DRAFT_MODEL = ModelCost(5e7, 4e7, 1e7, 1e4, 1e4)
_KIMI = ModelCost(21e9, 64e9, 2e9, 7e4, 8e6, expert_bytes=1.5e9, num_experts=384, top_k=8, on_gpu=True)
_KIMI_DFLASH = ModelCost(7e9, 7e9, 2e9, 2e4, 2e5, on_gpu=True, draft_block_size=8)

# The dry run's estimate of a step of Kimi in INT4 on four B200s, in milliseconds by its number of tokens.
_B200_STEP_MS = {1: 5.6, 2: 6.0, 4: 6.6, 8: 7.6, 16: 9.9, 32: 16.0, 64: 21.4, 128: 24.1, 256: 32.4}


def active_experts(num_tokens: int, model: ModelCost = SMALL_MOE, exponent: float = 0.8) -> float:
    """With a lower `exponent`, tokens share more of their experts."""
    return float(model.num_experts * (1 - (1 - model.top_k / model.num_experts) ** (num_tokens**exponent)))


def moe_seconds(num_tokens: int, exponent: float = 0.8) -> float:
    return 0.004 + 0.0015 * active_experts(num_tokens, exponent=exponent) + 0.0022 * max(num_tokens - 8, 0)


def _compute_bound_seconds(num_tokens: int) -> float:
    return 0.002 + 0.014 * num_tokens


def _bucketed_seconds(num_tokens: int) -> float:
    """A step is padded to a power of two."""
    return moe_seconds(1 << (num_tokens - 1).bit_length())


def _cliff_seconds(num_tokens: int) -> float:
    """A step of 5 to 16 tokens misses a fast path."""
    return moe_seconds(num_tokens) * (12 if 4 < num_tokens <= 16 else 1)


def _b200_seconds(num_tokens: int) -> float:
    return float(np.interp(round_up_to_bucket(num_tokens), list(_B200_STEP_MS), list(_B200_STEP_MS.values()))) / 1e3


@dataclass(frozen=True)
class World:
    """A machine, a drafter and their traffic."""

    acceptance: tuple[float, ...] = (0.3,)  # how often a draft token is right; requests take these in turn
    streams: int = 1
    prompt_tokens: int = 1
    answer_tokens: int = 200
    in_waves: bool = False  # requests start together, and end one by one; otherwise a new one starts as each ends
    target: ModelCost = SMALL_MOE
    step_seconds: Callable[[int], float] = moe_seconds  # by the step's number of tokens
    expert_exponent: float = 0.8  # of the active experts that a step reports
    noise: float = 0.05  # the standard deviation of a step's log time
    slowdown: Callable[[float], float] = lambda now: 1.0  # of the whole machine, by the time in seconds
    stall_every_steps: int = 0  # if set, the machine pauses for five seconds this often
    draft_model: ModelCost | None = None  # with none, the drafts are n-gram copies
    pass_seconds: float = 0.002  # of the draft model; each row, and so each prompt token, adds a tenth
    call_seconds: float = 0.0001  # of a round trip to the drafter
    late_probability: float = 0.0  # that a call takes half a second, in which the drafter halves the ranks' speed
    rejection: bool = False
    num_stages: int = 1  # of a pipeline whose stages share one CPU, so that they take turns
    cost_error: float | None = None  # if set, the gate's price of drafts is this many times the true one, for good


class Simulation:
    """Plays a world's executor, drafter, clock and clients, around an engine whose `depth` is "auto" or a number."""

    def __init__(self, world: World, depth: int | str, seed: int = 0) -> None:
        self.world = world
        self.now = 0.0
        self.work_seconds = 0.0  # the time so far, without the noise, drift and stalls that no policy can affect
        self.num_draft_passes = 0
        self.updates: list[RequestUpdate] = []  # of the last `run`
        self._rng = random.Random(seed)
        self._num_requests = 0
        self._num_steps = 0
        self._in_flight: deque[StepPlan] = deque()
        self._drafter_free_at = 0.0
        self._num_read: dict[str, int] = {}  # by request id: the tokens that the draft model has computed
        scheduler = Scheduler(
            PagePool(1000, 4096, prefix_cache=False), MAX_BATCH_TOKENS, max_running=256, num_stages=world.num_stages
        )
        self.engine = Engine(scheduler, self, self._build_gate(depth), self, clock=lambda: self.now)

    def _build_gate(self, depth: int | str) -> Gate:
        world = self.world
        if isinstance(depth, int):
            return FixedGate(depth)
        draft_models = {DEFAULT_DRAFTER: world.draft_model} if world.draft_model else {}
        gate = AdaptiveGate(world.target, draft_models, MAX_DEPTH, world.num_stages)
        if world.cost_error:
            misprice(gate, world.cost_error)
        return gate

    def run(self, num_tokens: int) -> float:
        """Generates about this many tokens, and returns their number per second of work."""
        start_seconds = self.work_seconds
        self.updates = []
        num_generated = 0
        while num_generated < num_tokens:
            self._start_requests()
            updates = self.engine.step()
            self.updates += updates
            num_generated += sum(len(update.tokens) for update in updates)
        return num_generated / (self.work_seconds - start_seconds)

    def _start_requests(self) -> None:
        world = self.world
        num_running = len(self.engine.scheduler.running) + len(self.engine.scheduler.waiting)
        for _ in range(0 if world.in_waves and num_running else world.streams - num_running):
            # Answers vary from half to 1.5 times the mean length, in the same way under every policy.
            length = round(world.answer_tokens * (0.5 + self._num_requests * 0.618 % 1))
            sampling = SamplingParams(max_tokens=length, temperature=0, seed=0)
            self.engine.add(EngineRequest(str(self._num_requests), [0] * world.prompt_tokens, sampling, MAX_DEPTH))
            self._num_requests += 1

    def _spend(self, seconds: float) -> None:
        self.work_seconds += seconds
        self.now += seconds * self.world.slowdown(self.now) * self._rng.lognormvariate(0, self.world.noise)

    # The drafter.

    def propose(self, draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
        if not draft_requests or self.now < self._drafter_free_at:
            return DraftResult(answered=self.now >= self._drafter_free_at)
        if self._rng.random() < self.world.late_probability:
            self._drafter_free_at = self.now + 0.5
            self._spend(min(timeout, 0.5))
            return DraftResult(answered=False)
        self._spend(self.world.call_seconds)
        if not self.world.draft_model:
            return DraftResult([self._proposal(request, request.depth, COPIED) for request in draft_requests])
        ready, num_prefill_rows = self._prefill(draft_requests)
        depths = self._depths(ready)
        num_passes = max(depths, default=int(num_prefill_rows > 0))
        num_rows = sum(depths) + num_prefill_rows
        if (block_size := self.world.draft_model.draft_block_size) > 1:
            num_passes = min(num_passes, 1)
            num_rows = block_size * len(ready) + num_prefill_rows
        self.num_draft_passes += num_passes
        self._spend(self.world.pass_seconds * (num_passes + 0.1 * num_rows))
        proposals = [self._proposal(request, depth, MODELLED) for request, depth in zip(ready, depths, strict=True)]
        return DraftResult(proposals, num_passes, num_rows)

    def _prefill(self, draft_requests: list[DraftRequest]) -> tuple[list[DraftRequest], int]:
        """Returns the requests whose tokens the draft model has read, and the rows that catching up took."""
        ready = []
        num_rows = 0
        for request in draft_requests:
            num_unread = max(len(request.tokens) - 2 - self._num_read.get(request.request_id, 0), 0)
            if request.budget and num_unread <= request.budget.max_prefill_tokens:
                num_new = min(num_unread, MAX_DRAFTER_PREFILL_TOKENS - num_rows)
                num_rows += num_new
                self._num_read[request.request_id] = len(request.tokens) - 2 - num_unread + num_new
                if num_new == num_unread:
                    ready.append(request)
        return ready, num_rows

    def _depths(self, requests: list[DraftRequest]) -> list[int]:
        """Extends each draft until its budget says to stop, as the real drafters do."""
        depths = [0] * len(requests)
        survivals = [1.0] * len(requests)
        active = list(range(len(requests)))
        while active:
            unfinished = {}
            for index in active:
                request = requests[index]
                assert request.budget
                if request.budget.curve:
                    survivals[index] *= request.budget.curve.probability(self._confidence(request, depths[index]))
                depths[index] += 1
                if depths[index] < request.depth and survivals[index] > request.budget.stop_threshold(depths[index]):
                    unfinished[index] = (survivals[index], depths[index], request.budget)
            is_block = self.world.draft_model and self.world.draft_model.draft_block_size > 1
            active = list(unfinished) if is_block or worth_another_pass(list(unfinished.values())) else []
        return depths

    def _confidence(self, request: DraftRequest, offset: int) -> float:
        return 0.9  # whatever the truth is

    def _is_right(self, request: DraftRequest, offset: int) -> bool:
        acceptance = self.world.acceptance
        return self._rng.random() < acceptance[int(request.request_id) % len(acceptance)]

    def _proposal(self, request: DraftRequest, depth: int, source: str) -> Proposal:
        if self.world.draft_model and self.world.draft_model.draft_block_size > 1:
            depth = min(depth, self.world.draft_model.draft_block_size - 1)
        tokens = [RIGHT if self._is_right(request, offset) else WRONG for offset in range(depth)]
        if source == MODELLED:
            self._num_read[request.request_id] = len(request.tokens) + min([*tokens, WRONG].index(WRONG), depth - 1)
        confidences = [self._confidence(request, offset) for offset in range(depth)]
        probabilities = b"any" if self.world.rejection else None
        return Proposal(request.request_id, len(request.tokens), source, tokens, confidences, probabilities)

    def release(self, request_id: str) -> None:
        self._num_read.pop(request_id, None)

    # The executor.

    def target_tokens(self, position: int) -> list[int]:
        """Returns what the target would sample from this position on."""
        return [RIGHT] * (MAX_DEPTH + 1)

    def submit(self, plan: StepPlan) -> None:
        self._in_flight.append(plan)

    def collect(self) -> StepResult:
        plan = self._in_flight.popleft()
        num_tokens = sum(len(segment.tokens) for segment in plan.segments)
        seconds = self.world.step_seconds(num_tokens)
        self._spend(seconds + min(seconds, max(self._drafter_free_at - self.now, 0) / 2))
        self._num_steps += 1
        if self.world.stall_every_steps and self._num_steps % self.world.stall_every_steps == 100:
            self.now += 5
        outputs = [
            SamplerOutput(verify_coupled(sampling_input.drafts, self.target_tokens(sampling_input.position)), [])
            for sampling_input in plan.sampling_inputs
        ]
        target = self.world.target
        num_experts = active_experts(num_tokens, target, self.world.expert_exponent) if target.num_experts else 0.0
        return StepResult(outputs, num_experts)

    def publish_hidden_states(self) -> None:
        pass


def tokens_in_a_long_run(world: World) -> int:
    """Returns the tokens of 10,000 plain steps, over which the regret budget's first credit is a small part."""
    return 10_000 * min(world.streams, 16)


def _drifting(now: float) -> float:
    """A neighbour makes the machine three times as slow for 2 s in every 7, over a slower swell."""
    return (3.0 if now % 7 < 2 else 1.0) * (1.3 + 0.3 * math.sin(now / 5))


_MODEL = World(draft_model=DRAFT_MODEL, acceptance=(0.6,))
_B200 = World(target=_KIMI, step_seconds=_b200_seconds, draft_model=_KIMI_DFLASH, pass_seconds=0.0004, noise=0.02)
_FREE = 0.02  # a cost error at which drafts look nearly free

WORLDS = {
    "poor copies": World(streams=4),
    "good copies": World(acceptance=(0.9,)),
    "mixed requests": World(acceptance=(0.97, 0.05, 0.05, 0.3), streams=4),
    "draft model": _MODEL,
    "good draft model": replace(_MODEL, acceptance=(0.9, 0.75), streams=4),
    "slow draft model": replace(_MODEL, pass_seconds=0.02),
    "long prompts for the drafter": replace(_MODEL, prompt_tokens=400, answer_tokens=40, pass_seconds=0.004),
    "slow round trip": World(call_seconds=0.004),
    "wrong priors": World(step_seconds=_compute_bound_seconds, acceptance=(0.6,)),
    "tokens share their experts": World(step_seconds=partial(moe_seconds, exponent=0.3), expert_exponent=0.3),
    "drafts look free": World(cost_error=_FREE),
    "drafts look free, in waves": World(cost_error=_FREE, streams=16, in_waves=True),
    "a draft model looks free": replace(_MODEL, pass_seconds=0.02, cost_error=_FREE),
    "drafts look dear": replace(_MODEL, cost_error=5),
    "graph buckets": World(step_seconds=_bucketed_seconds, acceptance=(0.7,), streams=16),
    "a cliff": World(step_seconds=_cliff_seconds, acceptance=(0.7,), streams=4),
    "drift": World(slowdown=_drifting, acceptance=(0.85,), noise=0.1),
    "drift, and drafts look free": World(slowdown=_drifting, cost_error=_FREE, noise=0.1),
    "stalls": World(stall_every_steps=1000, acceptance=(0.85,)),
    "a late drafter": replace(_MODEL, late_probability=0.2),
    "a backlog": World(acceptance=(0.8,), streams=32, prompt_tokens=800, answer_tokens=30),
    "rejection sampling": replace(_MODEL, rejection=True, acceptance=(0.4, 0.8)),
    "a pipeline": replace(_MODEL, num_stages=2, streams=4, pass_seconds=0.02, cost_error=_FREE),
    "B200": replace(_B200, acceptance=(0.8,)),
    "B200, poor drafter": replace(_B200, acceptance=(0.1,), streams=4),
    "B200, 64 streams": replace(_B200, acceptance=(0.6,), streams=64, prompt_tokens=100),
}
