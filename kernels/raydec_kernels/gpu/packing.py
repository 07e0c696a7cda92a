"""Moves weights to the device, a piece at a time, as rows padded to whole blocks. Gates and ups alternate."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from raydec_kernels.gpu.matmul import BLOCK_K
from raydec_kernels.interface import Clamp, Piece, Weight
from raydec_kernels.quantized import FP4, FP8, Matrix, Quantized, form_of

_BLOCK: int = BLOCK_K.value


@dataclass(frozen=True, slots=True)
class Packed:
    """Its tensors are [pieces, rows, ...]."""

    kind: str  # float, fp8, int4, fp4, nvfp4 or mxfp4
    group: int
    padded: int  # inputs
    dot: torch.dtype  # what both operands are rounded to
    activation: str
    clamp: Clamp
    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    factors: Tensor | None = None
    biases: Tensor | None = None


def _kind(matrix: Matrix, dtype: torch.dtype) -> tuple[str, int]:
    """And its group, cut down to divide a block."""
    if isinstance(matrix, Tensor):
        return "float", 0
    group = matrix.shape[1] // matrix.scales.shape[1]
    if matrix.kind == FP8:
        return FP8, math.gcd(group, _BLOCK) if matrix.scales.shape[1] > 1 else 0
    if matrix.kind == FP4 and matrix.scales.dtype == torch.uint8 and group == 32 and dtype != torch.float32:
        return "mxfp4", 32
    return "nvfp4" if matrix.scales.dtype == torch.float8_e4m3fn else matrix.kind, math.gcd(group, _BLOCK // 2)


def _quantized_rows(matrix: Quantized, kind: str, group: int, padded: int, device: torch.device) -> dict[str, Tensor]:
    codes, scales, factors = (tensor.to(device) for tensor in (matrix.codes, matrix.scales, matrix.factors))
    codes = pad(codes, (0, (padded if kind == FP8 else padded // 2) - codes.shape[1]))
    if kind not in (FP8, "mxfp4"):
        halves = torch.stack([codes & 15, codes >> 4], dim=-1).view(len(codes), -1, 2, _BLOCK // 2)
        codes = (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)
    if not group:
        return {"codes": codes, "factors": factors * scales[:, 0].float()}

    def by_group(tensor: Tensor) -> Tensor:
        repeated = tensor.repeat_interleave(matrix.shape[1] // scales.shape[1] // group, dim=1)
        return pad(repeated, (0, padded // group - repeated.shape[1]))

    if scales.dtype == torch.uint8 and kind != "mxfp4":
        scales = (scales.to(torch.int16) << 7).view(torch.bfloat16)  # an exponent alone
    rows = {
        "codes": codes,
        "scales": by_group(scales.view(torch.uint8) if kind == "nvfp4" else scales),
        "factors": factors,
    }
    return rows if matrix.zeros is None else rows | {"zeros": by_group(matrix.zeros.to(device))}


def pack(pieces: Iterable[Piece], count: int, clamp: Clamp | None, device: torch.device, dtype: torch.dtype) -> Weight:
    pieces = iter(pieces)
    first = next(pieces)
    sample, (outputs, inputs) = first.matrix, first.matrix.shape
    (kind, group), padded = _kind(sample, dtype), inputs + -inputs % _BLOCK
    # float32 would miss the tensor cores, so it is rounded as the activations are.
    dot = (
        torch.float16
        if isinstance(sample, Tensor) and (sample.dtype, dtype) == (torch.float16, torch.bfloat16)
        else dtype
    )
    stacks: dict[str, Any] = {}
    for index, (matrix, up, bias) in zip(range(count), itertools.chain([first], pieces), strict=True):
        pair = [matrix] if up is None else [matrix, up]
        for half, each in enumerate(pair):
            if (each.shape, form_of(each)) != (sample.shape, form_of(sample)):
                raise ValueError("matrices that are packed together differ in shape or in format")
            if isinstance(each, Tensor):
                rows = {"codes": pad(each.to(device, dot), (0, padded - inputs))}
            else:
                rows = _quantized_rows(each, kind, group, padded, device)
            if bias is not None:
                rows["biases"] = bias.to(device, torch.float32).view(-1, outputs)[half]
            for name, tensor in rows.items():
                if name not in stacks:
                    stacks[name] = tensor.new_empty(count, len(pair) * outputs, *tensor.shape[1:])
                stacks[name][index, half :: len(pair)] = tensor
    activation = "none" if first.up is None else "silu" if clamp is None else "clamped"
    packed = Packed(kind, group, padded, dot, activation, clamp or (1.0, 0.0), **stacks)
    return Weight(packed, count, outputs, inputs, sum(stack.nbytes for stack in stacks.values()))
