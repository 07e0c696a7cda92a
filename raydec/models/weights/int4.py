"""Quantises a float matrix to symmetric INT4 while it loads, for `--quantize int4`. It needs no calibration data."""

import math

import torch
from torch import Tensor

from raydec.models.weights.tensor_slice import INT4_PER_WORD, ON_LOAD_GROUP_SIZE
from raydec_kernels.quantized import INT4, QuantizedMatrix, concat_rows

_MIN_CODE = -8
_MAX_CODE = 7
_ZERO_POINT = 8  # added to a code to store it as an unsigned 4-bit number
# A matrix is quantised this many elements at a time, so that they stay in a core's cache over the several passes.
_CHUNK_ELEMENTS = 1 << 17


def _quantize_rows(rows: Tensor, group_size: int) -> QuantizedMatrix:
    """Maps the weight of largest magnitude in each group to the code -8, then refits the scale by least squares."""
    groups = rows.float().reshape(len(rows), -1, group_size)
    low = groups.amin(-1, keepdim=True)
    high = groups.amax(-1, keepdim=True)
    first_scales = torch.where(high > -low, high, low) / _MIN_CODE
    codes = (groups / torch.where(first_scales == 0, 1.0, first_scales)).round_().clamp_(_MIN_CODE, _MAX_CODE)
    scales = (groups * codes).sum(-1) / codes.square().sum(-1).clamp_(min=1)
    # Two codes share a byte, the first in its low four bits.
    pairs = codes.view(len(rows), -1, 2)
    packed = torch.add(pairs[..., 0], pairs[..., 1], alpha=16).add_(_ZERO_POINT + 16 * _ZERO_POINT).to(torch.uint8)
    return QuantizedMatrix(INT4, packed, scales.bfloat16(), scales.new_ones(len(rows)))


def quantize(matrix: Tensor) -> Tensor | QuantizedMatrix:
    """Quantises a matrix [outputs, inputs]. One whose inputs aren't a multiple of 8 is returned unchanged."""
    inputs = matrix.shape[1]
    if inputs % INT4_PER_WORD:
        return matrix
    group_size = math.gcd(ON_LOAD_GROUP_SIZE, inputs)
    rows_per_chunk = max(_CHUNK_ELEMENTS // inputs, 1)
    return concat_rows([_quantize_rows(rows, group_size) for rows in matrix.split(rows_per_chunk)])
