"""A slice of a parameter, and the tensors that a checkpoint stores it as."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from raydec.core.errors import SetupError
from raydec.models.weights.quantization_config import QuantScheme

FLOATS = ("BF16", "F16", "F32")
ON_LOAD_GROUP = 32


@dataclass(frozen=True)
class TensorSlice:
    """What a rank reads of a matrix [outputs, inputs], or of a vector. For experts, `shape` is one expert's."""

    name: str
    shape: tuple[int, ...]
    rows: range
    columns: range
    linear: bool = False  # a projection, which may be quantised
    experts: range | None = None
    stacked: int = 0  # experts in the one tensor; with 0, {} in the name stands for each
    transposed: bool = False  # while it is unquantised

    @property
    def copies(self) -> int:
        return 1 if self.experts is None else len(self.experts)

    @property
    def elements(self) -> int:
        return self.copies * len(self.rows) * len(self.columns)

    def name_of(self, expert: int | None) -> str:
        return self.name.format(expert)

    def group(self, scheme: QuantScheme) -> int:
        """The inputs that share a scale in this slice, which may cut the checkpoint's groups."""
        if not scheme.block[1]:
            group = len(self.columns)
        else:
            group = math.gcd(scheme.block[1], self.columns.start, len(self.columns))
        if scheme.kind != "fp8" and (group % 8 or self.columns.start % 8):
            raise SetupError(
                f"the 4-bit tensor {self.name_of(0)} can't be cut into slices of {len(self.columns)} inputs, "
                "only into multiples of 8; use another tp, or expert_parallel"
            )
        return group

    def packed_bytes(self, scheme: QuantScheme, float_bytes: int) -> int:
        scale_bytes = 1 if scheme.scale_type else 4 if scheme.kind == "fp8" else float_bytes
        codes, groups = len(self.columns) // (1 if scheme.kind == "fp8" else 2), len(self.columns) // self.group(scheme)
        return self.copies * len(self.rows) * (codes + groups * (scale_bytes + bool(scheme.zeros)) + 4)


def part(
    name: str, *shape: int, rows: range | None = None, columns: range | None = None, linear: bool = False
) -> TensorSlice:
    return TensorSlice(name, shape, rows or range(shape[0]), columns or range(math.prod(shape[1:])), linear)


class Stored(NamedTuple):
    suffix: str
    shape: tuple[int, ...]
    types: tuple[str, ...]


def stored_as(part: TensorSlice, scheme: QuantScheme | None) -> list[Stored]:
    stack = (part.stacked,) if part.stacked else ()
    if scheme is None:
        return [Stored("", (*stack, *(reversed(part.shape) if part.transposed else part.shape)), FLOATS)]
    outputs, inputs = part.shape
    grid = [-(-size // block) if block else 1 for size, block in zip(part.shape, scheme.block, strict=True)]
    width, code_type = {"int4": (inputs // 8, "I32"), "fp4": (inputs // 2, "U8"), "fp8": (inputs, "F8_E4M3")}[
        scheme.kind
    ]
    row = (inputs // 32, 16) if scheme.codes == "_blocks" else (width,)
    tensors = [
        Stored(scheme.codes, (*stack, outputs, *row), (code_type,)),
        Stored(scheme.scales, (*stack, *grid), (scheme.scale_type,) if scheme.scale_type else FLOATS),
    ]
    if scheme.factor:
        tensors.append(Stored(scheme.factor, (*stack, 1, 1), FLOATS))
    if scheme.zeros:
        tensors.append(Stored(scheme.zeros, (*stack, -(-outputs // 8), grid[1]), ("I32",)))
    return tensors
