"""Runs segments through a model and its caches."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raydec.core.scheduling.step_plan import Segment
from raydec.models.batch import ForwardBatch, build_batch
from raydec.models.capacity import CacheConfig
from raydec.models.decoder import Decoder, Moe
from raydec.worker.hidden_states import HiddenStateStore


class ForwardOutput(NamedTuple):
    hidden: Tensor | None
    sampled: Tensor  # the rows that need logits
    touched: Tensor
    tapped: Tensor | None  # [T, taps, H]


def _forward(model: Decoder, caches: list[Any], batch: ForwardBatch) -> ForwardOutput:
    touched, tapped = batch.tokens.new_zeros(1), list[Tensor]()
    hidden = model.forward(batch, caches, touched, tapped)
    return ForwardOutput(
        hidden, batch.sampled, touched, torch.stack(tapped, 1) if tapped and hidden is not None else None
    )


class ModelRunner:
    def __init__(self, model: Decoder, cache_config: CacheConfig) -> None:
        self.model, self.cache_config = model, cache_config
        self.ring_pages = cache_config.ring_pages(model.spec.window) if model.spec.window else 0
        self._recurrent = model.spec.recurrent
        self.caches = [
            layer.attention.new_cache(model.kernels, cache_config, self.ring_pages) for layer in model.layers
        ]
        self.expert_layers = max(sum(isinstance(layer.mlp, Moe) for layer in model.layers), 1)
        self.forward: Callable[[ForwardBatch], ForwardOutput] = partial(_forward, model, self.caches)
        self.hidden_states: HiddenStateStore | None = None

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
                self._copy_slot(state.restore, state.state_slot)
        batch = build_batch(segments, self.ring_pages, self._recurrent)
        hidden, sampled, touched, tapped = self.forward(batch)
        if self.hidden_states and tapped is not None:
            self.hidden_states.add(batch.paged.slot_mapping.tolist(), tapped)
        for state in states:
            if state.save is not None:
                self._copy_slot(state.state_slot, state.save)
        if hidden is None or not (count := len(batch.sampled)):
            return None, touched
        if count != len(hidden):
            hidden = hidden.index_select(0, sampled[:count])
        return self.model.logits(hidden), touched
