"""Runs segments through a model and its caches."""

from torch import Tensor

from raydec.core.plan import Segment
from raydec.models.batch import Batch, flatten
from raydec.models.capacity import Capacity
from raydec.models.decoder import Decoder, ExpertMlp

Passed = tuple[Tensor | None, Tensor, Tensor]  # final hidden states, the rows to sample, and experts touched


class Runner:
    def __init__(self, model: Decoder, capacity: Capacity) -> None:
        self.model, self.capacity = model, capacity
        self.ring_pages = capacity.ring_pages(model.spec.window) if model.spec.window else 0
        self._recurrent = model.spec.recurrent
        self.caches = [layer.mixer.new_cache(model.kernels, capacity, self.ring_pages) for layer in model.layers]
        self.expert_layers = max(sum(isinstance(layer.mlp, ExpertMlp) for layer in model.layers), 1)

    def _copy_slot(self, source: int, target: int) -> None:
        for cache in self.caches:
            cache.copy_slot(source, target)

    def _forward(self, batch: Batch) -> Passed:
        touched = batch.tokens.new_zeros(1)
        return self.model.forward(batch, self.caches, touched), batch.sampled, touched

    def run(self, segments: list[Segment]) -> tuple[Tensor | None, Tensor]:
        """The logits of the sampled rows [R, V], if any, and the distinct experts touched, summed over layers.

        Only the last stage has logits, and only its rank 0 has all of their columns.
        """
        states = [segment.state for segment in segments if segment.state]
        for state in states:
            if state.restore is not None:
                self._copy_slot(state.restore, state.slot)
        batch = flatten(segments, self.ring_pages, self._recurrent)
        hidden, sampled, touched = self._forward(batch)
        for state in states:
            if state.save is not None:
                self._copy_slot(state.slot, state.save)
        if hidden is None or not (count := len(batch.sampled)):
            return None, touched
        if count != len(hidden):
            hidden = hidden.index_select(0, sampled[:count])
        return self.model.logits(hidden), touched
