"""From a learned drafter's final states to logits and confidences."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from raydec.models.layers.attention import Linear, project
from raydec_kernels import Kernels, PackedWeight

NEAREST = 1e-4  # to 0 or 1, for a probability that becomes a logit


def odds_of(probability: float) -> float:
    """Its logit."""
    probability = min(max(probability, NEAREST), 1 - NEAREST)
    return math.log(probability / (1 - probability))


@dataclass(frozen=True)
class Markov:
    """DSpark's bias on the logits, by the token before."""

    table: PackedWeight
    out: Linear


@dataclass(frozen=True)
class Selector:
    """DFlash2's choice among the best few tokens, by how each follows the token before."""

    candidates: int
    predecessors: PackedWeight
    successors: PackedWeight
    projection: Linear


@dataclass(frozen=True)
class Confidence:
    """The logit of a draft's chance is a sum of terms: of its state, of the token before, and of its probability."""

    state: PackedWeight
    by_previous: list[float] | None
    by_probability: float

    def chance(self, from_state: float, previous: int, probability: float) -> float:
        logit = from_state + self.by_probability * odds_of(probability)
        return 0.5 + 0.5 * math.tanh((logit + (self.by_previous[previous] if self.by_previous else 0.0)) / 2)


@dataclass(frozen=True, kw_only=True)
class Head:
    kernels: Kernels
    weight: PackedWeight
    tokens: Tensor | None  # the target's id for each column, if the vocabulary is reduced
    softcap: float
    scale: float
    markov: Markov | None
    selector: Selector | None
    confidence: Confidence | None

    @property
    def follows_tokens(self) -> bool:
        """Whether a row's logits must wait for the token before."""
        return bool(self.markov or self.selector)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.kernels.matmul(hidden, self.weight)
        logits = logits if self.scale == 1 else logits.mul_(self.scale)
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def after(self, previous: Tensor, logits: Tensor, hidden: Tensor) -> Tensor:
        kernels, selector = self.kernels, self.selector
        if self.markov:
            logits = logits + project(kernels, kernels.embed(previous, self.markov.table, 1.0), self.markov.out)
        if selector:
            best, columns = logits.topk(selector.candidates)
            candidates = columns if self.tokens is None else self.tokens[columns]
            query = kernels.embed(previous, selector.predecessors, 1.0) * project(kernels, hidden, selector.projection)
            keys = kernels.embed(candidates.flatten(), selector.successors, 1.0).view(*columns.shape, -1)
            logits = torch.full_like(logits, -torch.inf).scatter_(1, columns, best + (keys * query[:, None]).sum(-1))
        return logits
