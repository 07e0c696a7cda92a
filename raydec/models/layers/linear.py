"""A linear projection, which may fuse several of a checkpoint's matrices."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from raydec_kernels import Kernels, PackedWeight

# Weights whose outputs are concatenated. Fused matrices such as Q, K and V are packed into one weight, unless the
# checkpoint quantises them differently.
Linear = list["PackedWeight"]


def project(kernels: Kernels, x: Tensor, linear: Linear) -> Tensor:
    """Applies the projection and any bias: [T, inputs] to [T, outputs]."""
    if len(linear) == 1:
        return kernels.matmul(x, linear[0])
    import torch

    return torch.cat([kernels.matmul(x, weight) for weight in linear], dim=1)
