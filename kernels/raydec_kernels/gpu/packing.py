"""Moves weights to the GPU, one matrix at a time, arranged so that every tile that the matmul loads is contiguous."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from raydec_kernels.activations import MXFP4_GROUP_SIZE, block_scaled_format
from raydec_kernels.gpu.matmul_tile import BLOCK_K
from raydec_kernels.gpu.unpacking import BF16_CODE_UNIT, BF16_SCALE_BOOST
from raydec_kernels.interface import PackedWeight, SwigluClamp, WeightMatrix
from raydec_kernels.quantized import FP4, FP8, INT4, INT8, Matrix, QuantizedMatrix, decode_scales, format_of
from raydec_kernels.stored_weights import WeightParts, dtype_name

_BLOCK_K: int = BLOCK_K.value
_FLOAT32_EXPONENT_MASK = 0x7F800000
_MIN_ROW_SCALE = 2**-100  # so that a row whose scales are all 0 isn't divided by 0
_PLAIN_SWIGLU: SwigluClamp = (1.0, 0.0)  # an alpha of 1 gives SiLU, and the limit is not used


@dataclass(frozen=True, slots=True)
class GpuWeightData:
    """The GPU back end's `PackedWeight.data`.

    N is the number of output columns. For a fused SwiGLU it is 2 * out_features, with gate and up columns alternating.
    """

    kind: str  # "float", "fp8", "int8", "int4" or "fp4"; a block-scaled FP4 is "nvfp4" or "mxfp4"
    block_scaled: bool  # whether the codes and scales are bytes as the checkpoint has them, for `block_scaled.py`
    group_size: int  # inputs per group scale, or 0 if there are no group scales
    dot_dtype: torch.dtype  # both operands of the matmul are rounded to this
    activation: str  # "none", "silu" or "clamped"
    clamp: SwigluClamp
    codes: Tensor  # [matrices, K blocks, N, BLOCK_K floats, or the words or bytes that hold BLOCK_K codes]
    scales: Tensor | None = None  # [matrices, K blocks, N, BLOCK_K / group_size]
    zero_points: Tensor | None = None  # the same shape
    row_scales: Tensor | None = None  # [matrices, 1, N, 1]
    biases: Tensor | None = None  # the same shape

    @property
    def format_name(self) -> str:
        """What `raydec selftest` reports call a matmul with these weights."""
        if self.block_scaled:
            return f"block-scaled {self.kind}"
        if self.kind == FP4:
            return "mxfp4" if self.group_size == MXFP4_GROUP_SIZE else "nvfp4"
        return "matmul" if self.kind == "float" else self.kind


def _group_size(matrix: Matrix) -> int:
    """Returns the group size on the GPU, which must divide BLOCK_K. Other groups are cut up, repeating their scales."""
    if isinstance(matrix, Tensor):
        return 0
    num_groups = matrix.scales.shape[1]
    if matrix.kind == FP8 and num_groups == 1:  # its one scale is folded into the row scale
        return 0
    return math.gcd(matrix.shape[1] // num_groups, _BLOCK_K)


def _to_blocks(matrix: Tensor, width: int = _BLOCK_K) -> Tensor:
    """Rearranges [rows, columns] into [blocks, rows, width], padding the last block with zeros."""
    return pad(matrix, (0, -matrix.shape[1] % width)).unflatten(1, (-1, width)).transpose(0, 1)


def _to_words(codes: Tensor, bits: int) -> Tensor:
    """Packs codes, given one per byte, into the blocks of 16-bit words that `unpacking.py` describes."""
    num_fields = 16 // bits
    fields = _to_blocks(codes).unflatten(2, (num_fields, -1)).to(torch.int16)
    return sum((fields[:, :, field] << (bits * field) for field in range(1, num_fields)), fields[:, :, 0])


def _encode_fp4_scales(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Encodes FP4 group scales, which must be below 2, as one byte each. Returns the adjusted codes, and those bytes.

    A byte has 5 exponent bits with a bias of 31, and 3 mantissa bits, which is exact for both NVFP4 and MXFP4. It has
    no sign, so a negative scale flips its codes' signs instead. The codes of a scale below 2^-31 become zeros.
    """
    encoded = (scales.abs().view(torch.int32) >> 20) - ((127 - 31) << 3)
    sign_flips = (scales < 0).to(torch.uint8)[..., None] << 3
    grouped_codes = codes.view(*scales.shape, -1) ^ sign_flips
    return (grouped_codes * (encoded >= 0)[..., None]).flatten(1), encoded.clamp(min=0).to(torch.uint8)


