"""One replica: the real engine loop, scheduler and gate over simulated devices."""

from dataclasses import dataclass, replace
from functools import cached_property

from raydec.core.request import DEFAULT_DRAFTER, EngineRequest, RequestUpdate
from raydec.core.routing.scaling import ServiceRateMeter
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.speculation.cost_model import ModelCost
from raydec.core.speculation.gate import AdaptiveGate, FixedGate, Gate
from raydec.engine.engine import Engine
from raydec.models.capacity import PAGE_SIZE, pages_for
from raydec.models.sizes import model_cost
from raydec.planner.estimate import LayoutEstimate
from raydec.planner.memory import capacity_of
from raydec.planner.roofline import decode_work
from raydec.planner.simulator.acceptance import Offers
from raydec.planner.simulator.devices import SimulatedClock, SimulatedDrafter, SimulatedExecutor

OFF, AUTO, ORACLE = "off", "auto", "oracle"
_WARM_UP_TOKENS = (1, 4, 8, 2, 16, 1)  # the steps that a real gate has seen when its first request comes
Policy = str | int  # one of those, or a fixed depth


@dataclass(frozen=True)
class ReplicaConfig:
    """What all of a fleet's replicas are built from."""

    layout: LayoutEstimate
    max_running: int
    cache_tokens: int

    @cached_property
    def target(self) -> ModelCost:
        return model_cost(self.layout.subject.spec, capacity_of(self.layout.subject, self.layout.assumed.on_gpu))

    @cached_property
    def draft_models(self) -> dict[str, ModelCost]:
        if (shape := self.layout.subject.drafter) is None:
            return {}
        cache_config = replace(capacity_of(self.layout.subject, self.layout.assumed.on_gpu), fp8=False)
        return {DEFAULT_DRAFTER: replace(model_cost(shape.spec, cache_config), block=shape.block)}

    def gate(self, policy: Policy) -> Gate:
        deepest, roofline = self.layout.settings.max_depth, self.layout.roofline
        if policy != AUTO:
            return FixedGate(policy if isinstance(policy, int) else deepest if policy == ORACLE else 0)
        gate = AdaptiveGate(self.target, self.draft_models, deepest)
        for tokens in _WARM_UP_TOKENS:
            work = decode_work(1, tokens, tokens)
            experts = roofline.experts_touched(roofline.target.work, 1, tokens)
            gate.step_cost.observe(work, experts, sum(roofline.step(work)))
        return gate


class SimulatedReplica:
    def __init__(self, design: ReplicaConfig, policy: Policy, now: float) -> None:
        layout, self._clock = design.layout, SimulatedClock(now)
        pool = PagePool(pages_for(design.cache_tokens), PAGE_SIZE, prefix_cache=False)  # no two prompts are alike
        scheduler = Scheduler(pool, layout.settings.max_batch_tokens, design.max_running, layout.settings.pp)
        self._drafter = SimulatedDrafter(layout, self._clock, foresight=policy == ORACLE)
        self.engine = Engine(
            scheduler, SimulatedExecutor(layout.roofline, self._clock), design.gate(policy), self._drafter, self._clock
        )
        self.meter = ServiceRateMeter(design.target, scheduler.max_running)
        self.stepping = False

    @property
    def free_tokens(self) -> int:
        return self.engine.scheduler.pool.num_free * PAGE_SIZE

    def add(self, request: EngineRequest, offers: Offers) -> None:
        self._drafter.offers[request.id] = offers
        self.engine.add(request)

    def step(self, now: float) -> tuple[float, list[RequestUpdate]]:
        """When it ends, and what it will have yielded by then."""
        self._clock.now = now
        updates = self.engine.step()
        if step_record := self.engine.last_step:
            self.meter.observe(step_record, updates)
        return self._clock.now, updates
