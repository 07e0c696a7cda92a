"""Packs weights into the order in which the matmul reads them, so that each thread streams through memory.

A matrix is cut into strips of 32 columns, where a column is one output's weights. A strip holds 32 consecutive outputs
or, for a fused SwiGLU, 16 gate outputs in its first half and the matching 16 up outputs in its second.

A float strip is [panels, in_features, 2 * LANES]. A panel is as wide as two registers, and takes LANES columns from
each half of the strip. With AVX2 (LANES = 8), panel 0 has columns 0-7 and 16-23, and panel 1 has 8-15 and 24-31.
bfloat16 interleaves the two halves (0, 16, 1, 17, ...), so that one 32-bit lane holds a weight of each.

A quantised strip starts with its 32 row scales, in float32. Then each quantisation group has 32 scales, 32 zero points
if the format has any, and its codes as [words, 32], where a word holds one column's codes for a few inputs.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from raydec_kernels.cpu.arena import Arena
from raydec_kernels.cpu.isa import HAS_FLOAT16_CONVERSION, LANES
from raydec_kernels.cpu.jit import helper, kernel
from raydec_kernels.cpu.memory import F32_BYTES, as_i16, as_i32
from raydec_kernels.cpu.microkernels import BFLOAT16, FLOAT16, FLOAT32, PANELS_PER_STRIP, STRIP_COLS
from raydec_kernels.cpu.quantized_microkernels import CODECS, SCALE_DTYPES, encoding_of
from raydec_kernels.cpu.simd import VEC_SIZE
from raydec_kernels.cpu.threads import parallel_for
from raydec_kernels.interface import PackedWeight, SwigluClamp, WeightMatrix
from raydec_kernels.quantized import QuantizedMatrix, format_of

# Compiled code reads a weight's description from its header, an array of int64. These are indices into the header.
DATA_PTR = 0
BIAS_PTR = 1  # float32 [matrices, strips, STRIP_COLS], or 0
CLAMP_PTR = 2  # float32 (alpha, limit), or 0
NUM_MATRICES = 3
OUT_FEATURES = 4
IN_FEATURES = 5
NUM_STRIPS = 6  # per matrix
STRIP_BYTES = 7
IS_SWIGLU = 8
ENCODING = 9
NUM_GROUPS = 10  # this and the next two are set only for quantised weights
GROUP_SIZE = 11
SCALE_DTYPE_INDEX = 12
_HEADER_WORDS = 13

ROW_SCALES_BYTES = F32_BYTES * STRIP_COLS  # at the start of a quantised strip
_FLOAT_ENCODINGS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32}
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True, slots=True)
class CpuWeightData:
    """The CPU back end's `PackedWeight.data`."""

    quantized: bool
    header_ptr: int
    strips: Tensor  # uint8 [matrices, strips, bytes per strip]
    encoding: int
    keep_alive: tuple[Tensor | None, ...]  # the other tensors that kernels reach by address


@helper
def column_offset(strip: int, column: int, in_features: int, encoding: int) -> int:
    """Returns the element index of a column's first weight in a float matrix. The rest follow 2 * LANES apart."""
    half = column // VEC_SIZE
    panel = column % VEC_SIZE // LANES
    lane = column % LANES
    within_panel = 2 * lane + half if encoding == BFLOAT16 else half * LANES + lane
    return (strip * PANELS_PER_STRIP + panel) * in_features * 2 * LANES + within_panel


@parallel_for
def _pack_float_strip(
    strip: int, matrix_ptr: int, up_ptr: int, out_ptr: int, out_features: int, in_features: int, encoding: int
) -> None:
    for column in range(STRIP_COLS):
        half, column_in_half = divmod(column, VEC_SIZE)
        output = strip * VEC_SIZE + column_in_half if up_ptr else strip * STRIP_COLS + column
        if output >= out_features:
            continue
        src_ptr = up_ptr if up_ptr and half else matrix_ptr
        src_offset = output * in_features
        dst_offset = column_offset(strip, column, in_features, encoding)
        if encoding == FLOAT32:
            for k in range(in_features):
                as_i32(out_ptr)[dst_offset + k * 2 * LANES] = as_i32(src_ptr)[src_offset + k]
        else:
            for k in range(in_features):
                as_i16(out_ptr)[dst_offset + k * 2 * LANES] = as_i16(src_ptr)[src_offset + k]


@kernel
def _pack_floats(
    pool_ptr: int,
    matrix_ptr: int,
    up_ptr: int,  # the up projection of a fused SwiGLU, or 0
    out_ptr: int,
    num_strips: int,
    out_features: int,
    in_features: int,
    encoding: int,
) -> None:
    _pack_float_strip(pool_ptr, num_strips, (matrix_ptr, up_ptr, out_ptr, out_features, in_features, encoding))


def _to_strips(projections: list[Tensor]) -> Tensor:
    """Rearranges one matrix [out_features, N], or a gate and an up matrix, into [strips, N, STRIP_COLS]."""
    columns = STRIP_COLS // len(projections)
    padded = [pad(each, (0, 0, 0, -len(each) % columns)).view(-1, columns, each.shape[1]) for each in projections]
    return torch.cat(padded, dim=1).transpose(1, 2)


