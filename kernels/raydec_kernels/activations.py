"""How a matmul's input is rounded before it is multiplied, which depends on the weights and on `activation_dtype`.

Each row is rounded on its own, in fixed groups, so the result is still batch-invariant. The CPU and reference back ends
both follow this module. A GPU always rounds its operands to 16 bits instead.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from raydec_kernels.quantized import FP4, INT4, INT8, Matrix

# "float32" never rounds. "auto" rounds to integers for INT4, INT8 and FP4 weights. "bf16" does that too, and also
# rounds to bfloat16 for bfloat16 weights.
ACTIVATION_DTYPES = ("auto", "bf16", "float32")
MIN_GROUP_MAGNITUDE = 1e-30  # a group's largest magnitude counts as at least this, so that its scale can be inverted


class IntegerActivations(NamedTuple):
    """Each group of inputs is scaled so that its largest magnitude is `max_code`, and rounded to integers."""

    group_size: int
    max_code: int


# x86 without VNNI adds two products in 16 bits, which 2 * 255 * 64 just fits. Every CPU uses the same range, so that
# they all compute the same sums. NVFP4 has a scale for every 16 weights, and an activation group can't span two.
INTEGER_ACTIVATIONS = {
    INT4: IntegerActivations(group_size=32, max_code=127),
    INT8: IntegerActivations(group_size=32, max_code=64),
    FP4: IntegerActivations(group_size=16, max_code=127),
}


def integer_activations(matrix: Matrix, activation_dtype: str) -> IntegerActivations | None:
    """Returns how this matrix's input is rounded to integers, or None if it is not."""
    if activation_dtype == "float32" or isinstance(matrix, Tensor) or matrix.kind not in INTEGER_ACTIVATIONS:
        return None
    activations = INTEGER_ACTIVATIONS[matrix.kind]
    return None if matrix.group_size % activations.group_size else activations


def has_bfloat16_activations(matrix: Matrix, activation_dtype: str) -> bool:
    """Returns whether this matrix's input is rounded to bfloat16. The dot instructions take inputs in pairs."""
    is_bfloat16 = isinstance(matrix, Tensor) and matrix.dtype == torch.bfloat16
    return activation_dtype == "bf16" and is_bfloat16 and matrix.shape[1] % 2 == 0


def round_activations(x: Tensor, matrix: Matrix, activation_dtype: str) -> Tensor:
    """Returns, as float32, the values that stand for `x` [T, in_features] when it is multiplied by `matrix`."""
    if has_bfloat16_activations(matrix, activation_dtype):
        return x.bfloat16().float()
    activations = integer_activations(matrix, activation_dtype)
    if activations is None:
        return x
    groups = x.unflatten(1, (-1, activations.group_size))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=MIN_GROUP_MAGNITUDE) * (1 / activations.max_code)
    return ((groups * scales.reciprocal()).round() * scales).flatten(1)
