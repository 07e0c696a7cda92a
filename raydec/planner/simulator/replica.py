"""One replica: the real engine loop, scheduler and gate over simulated devices."""

from dataclasses import dataclass, replace
from functools import cached_property

from raydec.core.cost import Footprint
from raydec.core.gate import AdaptiveGate, FixedGate, Gate
from raydec.core.pages import PagePool
from raydec.core.request import DEFAULT_DRAFTER, Request, Update
from raydec.core.scaling import ServiceMeter
from raydec.core.scheduler import Scheduler
from raydec.engine.engine import Engine
from raydec.models.capacity import PAGE_SIZE, pages_for
from raydec.models.sizes import footprint
from raydec.planner.memory import capacity_of
from raydec.planner.prediction import Prediction
from raydec.planner.roofline import decode_work
from raydec.planner.simulator.acceptance import Offers
from raydec.planner.simulator.devices import Clock, Drafter, Ranks

OFF, AUTO, ORACLE = "off", "auto", "oracle"
_WARM_UP_TOKENS = (1, 4, 8, 2, 16, 1)  # the steps that a real gate has seen when its first request comes
Policy = str | int  # one of those, or a fixed depth


@dataclass(frozen=True)
class Design:
    """What all of a fleet's replicas are built from."""

    layout: Prediction
    max_running: int
    cache_tokens: int

    @cached_property
    def target(self) -> Footprint:
        return footprint(self.layout.subject.spec, capacity_of(self.layout.subject, self.layout.assumed.on_gpu))

    @cached_property
    def draft_models(self) -> dict[str, Footprint]:
        if (shape := self.layout.subject.drafter) is None:
            return {}
        capacity = replace(capacity_of(self.layout.subject, self.layout.assumed.on_gpu), fp8=False)
        return {DEFAULT_DRAFTER: replace(footprint(shape.spec, capacity), block=shape.block)}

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


class Replica:
    def __init__(self, design: Design, policy: Policy, now: float) -> None:
        layout, self._clock = design.layout, Clock(now)
        pool = PagePool(pages_for(design.cache_tokens), PAGE_SIZE, prefix_cache=False)  # no two prompts are alike
        scheduler = Scheduler(pool, layout.settings.max_batch_tokens, design.max_running, layout.settings.pp)
        self._drafter = Drafter(layout, self._clock, foresight=policy == ORACLE)
        self.engine = Engine(
            scheduler, Ranks(layout.roofline, self._clock), design.gate(policy), self._drafter, self._clock
        )
        self.meter = ServiceMeter(design.target, scheduler.max_running)
        self.stepping = False

    @property
    def free_tokens(self) -> int:
        return self.engine.scheduler.pool.free * PAGE_SIZE

    def add(self, request: Request, offers: Offers) -> None:
        self._drafter.offers[request.id] = offers
        self.engine.add(request)

    def step(self, now: float) -> tuple[float, list[Update]]:
        """When it ends, and what it will have yielded by then."""
        self._clock.now = now
        updates = self.engine.step()
        if played := self.engine.last_round:
            self.meter.observe(played, updates)
        return self._clock.now, updates
