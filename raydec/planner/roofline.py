"""The seconds of a step. Each part takes the longer of reading its bytes and doing its arithmetic.

raydec/console/roofline.js has the same formulas for the browser, and a test holds the two equal.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from raydec.core.speculation.cost_model import BatchShape
from raydec.models.sharding import Shard, check_layout
from raydec.models.sizes import RankWork, rank_work
from raydec.models.spec import AttentionSpec, LayerSpec, MlaSpec, ModelSpec, MoeSpec
from raydec.planner.assumptions import Assumptions
from raydec.planner.memory import capacity_of
from raydec.planner.planned_model import PlannedModel

_SUM_BYTES = (16 << 10, 128 << 10, 1 << 20)  # at which an assumption gives a sum's time


class StepTimeBreakdown(NamedTuple):
    """Seconds."""

    dense: float
    experts: float
    attention: float
    compute: float  # the arithmetic that reading those three doesn't hide
    collectives: float
    overhead: float


@dataclass(frozen=True, kw_only=True)
class Pass:
    """A model's forward pass, through all of its stages."""

    work: RankWork
    kernels: int
    layers: int
    row_bytes: int  # of the residual stream
    logit_bytes: float  # a rank's share of a row
    tp: int = 1
    pp: int = 1


@dataclass(frozen=True)
class Roofline:
    assumed: Assumptions
    target: Pass
    drafter: Pass | None
    block: int  # rows that the drafter's pass has for each stream

    def experts_touched(self, work: RankWork, sequences: float, tokens: float) -> float:
        """In a layer. The form and the default exponents are the gate's own, in `ExpertSpread`."""
        if not work.experts:
            return 0.0
        assumed = self.assumed
        independent = sequences**assumed.width_exponent * (tokens / sequences) ** assumed.depth_exponent
        return float(work.experts * (1 - (1 - work.top_k / work.experts) ** independent))

    def _exchange(self, size: float, peers: int, ranks: int) -> float:
        """Each rank receives `size` bytes from each of its peers: sums are gathered, to be added in rank order."""
        assumed, (small, middle, large) = self.assumed, _SUM_BYTES
        link = assumed.link_gb if ranks <= assumed.host_gpus else assumed.network_gb
        measured = (
            assumed.sum_16k_us
            + (assumed.sum_128k_us - assumed.sum_16k_us) * (min(max(size, small), middle) - small) / (middle - small)
            + (assumed.sum_1m_us - assumed.sum_128k_us) * (min(max(size, middle), large) - middle) / (large - middle)
        )
        return max(measured, assumed.sum_16k_us + peers * size / (1e3 * link)) / 1e6

    def _collectives(self, model: Pass, step: BatchShape) -> float:
        residual, tp = step.tokens * model.row_bytes, model.tp
        seconds = (model.pp - 1) * self._exchange(residual, 1, tp * model.pp) if model.pp > 1 else 0.0
        if tp > 1:  # two sums a layer and the embedding's, then the logits
            seconds += (2 * model.layers + 1) * self._exchange(residual, tp - 1, tp)
            seconds += self._exchange(step.sampled * model.logit_bytes, tp - 1, tp) if step.sampled else 0.0
        return seconds

    def _pass(self, model: Pass, step: BatchShape, host_us: float) -> StepTimeBreakdown:
        assumed, work, (sequences, tokens, sampled, context, pairs) = self.assumed, model.work, step
        bandwidth = 1e9 * assumed.bandwidth_gb * assumed.bandwidth_efficiency
        flops = 1e12 * assumed.tflops * assumed.compute_efficiency
        loads = [  # bytes, and operations
            (work.dense_bytes, tokens * work.dense_flops),
            (work.head_bytes * bool(sampled), sampled * work.head_flops),
            (self.experts_touched(work, sequences, tokens) * work.expert_bytes, tokens * work.expert_flops),
            (sequences * work.recurrent_bytes, tokens * work.recurrent_flops),
        ]
        for cache in work.caches:
            window = cache.window or context
            loads.append((min(context, sequences * window) * cache.bytes, min(pairs, tokens * window) * cache.flops))
        dense, head, experts, *attention = [size / bandwidth for size, _ in loads]
        compute = sum([max(operations / flops - size / bandwidth, 0.0) for size, operations in loads])
        overhead = host_us + model.kernels * assumed.kernel_us + sequences * assumed.stream_us
        overhead += sampled * assumed.row_us
        return StepTimeBreakdown(
            dense + head, experts, sum(attention), compute, self._collectives(model, step), overhead / 1e6
        )

    def step(self, work: BatchShape) -> StepTimeBreakdown:
        return self._pass(self.target, work, self.assumed.step_us)

    def drafting_pass(self, streams: int, drafts: int, context: int, backlog: int = 0) -> float:
        """One pass that yields `drafts` tokens a stream, and first reads `backlog` rows. `context` is a stream's."""
        assert self.drafter
        rows = streams * self.block + backlog
        return sum(
            self._pass(self.drafter, BatchShape(streams, rows, streams * drafts, streams * context, rows * context), 0)
        )

    def drafting(self, streams: int, depth: int, context: int) -> float:
        if not depth:
            return 0.0
        passes, drafts = (1, depth) if self.block > 1 else (depth, 1)
        modelling = passes * self.drafting_pass(streams, drafts, context) if self.drafter else 0.0
        return self.assumed.draft_call_us / 1e6 + modelling


def decode_work(streams: int, tokens_each: int, context: int) -> BatchShape:
    tokens = streams * tokens_each
    return BatchShape(streams, tokens, tokens, streams * context, tokens * context)


def _kernels(layer: LayerSpec) -> int:
    """Those that models/layers/attention.py and models/decoder.py start, norms included."""
    attention, mlp = layer.attention, layer.mlp
    mixing = (
        5 + 2 * bool(attention.gate)
        if isinstance(attention, AttentionSpec)
        else 12
        if isinstance(attention, MlaSpec)
        else 7
    )
    return mixing + (7 + 2 * bool(mlp.shared_width) + 2 * mlp.shared_gate if isinstance(mlp, MoeSpec) else 3)


def _pass_of(spec: ModelSpec, shards: tuple[Shard, ...], element_bytes: int) -> Pass:
    return Pass(
        work=rank_work(spec, shards, element_bytes),
        kernels=sum(map(_kernels, spec.layers)) + 3,
        layers=len(spec.layers),
        row_bytes=4 * spec.hidden_size,
        logit_bytes=4 * spec.vocab_size / shards[0].tp_size,
        tp=shards[0].tp_size,
        pp=len(shards),
    )


def _within(model: Pass, reach: int | None) -> Pass:
    """Its full attention sees only so many tokens."""
    caches = tuple(replace(cache, window=cache.window or reach or 0) for cache in model.work.caches)
    return replace(model, work=replace(model.work, caches=caches))


def build_roofline(subject: PlannedModel, assumed: Assumptions) -> Roofline:
    settings, shape, cache_config = subject.settings, subject.drafter, capacity_of(subject, assumed.on_gpu)
    check_layout(subject.spec, settings.tp, settings.pp, settings.expert_parallel)
    shards = tuple(Shard(0, settings.tp, stage, settings.pp, settings.expert_parallel) for stage in range(settings.pp))
    target = _within(_pass_of(subject.spec, shards, cache_config.element_bytes), settings.resident_tokens)
    if shape is None:
        return Roofline(assumed, target, None, 1)
    drafter = _pass_of(shape.spec, (Shard(),), replace(cache_config, fp8=False).element_bytes)
    return Roofline(assumed, target, _within(drafter, settings.draft_context), shape.block)