def _to_strip_bytes(projections: list[Any], word_bytes: int) -> Tensor:
    """Like `_to_strips`, but moves words of `word_bytes` whatever the dtype, and returns uint8 [strips, bytes]."""
    word_dtype = _INTEGERS_BY_SIZE[word_bytes]
    words = [each.contiguous().flatten().view(word_dtype).view(len(each), -1) for each in projections]
    return _to_strips(words).contiguous().view(torch.uint8).flatten(1)


def _pack_quantized(out: Tensor, projections: list[QuantizedMatrix], encoding: int) -> None:
    """Fills `out`, which is uint8 [strips, bytes per strip]."""
    codec = CODECS[encoding]
    first = projections[0]
    out[:, :ROW_SCALES_BYTES] = _to_strip_bytes(
        [each.row_scales / codec.decode_scale for each in projections], F32_BYTES
    )
    sections = [_to_strip_bytes([each.scales for each in projections], first.scales.itemsize)]
    if first.zero_points is not None:
        sections.append(_to_strip_bytes([each.zero_points for each in projections], 1))
    sections.append(_to_strip_bytes([each.codes for each in projections], codec.word_bytes) ^ codec.xor_mask)
    num_groups = first.scales.shape[1]
    by_group = [section.view(len(out), num_groups, -1) for section in sections]
    out[:, ROW_SCALES_BYTES:] = torch.cat(by_group, dim=2).flatten(1)


def _projections(weights: WeightMatrix) -> list[Any]:
    return [weights.matrix] if weights.up is None else [weights.matrix, weights.up]


def _storage_dtype(projections: list[Tensor]) -> torch.dtype:
    """Returns the matrices' own dtype if a micro-kernel can read it on this CPU, and otherwise float32."""
    dtype = torch.promote_types(projections[0].dtype, projections[-1].dtype)
    if dtype not in _FLOAT_ENCODINGS or (dtype == torch.float16 and not HAS_FLOAT16_CONVERSION):
        return torch.float32
    return dtype


def pack(
    pool_ptr: int, arena: Arena, matrices: Iterable[WeightMatrix], num_matrices: int, clamp: SwigluClamp | None
) -> PackedWeight:
    """Implements `Kernels.pack`. The first matrix determines the shape and format of the whole stack."""
    matrices = iter(matrices)
    first = next(matrices)
    template = first.matrix
    is_swiglu = first.up is not None
    out_features, in_features = template.shape
    outputs_per_strip = VEC_SIZE if is_swiglu else STRIP_COLS
    num_strips = (out_features + outputs_per_strip - 1) // outputs_per_strip
    fields = [0] * _HEADER_WORDS
    if isinstance(template, QuantizedMatrix):
        encoding = encoding_of(template)
        strip_bytes = STRIP_COLS * template.nbytes // out_features
        fields[NUM_GROUPS] = template.scales.shape[1]
        fields[GROUP_SIZE] = in_features // fields[NUM_GROUPS]
        fields[SCALE_DTYPE_INDEX] = SCALE_DTYPES.index(template.scales.dtype)
    else:
        dtype = _storage_dtype(_projections(first))
        encoding = _FLOAT_ENCODINGS[dtype]
        strip_bytes = STRIP_COLS * in_features * dtype.itemsize

    strips = arena.zeros((num_matrices, num_strips, strip_bytes), torch.uint8)
    biases = None if first.bias is None else torch.zeros(num_matrices, num_strips, STRIP_COLS)
    for index, weights in zip(range(num_matrices), itertools.chain([first], matrices), strict=True):
        projections = _projections(weights)
        if any((each.shape, format_of(each)) != (template.shape, format_of(template)) for each in projections):
            raise ValueError("matrices that are packed together differ in shape or in format")
        if isinstance(template, QuantizedMatrix):
            _pack_quantized(strips[index], projections, encoding)
        else:
            projections = [each.to(dtype).contiguous() for each in projections]
            matrix_ptr = projections[0].data_ptr()
            up_ptr = projections[1].data_ptr() if is_swiglu else 0
            out_ptr = strips[index].data_ptr()
            _pack_floats(pool_ptr, matrix_ptr, up_ptr, out_ptr, num_strips, out_features, in_features, encoding)
        if biases is not None and weights.bias is not None:
            biases[index] = _to_strips(list(weights.bias.float().view(-1, out_features, 1)))[:, 0]

    clamp_values = None if clamp is None else torch.tensor(clamp, dtype=torch.float32)
    fields[DATA_PTR] = strips.data_ptr()
    fields[BIAS_PTR] = 0 if biases is None else biases.data_ptr()
    fields[CLAMP_PTR] = 0 if clamp_values is None else clamp_values.data_ptr()
    fields[NUM_MATRICES] = num_matrices
    fields[OUT_FEATURES] = out_features
    fields[IN_FEATURES] = in_features
    fields[NUM_STRIPS] = num_strips
    fields[STRIP_BYTES] = strip_bytes
    fields[IS_SWIGLU] = int(is_swiglu)
    fields[ENCODING] = encoding
    header = torch.tensor(fields)
    data = CpuWeightData(
        quantized=isinstance(template, QuantizedMatrix),
        header_ptr=header.data_ptr(),
        strips=strips,
        encoding=encoding,
        keep_alive=(header, biases, clamp_values),
    )
    return PackedWeight(data, num_matrices, out_features, in_features, strips.nbytes)
