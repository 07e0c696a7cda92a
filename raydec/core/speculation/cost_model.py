"""What a step and a round of drafting cost, learnt while serving."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from raydec.core.estimator import TimeEstimator
from raydec.core.scheduling.graph_buckets import bucket_of
from raydec.core.scheduling.step_plan import StepPlan


class _Prior(NamedTuple):
    """A roofline. Only the ratios matter: the first timing sets the scale."""

    bytes: float  # a second
    flops: float
    row_seconds: float


_CPU, _GPU = _Prior(35e9, 250e9, 5e-5), _Prior(5e12, 5e14, 5e-6)
_STEP_SECONDS, _SEQUENCE_SECONDS, _CALL_SECONDS = 1e-3, 3e-5, 3e-4
# Arithmetic hides behind the reading of weights at first: each knee uncovers another share of it.
_KNEES, _SHARES = (0, 4, 8, 32), (0.1, 0.2, 0.4, 0.3)


@dataclass(frozen=True)
class ModelCost:
    """A model's work, in bytes read and floating-point operations."""

    dense_bytes: float  # read by every step
    token_flops: float
    head_flops: float
    kv_bytes: float  # a token of context
    attention_flops: float  # a (token, token of context) pair
    expert_bytes: float = 0.0  # one expert in every layer
    experts: int = 0
    top_k: int = 0
    on_gpu: bool = False  # where steps are padded to buckets
    block: int = 1  # rows that a drafter's pass has for each stream

    @property
    def prior(self) -> _Prior:
        return _GPU if self.on_gpu else _CPU


class BatchShape(NamedTuple):
    sequences: int
    tokens: int
    sampled: int
    context: int  # summed over the sequences
    pairs: int  # (token, token of context) pairs

    @classmethod
    def of(cls, plan: StepPlan) -> "BatchShape":
        segments = plan.segments
        return cls(
            len(segments),
            sum(len(s.tokens) for s in segments),
            sum(s.num_sampled + s.num_prompt_logprobs for s in segments),
            sum(s.start + len(s.tokens) for s in segments),
            sum(len(s.tokens) * (s.start + len(s.tokens) // 2) for s in segments),
        )

    def with_drafts(self, count: int, pairs: int) -> "BatchShape":
        return BatchShape(
            self.sequences, self.tokens + count, self.sampled + count, self.context + count, self.pairs + pairs
        )


class ExpertSpread:
    """How many distinct experts a step touches in a layer.

    Tokens share experts more than chance would have it, and those of one stream most. So a step counts
    as sequences^width * (tokens a sequence)^depth independent tokens, and both exponents are learnt.
    """

    def __init__(self, experts: int, top_k: int) -> None:
        self._experts = experts
        self._missed = 1 - top_k / experts if experts else 0.0  # by one token
        self._width, self._depth = 0.85, 0.75

    def predict(self, work: BatchShape) -> float:
        independent = work.sequences**self._width * (work.tokens / work.sequences) ** self._depth
        return self._experts * (1 - self._missed**independent)

    def observe(self, work: BatchShape, touched: float) -> None:
        if not self._missed or work.tokens == 1 or not 0 < touched < 0.93 * self._experts:
            return  # a step that touches nearly all says little
        wide, deep = math.log(work.sequences), math.log(work.tokens / work.sequences)
        independent = math.log(1 - touched / self._experts) / math.log(self._missed)
        nudge = 0.05 * (math.log(independent) - self._width * wide - self._depth * deep) / (wide**2 + deep**2)
        self._width = min(max(self._width + nudge * wide, 0.0), 1.2)
        self._depth = min(max(self._depth + nudge * deep, 0.0), 1.2)


class StepCostModel:
    def __init__(self, model: ModelCost) -> None:
        self._spread, self._padded = ExpertSpread(model.experts, model.top_k), model.on_gpu
        self._seconds = TimeEstimator(
            [
                _STEP_SECONDS + model.dense_bytes / model.prior.bytes,
                model.expert_bytes / model.prior.bytes,
                _SEQUENCE_SECONDS,
                model.prior.row_seconds,
                model.head_flops / model.prior.flops,
                model.kv_bytes / model.prior.bytes,
                model.attention_flops / model.prior.flops,
                *(share * model.token_flops / model.prior.flops for share in _SHARES),
            ]
        )

    def _amounts(self, work: BatchShape, experts: float) -> list[float]:
        sequences, tokens, sampled, context, pairs = work
        tokens = bucket_of(tokens) if self._padded else tokens
        past_knees = [max(tokens - knee, 0) for knee in _KNEES]
        return [1, experts, sequences, sampled, max(sampled - 8, 0), context, pairs, *past_knees]

    def predict(self, work: BatchShape, experts: float | None = None) -> float:
        return self._seconds.predict(self._amounts(work, self._spread.predict(work) if experts is None else experts))

    def observe(self, work: BatchShape, experts: float, seconds: float) -> None:
        self._spread.observe(work, experts)
        self._seconds.observe(self._amounts(work, experts), seconds)


class DraftCostModel:
    """The time of a draft model's passes and of the rows in them."""

    def __init__(self, model: ModelCost) -> None:
        self.block = model.block
        weights = model.dense_bytes + model.top_k * model.expert_bytes
        row = (model.token_flops + model.head_flops) / model.prior.flops
        self._seconds = TimeEstimator([_CALL_SECONDS, _STEP_SECONDS + weights / model.prior.bytes, row], spread=0.4)

    @staticmethod
    def _amounts(passes: float, rows: float) -> list[float]:
        return [1, passes, max(rows - 4 * passes, 0.1 * rows)]  # a pass's first rows are nearly free

    @property
    def row_seconds(self) -> float:
        return self._seconds.rates[2]

    def predict(self, passes: float, rows: float) -> float:
        return self._seconds.predict(self._amounts(passes, rows))

    def observe(self, passes: int, rows: int, seconds: float) -> None:
        self._seconds.observe(self._amounts(passes, rows), seconds)
