"""The dense SwiGLU MLP."""

from dataclasses import dataclass

from torch import Tensor

from raydec.models.batch import ForwardBatch
from raydec_kernels import Kernels, PackedWeight


@dataclass(frozen=True)
class Mlp:
    """Computes down(silu(gate(x)) * up(x)). It takes the same arguments as `Moe`, and ignores the last two."""

    gate_up: PackedWeight  # packed as a SwiGLU pair, so its matmul applies the activation too
    down: PackedWeight

    def __call__(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, active_experts: Tensor) -> Tensor:
        return kernels.matmul(kernels.matmul(x, self.gate_up), self.down)
