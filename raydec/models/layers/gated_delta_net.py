"""Gated DeltaNet, the linear attention of Qwen3.5, and its recurrent state."""

from dataclasses import dataclass

import torch
from torch import Tensor

from raydec.models.batch import ForwardBatch
from raydec.models.cache_config import CacheConfig
from raydec.models.layers.linear import Linear, project
from raydec.models.spec import DeltaNetSpec
from raydec_kernels import DeltaRule, DeltaState, Kernels


@dataclass(frozen=True)
class RecurrentCache:
    """One layer's recurrent state and input log, for every state slot.

    An update to the state can't be undone, so a token is committed to it only once it is sure to stay. Until then its
    input row waits in the log. The next pass replays the accepted drafts from there, and the rejected ones are
    overwritten.
    """

    state: DeltaState

    def page_tensors(self) -> list[Tensor]:
        return []

    def state_tensors(self) -> list[Tensor]:
        """Returns all that a snapshot must copy. Each tensor has one row per state slot."""
        return [self.state.recurrent, self.state.input_log]


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    """One rank's heads of a Gated DeltaNet layer: a short convolution, the gated delta rule, and a gated RMS norm."""

    spec: DeltaNetSpec
    eps: float  # of the output norm
    in_proj: Linear  # to queries, keys, values, b (the update's strength) and a (the decay's input)
    rule: DeltaRule
    output_gate: Linear  # the checkpoint's in_proj_z
    output_norm: Tensor  # [value head size]
    out_proj: Linear

    def new_cache(self, kernels: Kernels, cache_config: CacheConfig, ring_pages: int) -> RecurrentCache:
        spec = self.spec
        num_slots = cache_config.num_state_slots
        num_local_heads = len(self.rule.decay_rates)
        log_rows = cache_config.log_rows(spec.conv_kernel_size)
        log_width = sum(weight.out_features for weight in self.in_proj)
        matrices = torch.empty(
            num_slots, num_local_heads, spec.key_head_dim, spec.value_head_dim, device=kernels.device
        )
        log = torch.empty(num_slots, log_rows, log_width, device=kernels.device)
        return RecurrentCache(DeltaState(matrices, log))

    def __call__(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, cache: RecurrentCache) -> Tensor:
        """[T, H] to [T, H]."""
        assert batch.state_spans is not None
        inputs = project(kernels, x, self.in_proj)
        output = kernels.gated_delta(inputs, batch.paged, batch.state_spans, self.rule, cache.state)
        normed = kernels.add_rms_norm(output.view(-1, self.spec.value_head_dim), None, 0.0, self.output_norm, self.eps)
        gated = kernels.gate(normed.view(len(x), -1), project(kernels, x, self.output_gate), "silu")
        return project(kernels, gated, self.out_proj)
