"""Moves weights to the device, a piece at a time, so that each tile that a matmul reads is contiguous."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from raydec_kernels.gpu.matmul import BLOCK_K
from raydec_kernels.interface import Clamp, PackedWeight, WeightMatrix
from raydec_kernels.quantized import FP4, FP8, INT4, Matrix, Quantized, form_of, scales_of

_BLOCK: int = BLOCK_K.value


@dataclass(frozen=True, slots=True)
class GpuWeightData:
    """Its tables are [pieces, blocks of inputs, rows, ...], and the rest [pieces, rows]. Gates and ups alternate."""

    kind: str  # float, fp8, int4 or fp4
    group: int
    dot: torch.dtype  # what both operands are rounded to
    activation: str
    clamp: Clamp
    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    factors: Tensor | None = None
    biases: Tensor | None = None


def _kind(matrix: Matrix) -> tuple[str, int]:
    """And its group, cut down to divide a block."""
    if isinstance(matrix, Tensor):
        return "float", 0
    groups = matrix.scales.shape[1]
    return matrix.kind, 0 if matrix.kind == FP8 and groups == 1 else math.gcd(matrix.shape[1] // groups, _BLOCK)


def _blocks(rows: Tensor, width: int = _BLOCK) -> Tensor:
    """[rows, columns] to [blocks, rows, width]."""
    return pad(rows, (0, -rows.shape[1] % width)).unflatten(1, (-1, width)).transpose(0, 1)


def _words(codes: Tensor, bits: int) -> Tensor:
    """A code in each byte, to the words that `unpacking` reads."""
    fields = _blocks(codes).unflatten(2, (16 // bits, -1)).to(torch.int16)
    return sum((fields[:, :, field] << bits * field for field in range(1, 16 // bits)), fields[:, :, 0])


def _small_scales(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """FP4's scales, of under 2, as a byte each: 5 bits of exponent and 3 of mantissa, which is exact for both forms.

    The codes take over a scale's sign, and become zeros where it is under 2^-31.
    """
    bits = (scales.abs().view(torch.int32) >> 20) - (127 - 31 << 3)
    grouped = codes.view(*scales.shape, -1) ^ (scales < 0).to(torch.uint8)[..., None] << 3
    return (grouped * (bits >= 0)[..., None]).flatten(1), bits.clamp(min=0).to(torch.uint8)


def _quantized(matrix: Quantized, group: int, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    codes, scales, factors = matrix.codes.to(device), scales_of(matrix.scales.to(device)), matrix.factors.to(device)
    if not group:
        return {"codes": _words(codes, 8), "factors": factors * scales[:, 0]}
    if matrix.kind != INT4:  # a row's largest scale becomes 1 to 2, which leaves room for the codes' bias
        largest = (scales.abs().amax(1).clamp(min=2**-100).view(torch.int32) & 0x7F800000).view(torch.float32)
        scales, factors = scales / largest[:, None], factors * largest
    if matrix.kind != FP8:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
    codes, scales = _small_scales(codes, scales) if matrix.kind == FP4 else (codes, scales.to(dtype))
    by_group = {"scales": scales} | ({} if matrix.zeros is None else {"zeros": matrix.zeros.to(device)})
    repeats = matrix.shape[1] // scales.shape[1] // group
    tables = {name: _blocks(each.repeat_interleave(repeats, 1), _BLOCK // group) for name, each in by_group.items()}
    return tables | {"codes": _words(codes, 8 if matrix.kind == FP8 else 4), "factors": factors}


def pack(
    pieces: Iterable[WeightMatrix], count: int, clamp: Clamp | None, device: torch.device, dtype: torch.dtype
) -> PackedWeight:
    pieces = iter(pieces)
    first = next(pieces)
    sample, (outputs, inputs) = first.matrix, first.matrix.shape
    kind, group = _kind(sample)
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
                parts = {"codes": _blocks(each.to(device, dot))}
            else:
                parts = _quantized(each, group, device, dot)
            if bias is not None:
                parts["biases"] = bias.to(device, torch.float32).view(-1, outputs)[half]
            for name, part in parts.items():
                table = part if part.dim() == 3 else part[None, :, None]
                if name not in stacks:
                    stacks[name] = table.new_empty(count, len(table), len(pair) * outputs, table.shape[2])
                stacks[name][index, :, half :: len(pair)] = table
    activation = "none" if first.up is None else "silu" if clamp is None else "clamped"
    packed = GpuWeightData(kind, group, dot, activation, clamp or (1.0, 0.0), **stacks)
    return PackedWeight(packed, count, outputs, inputs, sum(stack.nbytes for stack in stacks.values()))
