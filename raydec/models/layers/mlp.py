"""The dense SwiGLU MLP."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from raydec.models.layers.base import AnyMlpSpec, LayerSite, LoadContext
from raydec.models.weights.weight_map import WeightMap, biases_of, linear_slice, row_parallel

if TYPE_CHECKING:
    from torch import Tensor

    from raydec.models.batch import ForwardBatch
    from raydec_kernels import Kernels, PackedWeight


@dataclass(frozen=True)
class MlpSpec(AnyMlpSpec):
    intermediate_size: int
    bias: bool = False

    num_experts = 0
    top_k = 0

    def can_split(self, tp: int, expert_parallel: bool) -> bool:
        """Whether every rank would get at least one column. The split need not be even."""
        return tp <= self.intermediate_size

    def weight_map(self, site: LayerSite) -> WeightMap:
        return self.weight_map_at(f"{site.prefix}mlp.", site)

    def weight_map_at(self, prefix: str, site: LayerSite) -> WeightMap:
        local = site.shard.local_mlp_columns(self.intermediate_size)
        weight_map = {
            key: [linear_slice(f"{prefix}{key}_proj", self.intermediate_size, site.hidden_size, rows=local)]
            for key in ("gate", "up")
        }
        if self.bias:  # a SwiGLU pair has one bias: the gate's, followed by up's
            weight_map["gate_bias"] = biases_of(weight_map["gate"] + weight_map["up"])
        down_proj = linear_slice(f"{prefix}down_proj", site.hidden_size, self.intermediate_size, columns=local)
        return weight_map | row_parallel("down", down_proj, self.bias, site.shard)

    def load(self, context: LoadContext) -> Mlp:
        return Mlp(gate_up=context.parameters.pack_weight("gate", "up"), down=context.parameters.pack_weight("down"))

    def kernel_checks(self, cache_dtype: str, context_parallel: bool) -> set[str]:
        return set()

    @property
    def num_launches(self) -> int:
        return 3


@dataclass(frozen=True)
class Mlp:
    """Computes down(silu(gate(x)) * up(x)). It takes the same arguments as `Moe`, and ignores the last two."""

    gate_up: PackedWeight  # packed as a SwiGLU pair, so its matmul applies the activation too
    down: PackedWeight

    def __call__(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, active_experts: Tensor) -> Tensor:
        return kernels.matmul(kernels.matmul(x, self.gate_up), self.down)
