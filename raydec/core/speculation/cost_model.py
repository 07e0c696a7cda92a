"""Predicts how long a target step and a round of drafting take. Each starts from a roofline and learns from timings."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from raydec.core.estimator import TimeEstimator
from raydec.core.scheduling.graph_buckets import round_up_to_bucket
from raydec.core.scheduling.sequence import Sequence
from raydec.core.scheduling.step_plan import StepPlan
from raydec.core.speculation import tuning


@dataclass(frozen=True)
class ModelCost:
    """The work in a model's forward pass, in bytes read and floating-point operations."""

    dense_bytes: float  # per pass: all the weights except the routed experts
    token_flops: float  # per token, in the decoder layers' matmuls
    head_flops: float  # per row of logits
    kv_bytes: float  # per token of context
    attention_flops: float  # per pair of a query token and a context token
    expert_bytes: float = 0.0  # per active expert, summed over the MoE layers
    num_experts: int = 0  # routed experts per MoE layer
    top_k: int = 0
    on_gpu: bool = False  # steps on a GPU are padded to CUDA graph buckets
    draft_block_size: int = 1  # for a drafter, the rows per sequence in one pass; above 1 if it drafts a block at once

    @property
    def device_prior(self) -> tuning.DevicePrior:
        """The rough speed of the device that the model runs on."""
        return tuning.GPU_PRIOR if self.on_gpu else tuning.CPU_PRIOR


