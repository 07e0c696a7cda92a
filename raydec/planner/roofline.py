"""A roofline model of step time: each part of a forward pass takes the longer of its memory reads and its compute.

raydec/console/roofline.js repeats these formulas for the browser, and tests/planner/test_page.py checks that the
two agree.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from raydec.core.speculation.cost_model import BatchShape
from raydec.models.sharding import Shard, drafter_shards, target_shards
from raydec.models.sizes import RankWork, rank_work
from raydec.models.spec import ModelSpec
from raydec.planner.assumptions import Assumptions
from raydec.planner.memory import single_stream_cache_config
from raydec.planner.planned_model import PlannedModel

# The message sizes at which the assumptions give an all-reduce latency. Sizes between them are interpolated.
_ALL_REDUCE_BYTES = (16 << 10, 128 << 10, 1 << 20)
_ACTIVATION_BYTES = 4  # the residual stream and the logits are float32

# Triton launches in a decode step. A test compares their sum with the dry run's count.
_KERNELS_OUTSIDE_LAYERS = 6  # the embedding, the final norm, the head and the sampler
_TP_KERNELS_OUTSIDE_LAYERS = 2  # the embedding's sum and the logits' gather


class StepTimeBreakdown(NamedTuple):
    """The seconds that each part of a step takes. The field names are the keys of `parts_ms` in a plan's JSON."""

    dense: float  # reading the weights that every token uses, and the LM head
    experts: float  # reading the active experts' weights
    attention: float  # reading the KV cache and the recurrent state
    compute: float  # the compute that those reads don't hide
    collectives: float
    overhead: float  # host time, kernel launches and sampling

    @property
    def total(self) -> float:
        return sum(self)


@dataclass(frozen=True, kw_only=True)
class ForwardPassCost:
    """What one model's forward pass reads, computes and sends, on one TP rank of every pipeline stage."""

    work: RankWork
    num_kernels: int
    num_layers: int
    residual_bytes_per_token: int
    logit_bytes_per_row: float  # one TP rank's slice of the vocabulary
    tp: int = 1
    pp: int = 1


@dataclass(frozen=True)
class Roofline:
    """Predicts the time of the target's steps and of the drafter's passes, for one layout on one kind of device."""

    assumptions: Assumptions
    target: ForwardPassCost
    drafter: ForwardPassCost | None  # None when no model drafts
    draft_block_size: int  # rows per stream in a drafter's pass; 1 means that each draft token takes a pass

    def step_time(self, shape: BatchShape) -> StepTimeBreakdown:
        """Predicts one forward pass of the target over a batch of this shape."""
        return self._pass_time(self.target, shape, self.assumptions.step_us)

    def active_experts(self, sequences: float, tokens: float) -> float:
        """Predicts how many distinct experts of the target a step activates per layer."""
        return self._active_experts(self.target.work, sequences, tokens)

    def drafting_seconds(self, streams: int, depth: int, context: int) -> float:
        """Predicts the time to draft `depth` tokens for every stream, including the round trip to the drafter."""
        if not depth:
            return 0.0
        if not self.drafter:
            model_seconds = 0.0
        elif self.draft_block_size > 1:
            model_seconds = self.draft_pass_seconds(streams, depth, context)
        else:
            model_seconds = depth * self.draft_pass_seconds(streams, 1, context)
        return self.assumptions.draft_call_us / 1e6 + model_seconds

    def draft_pass_seconds(self, streams: int, drafts_per_stream: int, context: int, prefill_rows: int = 0) -> float:
        """Predicts one forward pass of the drafter.

        `context` is one stream's length. `prefill_rows` are extra rows that only bring the drafter's cache up to date.
        """
        assert self.drafter
        rows = streams * self.draft_block_size + prefill_rows
        shape = BatchShape(
            num_sequences=streams,
            num_tokens=rows,
            num_sampled=streams * drafts_per_stream,
            context_tokens=streams * context,
            attention_pairs=rows * context,
        )
        return self._pass_time(self.drafter, shape, host_us=0).total

    def _active_experts(self, work: RankWork, sequences: float, tokens: float) -> float:
        """Related tokens tend to pick the same experts, so the batch counts as fewer tokens that pick at random.

        The formula and the default exponents are those of the server's own cost model, in `ActiveExpertModel`.
        """
        if not work.experts:
            return 0.0
        assumptions = self.assumptions
        independent_tokens = sequences**assumptions.width_exponent * (tokens / sequences) ** assumptions.depth_exponent
        return float(work.experts * (1 - (1 - work.top_k / work.experts) ** independent_tokens))

    def _transfer_seconds(self, size: float, *, peers: int, ranks: int) -> float:
        """Predicts a collective in a group of `ranks`, in which a rank receives `size` bytes from each of `peers`.

        An all-reduce costs this much because it is an all-gather, followed by a sum in rank order.
        """
        assumptions = self.assumptions
        small, middle, large = _ALL_REDUCE_BYTES
        bytes_above_small = min(max(size, small), middle) - small
        bytes_above_middle = min(max(size, middle), large) - middle
        latency_bound_us = (
            assumptions.sum_16k_us
            + (assumptions.sum_128k_us - assumptions.sum_16k_us) * bytes_above_small / (middle - small)
            + (assumptions.sum_1m_us - assumptions.sum_128k_us) * bytes_above_middle / (large - middle)
        )
        gb_per_second = assumptions.link_gb if ranks <= assumptions.host_gpus else assumptions.network_gb
        bandwidth_bound_us = assumptions.sum_16k_us + peers * size / (1e3 * gb_per_second)
        return max(latency_bound_us, bandwidth_bound_us) / 1e6

    def _collective_seconds(self, cost: ForwardPassCost, shape: BatchShape) -> float:
        residual_bytes = shape.num_tokens * cost.residual_bytes_per_token
        seconds = 0.0
        if cost.pp > 1:  # each stage sends the residual to the next
            seconds += (cost.pp - 1) * self._transfer_seconds(residual_bytes, peers=1, ranks=cost.tp * cost.pp)
        if cost.tp > 1:
            num_all_reduces = 2 * cost.num_layers + 1  # after each attention and MLP, and after the embedding
            seconds += num_all_reduces * self._transfer_seconds(residual_bytes, peers=cost.tp - 1, ranks=cost.tp)
            if shape.num_sampled:
                logit_bytes = shape.num_sampled * cost.logit_bytes_per_row
                seconds += self._transfer_seconds(logit_bytes, peers=cost.tp - 1, ranks=cost.tp)
        return seconds

    def _bytes_and_flops(self, work: RankWork, shape: BatchShape) -> list[tuple[float, float]]:
        """Returns (bytes read, FLOPs) for the dense weights, LM head, experts, recurrent state and each KV cache."""
        sequences, tokens, sampled, context, pairs = shape
        parts = [
            (work.dense_bytes, tokens * work.dense_flops),
            (work.head_bytes if sampled else 0, sampled * work.head_flops),
            (self._active_experts(work, sequences, tokens) * work.expert_bytes, tokens * work.expert_flops),
            (sequences * work.recurrent_bytes, tokens * work.recurrent_flops),
        ]
        for cache in work.caches:
            window = cache.window or context
            parts.append((min(context, sequences * window) * cache.bytes, min(pairs, tokens * window) * cache.flops))
        return parts

    def _pass_time(self, cost: ForwardPassCost, shape: BatchShape, host_us: float) -> StepTimeBreakdown:
        assumptions = self.assumptions
        bytes_per_second = 1e9 * assumptions.bandwidth_gb * assumptions.bandwidth_efficiency
        flops_per_second = 1e12 * assumptions.tflops * assumptions.compute_efficiency
        parts = self._bytes_and_flops(cost.work, shape)
        dense, head, experts, *attention = [size / bytes_per_second for size, _ in parts]
        compute = sum([max(flops / flops_per_second - size / bytes_per_second, 0.0) for size, flops in parts])
        overhead_us = host_us + cost.num_kernels * assumptions.kernel_us + shape.num_sequences * assumptions.stream_us
        overhead_us += shape.num_sampled * assumptions.row_us
        return StepTimeBreakdown(
            dense=dense + head,
            experts=experts,
            attention=sum(attention),
            compute=compute,
            collectives=self._collective_seconds(cost, shape),
            overhead=overhead_us / 1e6,
        )


