"""Gated DeltaNet, the linear attention of Qwen3.5, and its recurrent state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from raydec.models.layers.base import AnyAttentionSpec, CacheCost, LayerSite, LoadContext
from raydec.models.layers.linear import Linear, project
from raydec.models.sharding import Shard, element_range
from raydec.models.weights.tensor_slice import TensorSlice, slice_of
from raydec.models.weights.weight_map import WeightMap, linear_slice

if TYPE_CHECKING:
    from torch import Tensor

    from raydec.models.batch import ForwardBatch
    from raydec.models.cache_config import CacheConfig
    from raydec_kernels import DeltaRule, DeltaState, Kernels

_FLOAT32_BYTES = 4


def _split_by_head(name: str, sizes: list[int], num_heads: int, heads: range, inputs: int) -> list[list[TensorSlice]]:
    """For a matrix in which each head has parts of these `sizes`, returns each part's slices for the given heads."""
    parts = []
    for index, size in enumerate(sizes):
        starts = (head * sum(sizes) + sum(sizes[:index]) for head in heads)
        parts.append([linear_slice(name, num_heads * sum(sizes), inputs, range(it, it + size)) for it in starts])
    return parts


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(AnyAttentionSpec):
    """Gated DeltaNet: linear attention, which keeps a recurrent state of fixed size instead of a KV cache."""

    num_key_heads: int  # queries have as many
    num_heads: int  # value heads, a multiple of the key heads
    key_head_dim: int
    value_head_dim: int
    conv_kernel_size: int  # of the causal convolution over queries, keys and values, in tokens
    fused_by_key_head: bool = False  # Qwen3-Next's in_proj_qkvz and in_proj_ba hold all of one key head's rows together

    sliding_window = 0
    is_recurrent = True

    def can_split(self, tp: int, expert_parallel: bool) -> bool:
        return self.num_key_heads % tp == 0

    def weight_map(self, site: LayerSite) -> WeightMap:
        prefix = f"{site.prefix}linear_attn."
        hidden_size = site.hidden_size
        key_heads = site.shard.local_range(self.num_key_heads)
        value_heads = site.shard.local_range(self.num_heads)
        key_size = self.num_key_heads * self.key_head_dim
        value_size = self.num_heads * self.value_head_dim
        value_rows = element_range(value_heads, self.value_head_dim)
        # in_proj_qkv and conv1d have the channels of all queries, then all keys, then all values.
        num_channels = 2 * key_size + value_size
        qkv_rows = [
            element_range(key_heads, self.key_head_dim),
            element_range(key_heads, self.key_head_dim, offset=key_size),
            element_range(value_heads, self.value_head_dim, offset=2 * key_size),
        ]
        if self.fused_by_key_head:
            group = self.num_heads // self.num_key_heads  # value heads for each key head
            sizes = [self.key_head_dim] * 2 + [group * self.value_head_dim] * 2
            *qkv, z = _split_by_head(f"{prefix}in_proj_qkvz", sizes, self.num_key_heads, key_heads, hidden_size)
            b, a = _split_by_head(f"{prefix}in_proj_ba", [group] * 2, self.num_key_heads, key_heads, hidden_size)
        else:
            qkv = [[linear_slice(f"{prefix}in_proj_qkv", num_channels, hidden_size, rows=rows)] for rows in qkv_rows]
            z = [linear_slice(f"{prefix}in_proj_z", value_size, hidden_size, rows=value_rows)]
            b, a = ([linear_slice(f"{prefix}in_proj_{it}", self.num_heads, hidden_size, value_heads)] for it in "ba")
        return {
            "in_proj": [part for parts in (*qkv, b, a) for part in parts],
            "output_gate": z,
            "conv1d": [
                slice_of(f"{prefix}conv1d.weight", num_channels, 1, self.conv_kernel_size, rows=rows)
                for rows in qkv_rows
            ],
            "A_log": [slice_of(f"{prefix}A_log", self.num_heads, rows=value_heads)],
            "dt_bias": [slice_of(f"{prefix}dt_bias", self.num_heads, rows=value_heads)],
            "output_norm": [slice_of(f"{prefix}norm.weight", self.value_head_dim)],
            "output": [linear_slice(f"{prefix}out_proj", hidden_size, value_size, columns=value_rows)],
        }

    def load(self, context: LoadContext) -> GatedDeltaNet:
        from raydec_kernels import DeltaRule

        parameters = context.parameters
        rule = DeltaRule(
            num_key_heads=self.num_key_heads // context.shard.tp_size,
            conv_weight=parameters.read_vector("conv1d").view(-1, self.conv_kernel_size).T.contiguous(),
            decay_rates=parameters.read_vector("A_log").exp(),
            dt_bias=parameters.read_vector("dt_bias"),
        )
        return GatedDeltaNet(
            spec=self,
            eps=context.eps,
            in_proj=parameters.pack_linear("in_proj"),
            rule=rule,
            output_gate=parameters.pack_linear("output_gate"),
            output_norm=parameters.read_vector("output_norm"),  # `norm_weight_offset` applies to all norms but this
            out_proj=parameters.pack_linear("output"),
        )

    def cache_cost(self, shard: Shard) -> CacheCost:
        return CacheCost(state_elements=self.num_heads // shard.tp_size * self.key_head_dim * self.value_head_dim)

    def recurrent_slot_bytes(self, shard: Shard, cache_config: CacheConfig) -> int:
        """The recurrent state, and the log of inputs: q and k, then v, b and a."""
        log_width = 2 * self.num_key_heads * self.key_head_dim + self.num_heads * (self.value_head_dim + 2)
        log_elements = cache_config.log_rows(self.conv_kernel_size) * log_width // shard.tp_size
        return _FLOAT32_BYTES * (self.cache_cost(shard).state_elements + log_elements)

    def kernel_checks(self, cache_dtype: str, context_parallel: bool) -> set[str]:
        return {"delta"}

    @property
    def num_launches(self) -> int:
        return 8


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
        import torch

        from raydec_kernels import DeltaState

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
