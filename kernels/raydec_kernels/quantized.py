"""One form for every quantised matrix, whichever checkpoint format it came from."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

INT4, FP4, FP8 = "int4", "fp4", "fp8"
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True, slots=True)
class Quantized:
    """A weight is its code's value, times its group's scale, times its row's factor.

    A byte holds two 4-bit codes, the earlier in its low bits, and their groups are multiples of 8.
    An INT4 code's value is the code less its group's zero. FP4 is E2M1, and FP8 is E4M3.
    """

    kind: str
    codes: Tensor  # uint8 [outputs, inputs or inputs / 2]
    scales: Tensor  # [outputs, groups] float32, bfloat16, float8_e4m3fn, or uint8 for 2^(byte - 127)
    factors: Tensor  # float32 [outputs]
    zeros: Tensor | None = None  # uint8 [outputs, groups]; None means 8

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * (1 if self.kind == FP8 else 2)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.codes, self.scales, self.factors, self.zeros) if part is not None)


Matrix = Tensor | Quantized


def form_of(matrix: Matrix) -> Any:
    """Equal for matrices that can be joined, or packed as one weight."""
    if isinstance(matrix, Tensor):
        return matrix.shape[1:]
    return matrix.kind, matrix.shape[1], matrix.scales.shape[1], matrix.scales.dtype, matrix.zeros is None


def join(matrices: list[Any]) -> Matrix:
    """One above another."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat(matrices)
    codes, scales, factors = (torch.cat([getattr(m, key) for m in matrices]) for key in ("codes", "scales", "factors"))
    zeros = None if first.zeros is None else torch.cat([matrix.zeros for matrix in matrices])
    return Quantized(first.kind, codes, scales, factors, zeros)


def scales_of(stored: Tensor) -> Tensor:
    """In float32."""
    return (stored.int() << 23).view(torch.float32) if stored.dtype == torch.uint8 else stored.float()


def dequantize(matrix: Matrix) -> Tensor:
    """float32 [outputs, inputs]."""
    if isinstance(matrix, Tensor):
        return matrix.float()
    codes, scales = matrix.codes, matrix.scales
    if matrix.kind == FP8:
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        values = torch.stack([codes & 15, codes >> 4], dim=-1).float()
    if matrix.kind == FP4:
        values = values.new_tensor([*_E2M1, *(-value for value in _E2M1)])[values.long()]
    values = values.view(*scales.shape, -1)
    if matrix.kind == INT4:
        values = values - (8 if matrix.zeros is None else matrix.zeros[..., None])
    return (values * scales_of(scales)[..., None]).flatten(1) * matrix.factors[:, None]