def _pack_quantized(
    matrix: QuantizedMatrix, group_size: int, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Returns one matrix's tensors, keyed by the fields of `GpuWeightData`."""
    codes = matrix.codes.to(device)
    scales = decode_scales(matrix.scales.to(device))
    row_scales = matrix.row_scales.to(device)
    if not group_size:
        return {"codes": _to_words(codes, 8), "row_scales": row_scales * scales[:, 0]}
    # Move a power of two into the row scale, so that each row's largest group scale is between 1 and 2. Unpacking
    # multiplies the scales by up to 2^126, and they must not overflow.
    largest = scales.abs().amax(1).clamp(min=_MIN_ROW_SCALE)
    power_of_two = (largest.view(torch.int32) & _FLOAT32_EXPONENT_MASK).view(torch.float32)
    scales = scales / power_of_two[:, None]
    row_scales = row_scales * power_of_two
    if matrix.kind in (INT4, INT8) and dtype == torch.bfloat16:
        row_scales = row_scales / (BF16_CODE_UNIT.value * BF16_SCALE_BOOST.value)
    bits = 8 if matrix.kind in (FP8, INT8) else 4
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
    if matrix.kind == FP4:
        codes, scales = _encode_fp4_scales(codes, scales)
    else:
        scales = scales.to(dtype)
    repeats = matrix.shape[1] // scales.shape[1] // group_size
    groups_per_block = _BLOCK_K // group_size
    tensors = {"scales": _to_blocks(scales.repeat_interleave(repeats, 1), groups_per_block)}
    if matrix.zero_points is not None:
        tensors["zero_points"] = _to_blocks(
            matrix.zero_points.to(device).repeat_interleave(repeats, 1), groups_per_block
        )
    return tensors | {"codes": _to_words(codes, bits), "row_scales": row_scales}


def _pack_block_scaled(matrix: QuantizedMatrix, device: torch.device) -> dict[str, Tensor]:
    codes = matrix.codes.to(device)
    scales = matrix.scales.to(device)
    row_scales = matrix.row_scales.to(device)
    if matrix.kind == FP8 and scales.shape[1] == 1:
        return {"codes": _to_blocks(codes), "row_scales": row_scales * decode_scales(scales)[:, 0]}
    if matrix.kind == FP8:
        return {"codes": _to_blocks(codes), "scales": _to_blocks(decode_scales(scales), 1), "row_scales": row_scales}
    if scales.dtype == torch.float8_e4m3fn:  # the instruction ignores a scale's sign, so that moves to its codes
        scales = scales.view(torch.uint8)
        codes = (codes.view(*scales.shape, -1) ^ (scales >> 7)[..., None] * 0x88).flatten(1)
        scales = scales & 0x7F
    scales = _to_blocks(scales, _BLOCK_K // matrix.group_size)
    return {"codes": _to_blocks(codes, _BLOCK_K // 2), "scales": scales, "row_scales": row_scales}


def pack(
    matrices: Iterable[WeightMatrix],
    num_matrices: int,
    clamp: SwigluClamp | None,
    device: torch.device,
    dtype: torch.dtype,
    use_block_scaled: bool,
) -> PackedWeight:
    """Implements `Kernels.pack`. The first matrix determines the shape and format of the whole stack."""
    matrices = iter(matrices)
    first = next(matrices)
    template = first.matrix
    out_features, in_features = template.shape
    group_size = _group_size(template)
    block_scaled_kind = block_scaled_format(template) if use_block_scaled else None
    # float16 weights keep their precision. float32 ones can't use the tensor cores, so they are rounded to `dtype`.
    keeps_float16 = isinstance(template, Tensor) and template.dtype == torch.float16 and dtype == torch.bfloat16
    dot_dtype = torch.float16 if keeps_float16 else dtype
    stacks: dict[str, Tensor] = {}
    for index, (matrix, up, bias) in zip(range(num_matrices), itertools.chain([first], matrices), strict=True):
        projections = [matrix] if up is None else [matrix, up]
        for half, projection in enumerate(projections):
            if (projection.shape, format_of(projection)) != (template.shape, format_of(template)):
                raise ValueError("matrices that are packed together differ in shape or in format")
            if isinstance(projection, Tensor):
                tensors = {"codes": _to_blocks(projection.to(device, dot_dtype))}
            elif block_scaled_kind:
                tensors = _pack_block_scaled(projection, device)
            else:
                tensors = _pack_quantized(projection, group_size, device, dot_dtype)
            if bias is not None:
                tensors["biases"] = bias.to(device, torch.float32).view(-1, out_features)[half]
            for name, tensor in tensors.items():
                blocks = tensor if tensor.dim() == 3 else tensor[None, :, None]
                if name not in stacks:
                    num_columns = len(projections) * out_features
                    stacks[name] = blocks.new_empty(num_matrices, len(blocks), num_columns, blocks.shape[2])
                stacks[name][index, :, half :: len(projections)] = blocks
    if first.up is None:
        activation = "none"
    else:
        activation = "silu" if clamp is None else "clamped"
    data = GpuWeightData(
        kind="float" if isinstance(template, Tensor) else block_scaled_kind or template.kind,
        block_scaled=block_scaled_kind is not None,
        group_size=group_size,
        dot_dtype=dot_dtype,
        activation=activation,
        clamp=clamp or _PLAIN_SWIGLU,
        **stacks,
    )
    return PackedWeight(data, num_matrices, out_features, in_features, sum(stack.nbytes for stack in stacks.values()))


def to_parts(data: GpuWeightData) -> WeightParts:
    values = {field.name: getattr(data, field.name) for field in fields(data)}
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    options = {name: value for name, value in values.items() if name not in tensors}
    return WeightParts(options | {"dot_dtype": dtype_name(data.dot_dtype)}, tensors)


def from_parts(parts: WeightParts) -> GpuWeightData:
    restored = {"dot_dtype": getattr(torch, parts.options["dot_dtype"]), "clamp": tuple(parts.options["clamp"])}
    values: dict[str, Any] = parts.options | restored | parts.tensors
    return GpuWeightData(**values)
