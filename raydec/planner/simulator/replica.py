"""A simulated replica: the server's own engine, scheduler and gate, over a simulated executor and drafter."""

from dataclasses import dataclass, replace
from functools import cached_property

from raydec.core.request import DEFAULT_DRAFTER, EngineRequest, RequestUpdate
from raydec.core.routing.service_rate import ServiceRateMeter
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.scheduling.step_sizer import StepSizer
from raydec.core.speculation.adaptive_gate import AdaptiveGate
from raydec.core.speculation.cost_model import ModelCost, StepCostModel
from raydec.core.speculation.gate import FixedGate, Gate
from raydec.engine.engine import Engine
from raydec.models.cache_config import PAGE_SIZE, pages_for
from raydec.models.sizes import model_cost
from raydec.planner.estimate import LayoutEstimate
from raydec.planner.memory import single_stream_cache_config
from raydec.planner.roofline import decode_shape
from raydec.planner.simulator.acceptance import DraftLookup
from raydec.planner.simulator.devices import SimulatedClock, SimulatedDrafter, SimulatedExecutor

# A speculation policy is a fixed draft depth, or one of the three names below.
Policy = str | int
OFF = "off"  # no speculation
AUTO = "auto"  # the server's adaptive gate
ORACLE = "oracle"  # drafts only the tokens that will be accepted, and does so in every step

_WARM_UP_STEP_TOKENS = (1, 4, 8, 2, 16, 1)  # the steps that a real gate has timed before its first request


@dataclass(frozen=True)
class ReplicaConfig:
    """The configuration that every replica of a simulated fleet shares."""

    layout: LayoutEstimate
    max_running: int
    cache_tokens: int

    @cached_property
    def target_cost(self) -> ModelCost:
        model = self.layout.model
        return model_cost(model.spec, single_stream_cache_config(model, self.layout.assumptions.on_gpu))

    @cached_property
    def draft_model_costs(self) -> dict[str, ModelCost]:
        model = self.layout.model
        if model.drafter is None:
            return {}
        cache_config = replace(single_stream_cache_config(model, self.layout.assumptions.on_gpu), dtype="auto")
        return {
            DEFAULT_DRAFTER: replace(
                model_cost(model.drafter.spec, cache_config), draft_block_size=model.drafter.block_size
            )
        }

    def build_gate(self, policy: Policy) -> Gate:
        """Builds the gate for a policy. An adaptive gate is warmed up, as at a real replica's start."""
        max_depth = self.layout.settings.max_depth
        if isinstance(policy, int):
            return FixedGate(policy)
        if policy != AUTO:
            return FixedGate(max_depth if policy == ORACLE else 0)
        gate = AdaptiveGate(self.target_cost, self.draft_model_costs, max_depth, self.layout.settings.pp)
        self.warm_up(gate.step_cost)
        return gate

    def warm_up(self, step_cost: StepCostModel) -> None:
        roofline = self.layout.roofline
        for tokens in _WARM_UP_STEP_TOKENS:
            shape = decode_shape(1, tokens, context=tokens)
            step_cost.observe(shape, roofline.active_experts(1, tokens), roofline.step_time(shape).total)


class SimulatedReplica:
    """An engine with a clock of its own, which the fleet simulator advances one step at a time."""

    def __init__(self, config: ReplicaConfig, policy: Policy, now: float, step_target_seconds: float | None) -> None:
        layout = config.layout
        self._clock = SimulatedClock(now)
        self._drafter = SimulatedDrafter(layout, self._clock, oracle=policy == ORACLE)
        pool = PagePool(pages_for(config.cache_tokens), PAGE_SIZE, prefix_cache=False)  # no prompts share a prefix
        sizer = StepSizer(config.target_cost, step_target_seconds)
        config.warm_up(sizer.step_cost)
        scheduler = Scheduler(pool, layout.settings.max_batch_tokens, config.max_running, layout.settings.pp, sizer)
        executor = SimulatedExecutor(layout.roofline, self._clock)
        self.engine = Engine(scheduler, executor, config.build_gate(policy), self._drafter, self._clock)
        self.meter = ServiceRateMeter(config.target_cost, scheduler.max_running)
        self.stepping = False  # the fleet simulator sets this while it has an event queued for the next step

    @property
    def free_tokens(self) -> int:
        return self.engine.scheduler.pool.num_free * PAGE_SIZE

    def add(self, request: EngineRequest, drafts: DraftLookup) -> None:
        self._drafter.add(request.id, drafts)
        self.engine.add(request)

    def step(self, now: float) -> tuple[float, list[RequestUpdate]]:
        """Runs one step that starts at `now`. Returns the time at which it ends, and its outputs."""
        self._clock.now = now
        updates = self.engine.step()
        if step_record := self.engine.last_step:
            self.meter.observe(step_record)
        return self._clock.now, updates
