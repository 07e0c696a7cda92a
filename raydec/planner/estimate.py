"""One layout's speed under a steady load, from its roofline."""

from dataclasses import dataclass
from typing import NamedTuple

from raydec.core.errors import SetupError
from raydec.core.routing.depth_cap import depth_cap
from raydec.core.speculation.cost_model import BatchShape
from raydec.models.sharding import check_layout
from raydec.planner.assumptions import Assumptions
from raydec.planner.memory import count_memory
from raydec.planner.planned_model import PlannedModel
from raydec.planner.roofline import StepTimeBreakdown, build_roofline, decode_work

_TAXED_TOKENS = 8
_MOST_STAGES = 8


class Load(NamedTuple):
    batch: int  # streams decoding at once in a replica
    context: int  # each one's
    acceptance: float  # each draft's chance, given that those before it were accepted


DEFAULT_LOAD = Load(batch=1, context=4096, acceptance=0.8)


@dataclass(frozen=True)
class Speed:
    depth: int
    step: StepTimeBreakdown
    draft_seconds: float
    experts: float
    acceptance_length: float
    tokens_per_second: float  # of the whole batch
    speedup: float  # over the same batch undrafted


class LayoutEstimate:
    def __init__(self, subject: PlannedModel, assumed: Assumptions) -> None:
        self.subject, self.settings, self.assumed = subject, subject.settings, assumed
        self.roofline, self.memory = build_roofline(subject, assumed), count_memory(subject, assumed)
        self.most_running = min(self.settings.max_running, self.settings.max_batch_tokens)

    def streams(self, context: int) -> int:
        """That memory holds at once."""
        if context > self.subject.longest:
            return 0
        streams, cache = self.memory.streams(context), self.settings.kv_cache_tokens
        return min(streams, cache // context) if cache else streams

    def holds(self, load: Load) -> bool:
        return self.streams(load.context) >= load.batch

    def running(self, context: int) -> int:
        return min(self.streams(context), self.most_running)

    def cache_tokens(self, context: int) -> int:
        """Beside the slots of the streams that can run at this context."""
        tokens = self.memory.cache_tokens(max(self.running(context), 1))
        return min(tokens, self.settings.kv_cache_tokens or tokens)

    def longest_context(self, context: int) -> int:
        return min(self.cache_tokens(context), self.subject.longest)

    def _streams_a_step(self, batch: int) -> int:
        """Each stage has a share of the batch, and a stream's next step waits for all of the stages."""
        return -(-batch // self.settings.pp)

    def deepest(self, batch: int) -> int:
        """That the router's cap, the step's budget and the drafter allow."""
        budget = max(self.settings.max_batch_tokens // self._streams_a_step(batch) - 1, 0)
        most = self.subject.drafter.most_drafts if self.subject.drafter else None
        return min(depth_cap(self.settings, most, batch), budget)

    def speed(self, load: Load, depth: int) -> Speed:
        roofline, streams = self.roofline, self._streams_a_step(load.batch)
        step = roofline.step(work := decode_work(streams, depth + 1, load.context))
        drafting = roofline.drafting(streams, depth, load.context)
        length = sum(load.acceptance**place for place in range(depth + 1))
        seconds, plain = sum(step) + drafting, sum(roofline.step(decode_work(streams, 1, load.context)))
        experts = roofline.experts_touched(roofline.target.work, streams, work.tokens)
        return Speed(depth, step, drafting, experts, length, load.batch * length / seconds, length * plain / seconds)

    def by_depth(self, load: Load) -> list[Speed]:
        return [self.speed(load, depth) for depth in range(self.deepest(load.batch) + 1)]

    def best(self, load: Load) -> Speed:
        return max(self.by_depth(load), key=lambda speed: speed.tokens_per_second)

    def served(self, load: Load) -> Speed:
        """At the best depth, unless the settings fix one."""
        return self.best(load) if self.settings.depth == "auto" else self.speed(load, self.deepest(load.batch))

    def full_load(self, load: Load) -> Speed | None:
        streams = self.running(load.context)
        return self.served(load._replace(batch=streams)) if streams else None

    def verify_seconds(self, context: int) -> float:
        """The mean cost of each extra token from 1 to 8 in one stream."""
        one, many = (sum(self.roofline.step(decode_work(1, tokens, context))) for tokens in (1, _TAXED_TOKENS))
        return (many - one) / (_TAXED_TOKENS - 1)

    def prefill_seconds(self, prompt: int) -> float:
        """Of one prompt alone, in chunks that follow each other."""
        chunk, seconds = self.settings.max_batch_tokens, 0.0
        for start in range(0, prompt, chunk):
            count = min(chunk, prompt - start)
            work = BatchShape(1, count, start + count == prompt, start + count, count * (start + count // 2))
            seconds += sum(self.roofline.step(work))
        return seconds


def _splits(subject: PlannedModel, tp: int, pp: int) -> bool:
    try:
        check_layout(subject.spec, tp, pp, subject.settings.expert_parallel)
    except SetupError:
        return False
    return True


def compare_layouts(
    subject: PlannedModel, assumed: Assumptions, load: Load, more_stages: bool = True
) -> list[LayoutEstimate]:
    """Each tp within a host. Where none of those holds the load, more stages of the widest until one does."""
    pp = subject.settings.pp
    check_layout(subject.spec, 1, pp, subject.settings.expert_parallel)
    sizes = [1 << power for power in range(assumed.host_gpus.bit_length()) if _splits(subject, 1 << power, pp)]
    layouts = [LayoutEstimate(subject.laid_out(tp, pp), assumed) for tp in sizes]
    while more_stages and assumed.on_gpu and not layouts[-1].holds(load):
        if (pp := 2 * pp) > _MOST_STAGES or not _splits(subject, sizes[-1], pp):
            break
        layouts.append(LayoutEstimate(subject.laid_out(sizes[-1], pp), assumed))
    return layouts


def recommend(layouts: list[LayoutEstimate], load: Load) -> LayoutEstimate | None:
    """Of those that hold the load, the one whose GPUs each yield most when it is full."""

    def yield_a_gpu(layout: LayoutEstimate) -> float:
        full = layout.full_load(load)
        return full.tokens_per_second / layout.settings.ranks if full else 0.0

    return max((each for each in layouts if each.holds(load)), key=yield_a_gpu, default=None)
