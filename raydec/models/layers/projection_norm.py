"""MiniMax-M2's QK norm: one RMS norm over all query heads together, and another over all key heads."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from raydec.models.layers.attention import AttentionSpec
from raydec.models.layers.base import LoadContext
from raydec.models.process_group import ProcessGroup
from raydec.models.sharding import Shard, element_range
from raydec_kernels import Kernels


@dataclass(frozen=True, kw_only=True)
class ProjectionNorm:
    """Under TP, each rank gathers the others' queries and keys, takes both norms whole, and keeps its own heads."""

    shard: Shard
    group: ProcessGroup | None
    eps: float
    q_weight: Tensor  # [all heads * D]
    k_weight: Tensor  # [all KV heads * D]
    q_columns: range  # this rank's
    k_columns: range

    @classmethod
    def load(cls, spec: AttentionSpec, context: LoadContext) -> Self:
        q_weight, k_weight = context.parameters.read_norm_weight("qk_norm").tensor_split(
            [spec.num_heads * spec.head_dim]
        )
        return cls(
            shard=context.shard,
            group=context.group,
            eps=context.eps,
            q_weight=q_weight,
            k_weight=k_weight,
            q_columns=element_range(context.shard.local_range(spec.num_heads), spec.head_dim),
            k_columns=element_range(spec.local_kv_heads(context.shard), spec.head_dim),
        )

    def __call__(self, kernels: Kernels, qkv: Tensor) -> Tensor:
        """Returns this rank's QKV projection [T, columns] with its queries and keys normalised."""
        q_width = len(self.q_columns)
        qk_width = q_width + len(self.k_columns)
        q, k, v = qkv.tensor_split([q_width, qk_width], dim=1)
        if self.shard.tp_size > 1:
            assert self.group
            by_rank = self.group.all_gather(qkv[:, :qk_width].contiguous()).transpose(0, 1)  # [T, ranks, columns]
            ranks_per_kv_head = self.shard.tp_size * len(self.k_columns) // len(self.k_weight)
            q = by_rank[:, :, :q_width].flatten(1)
            k = by_rank[:, ::ranks_per_kv_head, q_width:].flatten(1)
        q = kernels.add_rms_norm(q, None, 0.0, self.q_weight, self.eps)[:, self.q_columns.start : self.q_columns.stop]
        k = kernels.add_rms_norm(k, None, 0.0, self.k_weight, self.eps)[:, self.k_columns.start : self.k_columns.stop]
        return torch.cat([q, k, v], dim=1)
