"""Decides how `--quantize` rounds each float matrix while it loads. The loader and the memory counts both follow it."""

import math
from typing import NamedTuple

from raydec.models.weights.tensor_slice import INT4_PER_WORD, TensorSlice

_GROUP_SIZE = 32  # inputs that share a scale, if a row is a whole number of such groups
_SCALE_BYTES = 2
_ROW_SCALE_BYTES = 4


class OnLoadFormat(NamedTuple):
    kind: str  # "int4" or "int8"
    group_size: int

    def nbytes(self, tensor: TensorSlice) -> int:
        code_bytes = tensor.elements // 2 if self.kind == "int4" else tensor.elements
        scale_bytes = tensor.elements // self.group_size * _SCALE_BYTES
        return code_bytes + scale_bytes + tensor.num_matrices * len(tensor.rows) * _ROW_SCALE_BYTES


def on_load_format(method: str | None, key: str, tensor: TensorSlice) -> OnLoadFormat | None:
    """Returns the format for the slice under `key` in a weight map, or None if it stays as it is.

    The LM head always gets 8 bits, since its error reaches the logits undiluted.
    """
    num_inputs = len(tensor.columns)
    is_projection = key == "head" or (tensor.linear and not tensor.dequantized)
    if method is None or not is_projection or num_inputs % INT4_PER_WORD:
        return None
    kind = "int8" if key == "head" or tensor.needs_8_bits else method
    return OnLoadFormat(kind, math.gcd(_GROUP_SIZE, num_inputs))