def decode_shape(streams: int, tokens_per_stream: int, context: int) -> BatchShape:
    """Returns the shape of a decode step in which every stream has `context` tokens, and every row is sampled."""
    tokens = streams * tokens_per_stream
    return BatchShape(
        num_sequences=streams,
        num_tokens=tokens,
        num_sampled=tokens,
        context_tokens=streams * context,
        attention_pairs=tokens * context,
    )


def count_kernels(spec: ModelSpec, tp: int) -> int:
    """Counts the kernels of one decode step on a GPU."""
    outside_layers = _KERNELS_OUTSIDE_LAYERS + (_TP_KERNELS_OUTSIDE_LAYERS if tp > 1 else 0)
    return sum(layer.attention.num_launches + layer.mlp.num_launches for layer in spec.layers) + outside_layers


def _forward_pass_cost(
    spec: ModelSpec, shards: tuple[Shard, ...], element_bytes: int, max_attended_tokens: int | None
) -> ForwardPassCost:
    """`shards` has one rank per pipeline stage. `max_attended_tokens` acts as a window on full-attention layers."""
    work = rank_work(spec, shards, element_bytes)
    caches = tuple(replace(cache, window=cache.window or max_attended_tokens or 0) for cache in work.caches)
    tp = shards[0].tp_size
    return ForwardPassCost(
        work=replace(work, caches=caches),
        num_kernels=count_kernels(spec, tp),
        num_layers=len(spec.layers),
        residual_bytes_per_token=_ACTIVATION_BYTES * spec.hidden_size,
        logit_bytes_per_row=_ACTIVATION_BYTES * spec.vocab_size / tp,
        tp=tp,
        pp=len(shards),
    )


def build_roofline(model: PlannedModel, assumptions: Assumptions) -> Roofline:
    """Builds the roofline for the layout in the model's settings. Raises SetupError if it can't be sharded that way."""
    settings = model.settings
    cache_config = single_stream_cache_config(model, assumptions.on_gpu)
    model.check_layout()
    shards = tuple(shard for shard in target_shards(settings) if shard.tp_rank == 0)
    target = _forward_pass_cost(model.spec, shards, cache_config.element_bytes, settings.resident_tokens)
    if model.drafter is None:
        return Roofline(assumptions, target, drafter=None, draft_block_size=1)
    drafter_element_bytes = replace(cache_config, dtype="auto").element_bytes  # the setting is the target's
    drafter_shard = drafter_shards(settings, model.drafter.reads_hidden_states)[0]
    drafter = _forward_pass_cost(model.drafter.spec, (drafter_shard,), drafter_element_bytes, settings.draft_context)
    return Roofline(assumptions, target, drafter, draft_block_size=model.drafter.block_size)
