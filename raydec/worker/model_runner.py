"""Runs a batch of segments through one rank's shard of a model."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor

from raydec.core.scheduling.step_plan import HostCopies, Segment
from raydec.models.batch import ForwardBatch, attention_indices, build_batch
from raydec.models.cache_config import CacheConfig, pages_for
from raydec.models.decoder import Decoder
from raydec.models.layers.moe import Moe
from raydec.worker.cuda_graphs import CaptureFunction
from raydec.worker.hidden_states import HiddenStateStore
from raydec.worker.host_cache import HostCache
from raydec.worker.page_tables import PageTables


class ForwardOutput(NamedTuple):
    """The device tensors that one forward pass gives. Under a CUDA graph they may have padding rows."""

    hidden: Tensor | None  # [T, H] the final hidden states; None except on the last pipeline stage
    logits_indices: Tensor  # [R] the rows that need logits
    active_experts: Tensor  # [1] distinct experts that were routed to, summed over the layers
    tapped: Tensor | None  # [T, taps, H] hidden states for learned drafters, if there are any
    logits: Tensor | None = None  # [T, V] for every row, if the pass included the head


def _forward(model: Decoder, caches: list[Any], batch: ForwardBatch) -> ForwardOutput:
    active_experts = batch.tokens.new_zeros(1)  # the model adds to it as it goes through its layers
    hidden, tapped = model.forward(batch, caches, active_experts)
    return ForwardOutput(hidden, batch.logits_indices, active_experts, tapped)


def forward_with_head(
    model: Decoder, forward: Callable[[ForwardBatch], ForwardOutput], max_rows: int, batch: ForwardBatch
) -> ForwardOutput:
    """Adds the logits of every row to the output of a batch of up to `max_rows`, so that a replay includes the head."""
    output = forward(batch)
    if output.hidden is None or len(output.hidden) > max_rows:
        return output
    return output._replace(logits=model.logits(output.hidden))


class ModelRunner:
    """Owns a model and the tensors of its caches, and turns segments into logits. A draft model has one too.

    `max_length` is the longest sequence, which by default is one that fills the cache.
    """

    def __init__(self, model: Decoder, cache_config: CacheConfig, max_length: int | None = None) -> None:
        self.model = model
        self.cache_config = cache_config
        self.ring_pages = cache_config.ring_pages(model.spec.sliding_window) if model.spec.sliding_window else 0
        self.caches = [
            layer.attention.new_cache(model.kernels, cache_config, self.ring_pages) for layer in model.layers
        ]
        table_width = pages_for(max_length) if max_length else cache_config.num_pages
        self.page_tables = PageTables(cache_config.max_running, table_width, model.kernels.device)
        # At least 1, since counts of active experts are divided by it.
        self.num_moe_layers = max(sum(1 for layer in model.layers if isinstance(layer.mlp, Moe)), 1)
        self.forward: Callable[[ForwardBatch], ForwardOutput] = partial(_forward, model, self.caches)
        self.hidden_states: HiddenStateStore | None = None  # set if anything reads this rank's hidden states
        self._recurrent = model.spec.has_recurrent_layers
        self._state_tensors = [tensor for cache in self.caches for tensor in cache.state_tensors()]
        self._host_snapshots = HostCache(self._state_tensors, cache_config.num_host_snapshots)

    def run(self, segments: list[Segment]) -> tuple[Tensor | None, Tensor]:
        """Runs one forward pass, as vLLM's `execute_model` does, but without sampling.

        Returns the logits [R, V], or None if no row needs any, and the active experts summed over the layers [1].
        Only the last pipeline stage has logits, and only its first rank has all of their columns.
        """
        if segments[0].host_copies:
            self._copy_with_host(*segments[0].host_copies)
        state_updates = [segment.state for segment in segments if segment.state]
        for update in state_updates:
            if update.restore_from is not None:
                self._copy_state_slot(update.restore_from, update.state_slot)

        segments = self.page_tables.update(segments)
        if self.hidden_states:
            self.hidden_states.copy_pending()
        hidden, logits_indices, active_experts, tapped, logits = self._run_forward(segments)
        if self.hidden_states and tapped is not None:
            indices = attention_indices(segments, [each.pages for each in segments], [0] * len(segments))
            self.hidden_states.add(indices.slot_mapping, tapped)

        for update in state_updates:
            if update.save_to is not None:
                self._copy_state_slot(update.state_slot, update.save_to)

        num_logits = sum(segment.num_sampled + segment.num_prompt_logprobs for segment in segments)
        if hidden is None or num_logits == 0:
            return None, active_experts
        rows = hidden if logits is None else logits
        if num_logits < sum(len(segment.tokens) for segment in segments):
            rows = rows.index_select(0, logits_indices[:num_logits])
        elif num_logits < rows.shape[0]:  # the rest are a CUDA graph's padding
            rows = rows[:num_logits]
        return self.model.logits(rows) if logits is None else rows, active_experts

    def _run_forward(self, segments: list[Segment]) -> ForwardOutput:
        return self.forward(build_batch(segments, self.ring_pages, self._recurrent, self.page_tables.table))

    def new_capture(self) -> CaptureFunction | None:
        """Returns a function that captures CUDA graphs in a memory pool of their own, if this runner uses graphs."""
        return None

    def _copy_state_slot(self, source: int, destination: int) -> None:
        for tensor in self._state_tensors:
            tensor[destination] = tensor[source]

    def _copy_with_host(self, pages: HostCopies | None, snapshots: HostCopies | None) -> None:
        if pages:
            if self.hidden_states:
                self.hidden_states.flush()
            self._host_pages.copy(pages)
        if snapshots:
            self._host_snapshots.copy(snapshots)

    @cached_property
    def _host_pages(self) -> HostCache:
        """A page's hidden states go with it, since a drafter reads them after a prefix hit."""
        tensors = [tensor for cache in self.caches for tensor in cache.page_tensors()]
        for _, table in self.hidden_states.projections.values() if self.hidden_states else ():
            tensors.append(table.rows.view(self.cache_config.num_pages, -1))
        return HostCache(tensors, self.cache_config.num_host_pages)
