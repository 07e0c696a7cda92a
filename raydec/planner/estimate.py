"""Estimates what a TP/PP layout holds and how fast it decodes under a steady load, and recommends a layout."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from raydec.core.errors import SetupError
from raydec.core.routing.depth_cap import depth_cap
from raydec.core.speculation.adaptive_gate import depth_share
from raydec.core.speculation.cost_model import BatchShape
from raydec.planner.assumptions import Assumptions
from raydec.planner.memory import count_memory
from raydec.planner.planned_model import PlannedModel
from raydec.planner.roofline import StepTimeBreakdown, build_roofline, decode_shape

VERIFY_COST_TOKENS = 8  # the cost of verifying a token is averaged over steps from 1 token up to this many
_MAX_PIPELINE_STAGES = 8  # the search for a layout that fits stops here


class SteadyLoad(NamedTuple):
    """A constant decode load on one replica. The field names are keys of a plan's JSON."""

    batch: int  # streams that decode at once
    context: int  # tokens per stream
    acceptance: float  # the probability that a draft token is accepted, given that those before it were


DEFAULT_LOAD = SteadyLoad(batch=1, context=4096, acceptance=0.8)


@dataclass(frozen=True, kw_only=True)
class SpeedEstimate:
    """The predicted speed of a load at one draft depth."""

    depth: int
    step_time: StepTimeBreakdown  # of the target's pass, without drafting
    draft_seconds: float
    active_experts: float  # per layer
    acceptance_length: float  # mean tokens per stream per step
    tokens_per_second: float  # of the whole batch
    speedup: float  # over the same batch with speculation off


