"""The reference implementation of `Kernels.quantize`. It runs on the matrix's own device, so the GPU uses it too."""

import torch
from torch import Tensor

from raydec_kernels.quantized import INT4, ZERO_POINTS, QuantizedMatrix, concat_rows

# The search for an INT4 scale tries mapping a group's weight of largest magnitude to minus each of these. Past 8, that
# weight is clipped, for a finer step among the rest.
INT4_EXTREME_CODES = tuple(8 + step / 5 for step in range(-8, 8))
MIN_MAGNITUDE = 1e-30  # no divisor is smaller than this, so that a group of zeros gives zeros
_CHUNK_ELEMENTS = 1 << 24  # a matrix is quantised this many weights at a time, which bounds the temporary tensors


def _round(scaled: Tensor, zero_point: int) -> Tensor:
    return scaled.round().clamp_(-zero_point, zero_point - 1)


def _reciprocal(x: Tensor) -> Tensor:
    return torch.where(x.abs() < MIN_MAGNITUDE, 0.0, x.reciprocal())


def _search_int4_scales(groups: Tensor, extremes: Tensor) -> Tensor:
    """Rounds each group with every candidate, fits a scale by least squares, and keeps the one with the least error."""
    best_scales = torch.zeros_like(extremes)
    best_gains = torch.zeros_like(extremes)  # the squared error is the group's sum of squares, less this
    normalized = groups * _reciprocal(extremes)
    for extreme_code in INT4_EXTREME_CODES:
        codes = _round(normalized * -extreme_code, ZERO_POINTS[INT4])
        correlation = (normalized * codes).sum(-1, keepdim=True)
        scales = correlation / codes.square().sum(-1, keepdim=True).clamp_(min=1)
        gains = correlation * scales
        best_scales = torch.where(gains > best_gains, scales, best_scales)
        best_gains = torch.maximum(gains, best_gains)
    return best_scales * extremes


def _quantize_rows(rows: Tensor, kind: str, group_size: int) -> QuantizedMatrix:
    zero_point = ZERO_POINTS[kind]
    groups = rows.float().reshape(len(rows), -1, group_size)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    extremes = torch.where(high > -low, high, low)
    scales = _search_int4_scales(groups, extremes) if kind == INT4 else extremes / -zero_point
    scales = scales.bfloat16()
    codes = (_round(groups * _reciprocal(scales.float()), zero_point) + zero_point).flatten(1).to(torch.uint8)
    if kind == INT4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return QuantizedMatrix(kind, codes, scales[..., 0], groups.new_ones(len(rows)))


def quantize(matrix: Tensor, kind: str, group_size: int) -> QuantizedMatrix:
    rows_per_chunk = max(_CHUNK_ELEMENTS // matrix.shape[1], 1)
    quantized = concat_rows([_quantize_rows(rows, kind, group_size) for rows in matrix.split(rows_per_chunk)])
    assert isinstance(quantized, QuantizedMatrix)
    return quantized