class BatchShape(NamedTuple):
    """The sizes of a batch that its step time depends on."""

    num_sequences: int
    num_tokens: int  # rows in the forward pass
    num_sampled: int  # rows that need logits
    context_tokens: int  # tokens whose keys and values are read, summed over the sequences
    attention_pairs: int  # pairs of a query token and a context token, which attention computes

    @classmethod
    def from_plan(cls, plan: StepPlan) -> "BatchShape":
        segments = plan.segments
        return cls(
            num_sequences=len(segments),
            num_tokens=sum(len(segment.tokens) for segment in segments),
            num_sampled=sum(segment.num_sampled + segment.num_prompt_logprobs for segment in segments),
            context_tokens=sum(segment.start + len(segment.tokens) for segment in segments),
            attention_pairs=sum(
                len(segment.tokens) * (segment.start + len(segment.tokens) // 2) for segment in segments
            ),
        )

    @classmethod
    def without_drafts(cls, decoding: list[Sequence], num_prefill_tokens: int = 0) -> "BatchShape":
        """Returns the shape of a step that decodes one token per sequence. Any prefill counts as one new prompt."""
        num_decodes = len(decoding)
        decode_context = sum(len(sequence.tokens) for sequence in decoding)
        return cls(
            num_sequences=num_decodes + 1 if num_prefill_tokens else num_decodes,
            num_tokens=num_decodes + num_prefill_tokens,
            num_sampled=num_decodes,
            context_tokens=decode_context + num_prefill_tokens,
            attention_pairs=decode_context + num_prefill_tokens**2 // 2,
        )

    def with_drafts(self, num_drafts: int, draft_pairs: int) -> "BatchShape":
        """Returns this shape with draft tokens and their attention pairs added. Negative numbers take them away."""
        sequences, tokens, sampled, context, pairs = self
        return BatchShape(
            sequences, tokens + num_drafts, sampled + num_drafts, context + num_drafts, pairs + draft_pairs
        )


class ActiveExpertModel:
    """Predicts how many distinct experts a step activates per MoE layer.

    If n tokens chose their experts independently, they would activate `E * (1 - (1 - top_k / E) ** n)` of E experts.
    Real tokens overlap more, and those of one sequence overlap most. So a step counts as
    `n = sequences ** a * (tokens per sequence) ** b` independent tokens, and both exponents are learnt.
    """

    def __init__(self, num_experts: int, top_k: int) -> None:
        self._num_experts = num_experts
        self._miss_probability = 1 - top_k / num_experts if num_experts else 0.0  # that one token skips a given expert
        self._sequence_exponent = tuning.INITIAL_SEQUENCE_EXPONENT
        self._depth_exponent = tuning.INITIAL_DEPTH_EXPONENT

    def predict(self, shape: BatchShape) -> float:
        tokens_per_sequence = shape.num_tokens / shape.num_sequences
        independent_tokens = shape.num_sequences**self._sequence_exponent * tokens_per_sequence**self._depth_exponent
        return self._num_experts * (1 - self._miss_probability**independent_tokens)

    def observe(self, shape: BatchShape, active_experts: float) -> None:
        """Moves both exponents by one normalised least-mean-squares step, in log space."""
        if not self._miss_probability or shape.num_tokens == 1:
            return  # the exponents make no difference
        if not 0 < active_experts < tuning.SATURATED_EXPERT_FRACTION * self._num_experts:
            return
        log_sequences = math.log(shape.num_sequences)
        log_depth = math.log(shape.num_tokens / shape.num_sequences)
        independent_tokens = math.log(1 - active_experts / self._num_experts) / math.log(self._miss_probability)
        error = (
            math.log(independent_tokens) - self._sequence_exponent * log_sequences - self._depth_exponent * log_depth
        )
        update = tuning.EXPONENT_LEARNING_RATE * error / (log_sequences**2 + log_depth**2)
        self._sequence_exponent = min(max(self._sequence_exponent + update * log_sequences, 0.0), tuning.MAX_EXPONENT)
        self._depth_exponent = min(max(self._depth_exponent + update * log_depth, 0.0), tuning.MAX_EXPONENT)


class StepCostModel:
    """Predicts the seconds of one step of the target from the shape of its batch."""

    def __init__(self, model: ModelCost) -> None:
        self._expert_model = ActiveExpertModel(model.num_experts, model.top_k)
        self._pads_to_buckets = model.on_gpu
        self._size_factors = dict.fromkeys(range(1, tuning.IRREGULAR_STEP_TOKENS + 1), 1.0)  # by number of tokens
        self._last_num_tokens = 0
        bandwidth, flops, sampled_row_seconds = model.device_prior
        # The seconds per unit of each term, in the order of `_amounts`.
        self._estimator = TimeEstimator(
            [
                tuning.PASS_OVERHEAD_SECONDS + model.dense_bytes / bandwidth,  # per step
                model.expert_bytes / bandwidth,  # per active expert
                tuning.SEQUENCE_OVERHEAD_SECONDS,  # per sequence
                sampled_row_seconds,  # per sampled row
                model.head_flops / flops,  # per compute-bound row of the LM head
                model.kv_bytes / bandwidth,  # per token of context
                model.attention_flops / flops,  # per attention pair
                *(fraction * model.token_flops / flops for fraction in tuning.BREAKPOINT_COMPUTE_FRACTIONS),
            ]
        )

    def _amounts(self, shape: BatchShape, active_experts: float) -> list[float]:
        sequences, tokens, sampled, context, pairs = shape
        if self._pads_to_buckets:
            tokens = round_up_to_bucket(tokens)
        head_rows = max(sampled - tuning.FREE_LM_HEAD_ROWS, 0)
        tokens_past_breakpoints = [max(tokens - start, 0) for start in tuning.BREAKPOINT_TOKENS]
        return [1, active_experts, sequences, sampled, head_rows, context, pairs, *tokens_past_breakpoints]

    def predict(self, shape: BatchShape, active_experts: float | None = None) -> float:
        """Returns the step's seconds. `active_experts` is predicted too, unless the step has run and it is known."""
        if active_experts is None:
            active_experts = self._expert_model.predict(shape)
        return self._estimator.predict(self._amounts(shape, active_experts)) * self._size_factors.get(
            shape.num_tokens, 1.0
        )

    def observe(self, shape: BatchShape, active_experts: float, seconds: float) -> None:
        self._expert_model.observe(shape, active_experts)
        size = shape.num_tokens
        # An error that follows a step of the same size says more about the machine's speed than about the size.
        if size in self._size_factors and self._last_num_tokens not in (0, size):
            error = seconds / self.predict(shape, active_experts)
            self._size_factors[size] *= (
                min(max(error, 1 / tuning.MAX_SIZE_ERROR), tuning.MAX_SIZE_ERROR) ** tuning.SIZE_FACTOR_LEARNING_RATE
            )
        self._last_num_tokens = size
        self._estimator.observe(self._amounts(shape, active_experts), seconds)


class DraftCostModel:
    """Predicts the seconds of one round of drafting from its forward passes and the total rows in them."""

    def __init__(self, model: ModelCost) -> None:
        self.block_size = model.draft_block_size
        bandwidth, flops, _ = model.device_prior
        weight_bytes = model.dense_bytes + model.top_k * model.expert_bytes
        pass_seconds = tuning.PASS_OVERHEAD_SECONDS + weight_bytes / bandwidth
        row_seconds = (model.token_flops + model.head_flops) / flops
        self._estimator = TimeEstimator(
            [tuning.DRAFTER_CALL_SECONDS, pass_seconds, row_seconds], weight_std=tuning.DRAFT_COST_RELATIVE_STD
        )
        self._num_rounds = 0

    @staticmethod
    def _amounts(num_passes: float, num_rows: float) -> list[float]:
        compute_bound_rows = num_rows - tuning.FREE_DRAFT_ROWS_PER_PASS * num_passes
        return [1, num_passes, max(compute_bound_rows, tuning.MIN_DRAFT_ROW_FRACTION * num_rows)]

    @property
    def row_seconds(self) -> float:
        """The time of one compute-bound row, which is the cost of prefilling one token."""
        return self._estimator.seconds_per_unit[2]

    def predict(self, num_passes: float, num_rows: float) -> float:
        return self._estimator.predict(self._amounts(num_passes, num_rows))

    def round_seconds(self, num_drafting: int, depth: int) -> float:
        """The time to draft this deep for this many sequences, whose context it has read."""
        if self.block_size > 1:
            return self.predict(1, num_drafting * self.block_size)
        return self.predict(depth, num_drafting * depth)

    def observe(self, num_passes: int, num_rows: int, seconds: float) -> None:
        self._num_rounds += 1
        is_routine = self._num_rounds > tuning.DRAFT_COST_WARM_UP_ROUNDS and (
            1 / tuning.MAX_ROUTINE_ERROR < seconds / self.predict(num_passes, num_rows) < tuning.MAX_ROUTINE_ERROR
        )
        if not is_routine or self._num_rounds % tuning.COST_UPDATE_EVERY_STEPS == 0:
            self._estimator.observe(self._amounts(num_passes, num_rows), seconds)