class LayoutEstimate:
    """Combines the memory count and the roofline of a model in one TP/PP layout."""

    def __init__(self, model: PlannedModel, assumptions: Assumptions) -> None:
        self.model = model
        self.settings = model.settings
        self.assumptions = assumptions
        self.roofline = build_roofline(model, assumptions)
        self.memory = count_memory(model, assumptions)
        # The largest batch that the scheduler allows: every decoding stream needs a token of the step's budget.
        self.max_batch = min(self.settings.max_running, self.settings.max_batch_tokens)

    # Capacity

    def max_streams(self, context: int) -> int:
        """Returns how many streams of `context` tokens fit in memory at once."""
        if context > self.model.max_context:
            return 0
        streams = self.memory.max_streams(context)
        if self.settings.kv_cache_tokens:
            return min(streams, self.settings.kv_cache_tokens // context)
        return streams

    def fits(self, load: SteadyLoad) -> bool:
        return self.max_streams(load.context) >= load.batch

    def split(self, fleet_load: SteadyLoad) -> tuple[int, SteadyLoad]:
        """Returns the fewest replicas that run a fleet's load, and the load of the busiest. One, if no stream fits."""
        num_replicas = math.ceil(fleet_load.batch / (self.max_running(fleet_load.context) or fleet_load.batch))
        return num_replicas, fleet_load._replace(batch=math.ceil(fleet_load.batch / num_replicas))

    def max_running(self, context: int) -> int:
        """Returns how many streams of `context` tokens can run at once, within memory and the scheduler's limits."""
        return min(self.max_streams(context), self.max_batch)

    def cache_tokens(self, context: int) -> int:
        """Returns the KV cache's size in tokens, beside the state slots of the streams that can run at `context`."""
        tokens = self.memory.max_cache_tokens(max(self.max_running(context), 1))
        return min(tokens, self.settings.kv_cache_tokens or tokens)

    def max_context(self, typical_context: int) -> int:
        """Returns the longest single request that fits in a replica sized for streams of `typical_context` tokens."""
        return min(self.cache_tokens(typical_context), self.model.max_context)

    # Speed

    def _streams_per_step(self, batch: int) -> int:
        """With pipeline parallelism, the batch is split into one micro-batch per stage."""
        return -(-batch // self.settings.pp)

    def max_depth(self, batch: int) -> int:
        """Returns the deepest draft that the depth caps, the step's token budget and the drafter all allow."""
        budget_depth = max(self.settings.max_batch_tokens // self._streams_per_step(batch) - 1, 0)
        drafter_depth = self.model.drafter.max_drafts if self.model.drafter else None
        if self.settings.depth == "auto":
            budget_depth = min(budget_depth, depth_share(min(self._streams_per_step(batch), self.settings.max_running)))
        return min(depth_cap(self.settings, drafter_depth), budget_depth)

    def speed(self, load: SteadyLoad, depth: int) -> SpeedEstimate:
        """Predicts the speed when every step verifies `depth` draft tokens per stream."""
        streams = self._streams_per_step(load.batch)
        shape = decode_shape(streams, depth + 1, load.context)
        step_time = self.roofline.step_time(shape)
        draft_seconds = self.roofline.drafting_seconds(streams, depth, load.context)
        seconds = step_time.total + draft_seconds
        seconds_without_drafts = self.roofline.step_time(decode_shape(streams, 1, load.context)).total
        acceptance_length = sum(load.acceptance**position for position in range(depth + 1))
        return SpeedEstimate(
            depth=depth,
            step_time=step_time,
            draft_seconds=draft_seconds,
            active_experts=self.roofline.active_experts(streams, shape.num_tokens),
            acceptance_length=acceptance_length,
            tokens_per_second=load.batch * acceptance_length / seconds,
            speedup=acceptance_length * seconds_without_drafts / seconds,
        )

    def speeds_by_depth(self, load: SteadyLoad) -> list[SpeedEstimate]:
        return [self.speed(load, depth) for depth in range(self.max_depth(load.batch) + 1)]

    def best_speed(self, load: SteadyLoad) -> SpeedEstimate:
        return max(self.speeds_by_depth(load), key=lambda speed: speed.tokens_per_second)

    def served_speed(self, load: SteadyLoad) -> SpeedEstimate:
        """Predicts the speed at the depth that the server would use: the best, unless the settings fix one."""
        if self.settings.depth == "auto":
            return self.best_speed(load)
        return self.speed(load, self.max_depth(load.batch))

    def full_load_speed(self, load: SteadyLoad) -> SpeedEstimate | None:
        """Predicts the speed with as many streams as can run at the load's context, or None if none fits."""
        streams = self.max_running(load.context)
        return self.served_speed(load._replace(batch=streams)) if streams else None

    def verify_seconds_per_token(self, context: int) -> float:
        """Predicts the mean time that each draft token adds to one stream's step."""
        one_token = self.roofline.step_time(decode_shape(1, 1, context)).total
        many_tokens = self.roofline.step_time(decode_shape(1, VERIFY_COST_TOKENS, context)).total
        return (many_tokens - one_token) / (VERIFY_COST_TOKENS - 1)

    def prefill_seconds(self, prompt_tokens: int) -> float:
        """Predicts the chunked prefill of one prompt on an otherwise idle replica."""
        chunk_size = self.settings.max_batch_tokens
        seconds = 0.0
        for start in range(0, prompt_tokens, chunk_size):
            tokens = min(chunk_size, prompt_tokens - start)
            end = start + tokens
            shape = BatchShape(
                num_sequences=1,
                num_tokens=tokens,
                num_sampled=1 if end == prompt_tokens else 0,
                context_tokens=end,
                attention_pairs=tokens * (start + tokens // 2),
            )
            seconds += self.roofline.step_time(shape).total
        return seconds


def _can_shard(model: PlannedModel, tp: int, pp: int) -> bool:
    try:
        model.with_layout(tp, pp).check_layout()
    except SetupError:
        return False
    return True


def candidate_layouts(
    model: PlannedModel, assumptions: Assumptions, load: SteadyLoad, add_stages: bool = True
) -> list[LayoutEstimate]:
    """Estimates every power-of-two TP size within one host, smallest first.

    If the load doesn't fit the largest and `add_stages` is set, layouts with twice the pipeline stages follow,
    until one fits.
    """
    pp = model.settings.pp
    model.with_layout(1, pp).check_layout()
    powers_of_two = [1 << power for power in range(assumptions.host_gpus.bit_length())]
    tp_sizes = [tp for tp in powers_of_two if _can_shard(model, tp, pp)]
    layouts = [LayoutEstimate(model.with_layout(tp, pp), assumptions) for tp in tp_sizes]
    while add_stages and assumptions.on_gpu and not layouts[-1].fits(load):
        pp *= 2
        if pp > _MAX_PIPELINE_STAGES or not _can_shard(model, tp_sizes[-1], pp):
            break
        layouts.append(LayoutEstimate(model.with_layout(tp_sizes[-1], pp), assumptions))
    return layouts


def recommend_layout(layouts: list[LayoutEstimate], load: SteadyLoad) -> LayoutEstimate:
    """Among the layouts that fit the load, picks the one with the highest throughput per GPU at full load.

    If none fits, it picks the last, which is the largest.
    """

    def throughput_per_gpu(layout: LayoutEstimate) -> float:
        speed = layout.full_load_speed(load)
        return speed.tokens_per_second / layout.settings.num_ranks if speed else 0.0

    return max((layout for layout in layouts if layout.fits(load)), key=throughput_per_gpu, default=layouts[-1])


def cheapest_layout(layouts: list[LayoutEstimate], fleet_load: SteadyLoad) -> LayoutEstimate:
    """Picks the layout whose replicas run a fleet's load on the fewest GPUs, or the last if none holds a stream.

    A tie goes to the one with the fewest stages, whose replicas need the least of the network, and then to the fastest.
    """

    def cost(layout: LayoutEstimate) -> tuple[int, int, float]:
        num_replicas, load = layout.split(fleet_load)
        stream_speed = layout.served_speed(load).tokens_per_second / load.batch
        return num_replicas * layout.settings.num_ranks, layout.settings.pp, -stream_speed

    return min((layout for layout in layouts if layout.max_running(fleet_load.context)), key=cost, default=layouts[-1])
