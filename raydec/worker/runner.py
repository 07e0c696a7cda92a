"""Runs segments through a model and its caches."""

from torch import Tensor

from raydec.core.plan import Segment
from raydec.models.batch import flatten
from raydec.models.capacity import Capacity
from raydec.models.decoder import Decoder, ExpertMlp


class Runner:
    def __init__(self, model: Decoder, capacity: Capacity) -> None:
        self.model = model
        self._ring_pages = capacity.ring_pages(model.spec.window) if model.spec.window else 0
        self._recurrent = model.spec.recurrent
        self.caches = [layer.mixer.new_cache(model.kernels, capacity, self._ring_pages) for layer in model.layers]
        self._expert_layers = max(sum(isinstance(layer.mlp, ExpertMlp) for layer in model.layers), 1)

    def _copy_slot(self, source: int, target: int) -> None:
        for cache in self.caches:
            cache.copy_slot(source, target)

    def run(self, segments: list[Segment]) -> tuple[Tensor | None, float]:
        """The logits of the sampled rows [R, V], if any, and the distinct experts touched in a mean layer.

        Only the last stage has logits, and only its rank 0 has all of their columns.
        """
        states = [segment.state for segment in segments if segment.state]
        for state in states:
            if state.restore is not None:
                self._copy_slot(state.restore, state.slot)
        batch = flatten(segments, self._ring_pages, self._recurrent)
        touched = batch.tokens.new_zeros(1)
        hidden = self.model.forward(batch, self.caches, touched)
        for state in states:
            if state.save is not None:
                self._copy_slot(state.slot, state.save)
        experts = touched.item() / self._expert_layers
        if hidden is None or not len(batch.sampled):
            return None, experts
        if batch.sampled.shape != batch.tokens.shape:
            hidden = hidden.index_select(0, batch.sampled)
        return self.model.logits(hidden), experts
