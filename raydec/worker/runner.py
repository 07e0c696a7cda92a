"""Runs segments through a model and its caches."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raydec.core.plan import Segment
from raydec.models.batch import Batch, flatten
from raydec.models.capacity import Capacity
from raydec.models.decoder import Decoder, ExpertMlp
from raydec.worker.states import StateStore


class Passed(NamedTuple):
    hidden: Tensor | None
    sampled: Tensor  # the rows that need logits
    touched: Tensor
    tapped: Tensor | None  # [T, taps, H]


def _forward(model: Decoder, caches: list[Any], batch: Batch) -> Passed:
    touched, tapped = batch.tokens.new_zeros(1), list[Tensor]()
    hidden = model.forward(batch, caches, touched, tapped)
    return Passed(hidden, batch.sampled, touched, torch.stack(tapped, 1) if tapped and hidden is not None else None)


class Runner:
    def __init__(self, model: Decoder, capacity: Capacity) -> None:
        self.model, self.capacity = model, capacity
        self.ring_pages = capacity.ring_pages(model.spec.window) if model.spec.window else 0
        self._recurrent = model.spec.recurrent
        self.caches = [layer.mixer.new_cache(model.kernels, capacity, self.ring_pages) for layer in model.layers]
        self.expert_layers = max(sum(isinstance(layer.mlp, ExpertMlp) for layer in model.layers), 1)
        self.forward: Callable[[Batch], Passed] = partial(_forward, model, self.caches)
        self.states: StateStore | None = None

    def _copy_slot(self, source: int, target: int) -> None:
        for cache in self.caches:
            cache.copy_slot(source, target)

    def run(self, segments: list[Segment]) -> tuple[Tensor | None, Tensor]:
        """The logits of the sampled rows [R, V], if any, and the distinct experts touched, summed over layers.

        Only the last stage has logits, and only its rank 0 has all of their columns.
        """
        states = [segment.state for segment in segments if segment.state]
        for state in states:
            if state.restore is not None:
                self._copy_slot(state.restore, state.slot)
        batch = flatten(segments, self.ring_pages, self._recurrent)
        hidden, sampled, touched, tapped = self.forward(batch)
        if self.states and tapped is not None:
            self.states.add(batch.paged.slots.tolist(), tapped)
        for state in states:
            if state.save is not None:
                self._copy_slot(state.slot, state.save)
        if hidden is None or not (count := len(batch.sampled)):
            return None, touched
        if count != len(hidden):
            hidden = hidden.index_select(0, sampled[:count])
        return self.model.logits(hidden), touched
