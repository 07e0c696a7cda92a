"""Packs weights into the order in which the matmul reads them, so that each thread streams through memory.

A matrix is cut into strips of 32 columns, where a column is one output's weights. A strip holds 32 consecutive outputs
or, for a fused SwiGLU, 16 gate outputs in its first half and the matching 16 up outputs in its second.

A float strip is [panels, in_features, 2 * LANES]. A panel is as wide as two registers, and takes LANES columns from
each half of the strip. With AVX2 (LANES = 8), panel 0 has columns 0-7 and 16-23, and panel 1 has 8-15 and 24-31.
bfloat16 interleaves the two halves (0, 16, 1, 17, ...), so that one 32-bit lane holds a weight of each.
BFLOAT16_PAIRS is laid out like float32, with one column's weights for two adjacent inputs in each lane.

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

from raydec_kernels.activations import has_bfloat16_activations, integer_activations
from raydec_kernels.cpu.arena import Arena, commit
from raydec_kernels.cpu.integer_microkernels import GROUP_TRAILER_BYTES, INTEGER_CODECS, IntegerCodec
from raydec_kernels.cpu.isa import HAS_FLOAT16_CONVERSION, LANES
from raydec_kernels.cpu.jit import helper, inline_helper, kernel, lazy_kernel
from raydec_kernels.cpu.memory import BF16_BYTES, F32_BYTES, as_i16, as_i32, as_u8, stack_alloc
from raydec_kernels.cpu.microkernels import BFLOAT16, BFLOAT16_PAIRS, FLOAT16, FLOAT32, PANELS_PER_STRIP, STRIP_COLS
from raydec_kernels.cpu.quantized_microkernels import CODECS, SCALE_DTYPES, Codec, encoding_of
from raydec_kernels.cpu.simd import VEC_BYTES, VEC_SIZE, load, store
from raydec_kernels.cpu.threads import parallel_for
from raydec_kernels.cpu.transpose import transpose_tile
from raydec_kernels.interface import PackedWeight, SwigluClamp, WeightMatrix
from raydec_kernels.quantized import QuantizedMatrix, format_of
from raydec_kernels.stored_weights import WeightParts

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
INPUT_ROW_BYTES = 10  # of one row of activations, after any rounding
NUM_GROUPS = 11  # this and the next two are set only for quantised weights
GROUP_SIZE = 12
SCALE_DTYPE_INDEX = 13
ACTIVATION_GROUP_SIZE = 14  # set only for integer activations
_HEADER_WORDS = 15

ROW_SCALES_BYTES = F32_BYTES * STRIP_COLS  # at the start of a quantised strip
_FLOAT_ENCODINGS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32}
_INPUTS_PER_BLOCK = 64  # a float strip is packed this many inputs at a time, so that what is being written stays in L1
_TILE_BYTES = VEC_SIZE * VEC_BYTES
_ONE_IN_EVERY_BYTE = 0x01010101


@dataclass(frozen=True, slots=True)
class CpuWeightData:
    """The CPU back end's `PackedWeight.data`."""

    quantized: bool
    header_ptr: int
    strips: Tensor  # uint8 [matrices, strips, bytes per strip]
    encoding: int
    rounded_row_bytes: int  # of one row of activations once it is rounded, or 0 if it stays float32
    input_row_bytes: int  # of one row of activations as the matmul reads it
    activation_group_size: int  # 0 unless the activations are rounded to integers
    # Kernels reach these by address.
    header: Tensor
    biases: Tensor | None
    clamp: Tensor | None


@helper
def column_offset(strip: int, column: int, in_features: int, encoding: int) -> int:
    """Returns the element index of a column's first weight in a float matrix. The rest follow 2 * LANES apart."""
    half = column // VEC_SIZE
    panel = column % VEC_SIZE // LANES
    lane = column % LANES
    within_panel = 2 * lane + half if encoding == BFLOAT16 else half * LANES + lane
    return (strip * PANELS_PER_STRIP + panel) * in_features * 2 * LANES + within_panel


@helper
def _source_of_column(strip: int, column: int, matrix_ptr: int, up_ptr: int) -> tuple[int, int]:
    """Returns the address of the matrix that a strip's column comes from, and which of its outputs the column is."""
    if not up_ptr:
        return matrix_ptr, strip * STRIP_COLS + column
    return (up_ptr if column >= VEC_SIZE else matrix_ptr), strip * VEC_SIZE + column % VEC_SIZE


@inline_helper
def _scatter_inputs(src: Any, dst: Any, count: int) -> None:
    if count == _INPUTS_PER_BLOCK:  # LLVM unrolls a loop of known length
        for k in range(_INPUTS_PER_BLOCK):
            dst[k * 2 * LANES] = src[k]
    else:
        for k in range(count):
            dst[k * 2 * LANES] = src[k]


@parallel_for
def _pack_float_strip(
    strip: int, matrix_ptr: int, up_ptr: int, out_ptr: int, out_features: int, in_features: int, encoding: int
) -> None:
    element_bytes = F32_BYTES if encoding == FLOAT32 else BF16_BYTES
    for first_input in range(0, in_features, _INPUTS_PER_BLOCK):
        count = min(in_features - first_input, _INPUTS_PER_BLOCK)
        for column in range(STRIP_COLS):
            src_ptr, output = _source_of_column(strip, column, matrix_ptr, up_ptr)
            if output >= out_features:
                continue
            src_ptr += element_bytes * (output * in_features + first_input)
            dst_offset = column_offset(strip, column, in_features, encoding) + first_input * 2 * LANES
            dst_ptr = out_ptr + element_bytes * dst_offset
            if encoding == FLOAT32:
                _scatter_inputs(as_i32(src_ptr), as_i32(dst_ptr), count)
            else:
                _scatter_inputs(as_i16(src_ptr), as_i16(dst_ptr), count)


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


@helper
def _copy_columns(
    src: Any, dst: Any, num_columns: int, num_groups: int, words_per_group: int, group_stride: int, xor_mask: int
) -> None:
    """Transposes up to half a strip's columns, writing in the order of memory."""
    src_stride = num_groups * words_per_group
    for group in range(num_groups):
        for word in range(words_per_group):
            src_index = group * words_per_group + word
            dst_index = group * group_stride + word * STRIP_COLS
            for column in range(num_columns):
                dst[dst_index + column] = src[src_index + column * src_stride] ^ xor_mask


@helper
def _copy_whole_tiles(
    src_ptr: int, dst_ptr: int, num_groups: int, words_per_group: int, group_stride: int, xor_mask: int
) -> None:
    """Does as `_copy_columns`, for VEC_SIZE columns that each have a multiple of VEC_SIZE 32-bit words."""
    tile_ptr = stack_alloc(_TILE_BYTES)
    num_words = num_groups * words_per_group
    for group in range(num_groups):
        for word in range(words_per_group):
            src_index = group * words_per_group + word
            row = src_index & (VEC_SIZE - 1)
            if row == 0:
                transpose_tile(src_ptr + F32_BYTES * src_index, F32_BYTES * num_words, tile_ptr, xor_mask)
            store(dst_ptr, group * group_stride + word * STRIP_COLS, load(tile_ptr, row * VEC_SIZE))


@lazy_kernel
def _pack_section(
    matrix_ptr: int,  # [out_features, num_groups, words_per_group]
    up_ptr: int,  # the same for the up projection of a fused SwiGLU, or 0
    out_ptr: int,  # where the section starts in the first strip's first group
    num_strips: int,
    strip_bytes: int,
    out_features: int,
    num_groups: int,
    words_per_group: int,
    group_bytes: int,
    word_bytes: int,
    xor_mask: int,
) -> None:
    """Writes one section of quantised strips, such as the scales or the codes, as [words, STRIP_COLS] in each group.

    It runs on one thread. An expert takes under a millisecond, and the pool would spin on cores that readers need.
    """
    for strip in range(num_strips):
        for column in range(0, STRIP_COLS, VEC_SIZE):
            src_ptr, output = _source_of_column(strip, column, matrix_ptr, up_ptr)
            src_ptr += output * num_groups * words_per_group * word_bytes
            dst_ptr = out_ptr + strip * strip_bytes + column * word_bytes
            num_columns = min(out_features - output, VEC_SIZE)
            shape = (num_groups, words_per_group, group_bytes // word_bytes)
            if word_bytes == 4 and num_columns == VEC_SIZE and num_groups * words_per_group % VEC_SIZE == 0:
                _copy_whole_tiles(src_ptr, dst_ptr, *shape, xor_mask)
            elif word_bytes == 4:
                _copy_columns(as_i32(src_ptr), as_i32(dst_ptr), num_columns, *shape, xor_mask)
            elif word_bytes == 2:
                _copy_columns(as_i16(src_ptr), as_i16(dst_ptr), num_columns, *shape, xor_mask)
            else:
                _copy_columns(as_u8(src_ptr), as_u8(dst_ptr), num_columns, *shape, xor_mask)


def _to_strips(projections: Tensor) -> Tensor:
    """Rearranges one vector [1, out_features], or a gate's and an up's [2, out_features], into [strips, STRIP_COLS]."""
    columns = STRIP_COLS // len(projections)
    padded = pad(projections, (0, -projections.shape[1] % columns))
    return padded.view(len(projections), -1, columns).transpose(0, 1).flatten(1)


def _pack_quantized(out: Tensor, projections: list[QuantizedMatrix], codec: Codec | IntegerCodec) -> None:
    """Fills `out`, which is uint8 [strips, bytes per strip]."""
    num_strips, strip_bytes = out.shape
    out_features, num_groups = projections[0].scales.shape
    group_bytes = (strip_bytes - ROW_SCALES_BYTES) // num_groups

    def write(tensors: list[Any], offset: int, num_groups: int, word_bytes: int, xor_mask: int = 0) -> int:
        """Writes a section at `offset` within the strips, and returns the offset of the next one."""
        tensors = [each.contiguous() for each in tensors]
        words_per_group = tensors[0].nbytes // (out_features * num_groups * word_bytes)
        pointers = (tensors[0].data_ptr(), tensors[1].data_ptr() if len(tensors) > 1 else 0, out.data_ptr() + offset)
        shape = (num_strips, strip_bytes, out_features, num_groups, words_per_group, group_bytes, word_bytes)
        _pack_section(*pointers, *shape, xor_mask * _ONE_IN_EVERY_BYTE)
        return offset + STRIP_COLS * words_per_group * word_bytes

    offset = write([each.row_scales / codec.decode_scale for each in projections], 0, 1, F32_BYTES)
    offset = write([each.scales for each in projections], offset, num_groups, projections[0].scales.itemsize)
    if projections[0].zero_points is not None:
        offset = write([each.zero_points for each in projections], offset, num_groups, 1)
    write([each.codes for each in projections], offset, num_groups, codec.word_bytes, codec.xor_mask)


def _pack_unquantized(pool_ptr: int, out: Tensor, projections: list[Tensor], encoding: int) -> None:
    """Fills `out`, which is uint8 [strips, bytes per strip], from contiguous matrices."""
    out_features, in_features = projections[0].shape
    if encoding == BFLOAT16_PAIRS:  # each pair moves as if it were one float32
        encoding = FLOAT32
        in_features //= 2
    matrix_ptr = projections[0].data_ptr()
    up_ptr = projections[1].data_ptr() if len(projections) > 1 else 0
    _pack_floats(pool_ptr, matrix_ptr, up_ptr, out.data_ptr(), len(out), out_features, in_features, encoding)


def _projections(weights: WeightMatrix) -> list[Any]:
    return [weights.matrix] if weights.up is None else [weights.matrix, weights.up]


def _storage_dtype(projections: list[Tensor]) -> torch.dtype:
    """Returns the matrices' own dtype if a micro-kernel can read it on this CPU, and otherwise float32."""
    dtype = torch.promote_types(projections[0].dtype, projections[-1].dtype)
    if dtype not in _FLOAT_ENCODINGS or (dtype == torch.float16 and not HAS_FLOAT16_CONVERSION):
        return torch.float32
    return dtype


def pack(
    pool_ptr: int,
    arena: Arena,
    activation_dtype: str,
    matrices: Iterable[WeightMatrix],
    num_matrices: int,
    clamp: SwigluClamp | None,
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
    rounded_row_bytes = 0
    if isinstance(template, QuantizedMatrix):
        codec: Codec | IntegerCodec
        encoding = encoding_of(template)
        if activations := integer_activations(template, activation_dtype):
            codec = INTEGER_CODECS[encoding]
            fields[ACTIVATION_GROUP_SIZE] = activations.group_size
            rounded_row_bytes = in_features + in_features // activations.group_size * GROUP_TRAILER_BYTES
        else:
            codec = CODECS[encoding]
        strip_bytes = STRIP_COLS * template.nbytes // out_features
        fields[NUM_GROUPS] = template.scales.shape[1]
        fields[GROUP_SIZE] = template.group_size
        fields[SCALE_DTYPE_INDEX] = SCALE_DTYPES.index(template.scales.dtype)
    else:
        dtype = _storage_dtype(_projections(first))
        encoding = _FLOAT_ENCODINGS[dtype]
        if encoding == BFLOAT16 and has_bfloat16_activations(template, activation_dtype):
            encoding = BFLOAT16_PAIRS
            rounded_row_bytes = dtype.itemsize * in_features
        strip_bytes = STRIP_COLS * in_features * dtype.itemsize

    strips = arena.zeros((num_matrices, num_strips, strip_bytes), torch.uint8)
    commit(pool_ptr, strips.data_ptr(), strips.nbytes)
    biases = None if first.bias is None else torch.zeros(num_matrices, num_strips, STRIP_COLS)
    for index, weights in zip(range(num_matrices), itertools.chain([first], matrices), strict=True):
        projections = _projections(weights)
        if any((each.shape, format_of(each)) != (template.shape, format_of(template)) for each in projections):
            raise ValueError("matrices that are packed together differ in shape or in format")
        if isinstance(template, QuantizedMatrix):
            _pack_quantized(strips[index], projections, codec)
        else:
            _pack_unquantized(pool_ptr, strips[index], [each.to(dtype).contiguous() for each in projections], encoding)
        if biases is not None and weights.bias is not None:
            biases[index] = _to_strips(weights.bias.float().view(-1, out_features))

    fields[NUM_MATRICES] = num_matrices
    fields[OUT_FEATURES] = out_features
    fields[IN_FEATURES] = in_features
    fields[NUM_STRIPS] = num_strips
    fields[STRIP_BYTES] = strip_bytes
    fields[IS_SWIGLU] = int(is_swiglu)
    fields[ENCODING] = encoding
    fields[INPUT_ROW_BYTES] = rounded_row_bytes or F32_BYTES * in_features
    data = _weight_data(fields, rounded_row_bytes, clamp, strips, biases)
    return PackedWeight(data, num_matrices, out_features, in_features, strips.nbytes)


def _weight_data(
    fields: list[int], rounded_row_bytes: int, clamp: SwigluClamp | None, strips: Tensor, biases: Tensor | None = None
) -> CpuWeightData:
    """`fields` are the header's words, in which this puts the addresses."""
    clamp_values = None if clamp is None else torch.tensor(clamp, dtype=torch.float32)
    fields[DATA_PTR] = strips.data_ptr()
    fields[BIAS_PTR] = 0 if biases is None else biases.data_ptr()
    fields[CLAMP_PTR] = 0 if clamp_values is None else clamp_values.data_ptr()
    header = torch.tensor(fields)
    return CpuWeightData(
        quantized=fields[NUM_GROUPS] > 0,
        header_ptr=header.data_ptr(),
        strips=strips,
        encoding=fields[ENCODING],
        rounded_row_bytes=rounded_row_bytes,
        input_row_bytes=fields[INPUT_ROW_BYTES],
        activation_group_size=fields[ACTIVATION_GROUP_SIZE],
        header=header,
        biases=biases,
        clamp=clamp_values,
    )


def to_parts(data: CpuWeightData) -> WeightParts:
    fields = data.header.tolist()
    fields[DATA_PTR] = fields[BIAS_PTR] = fields[CLAMP_PTR] = 0
    clamp = None if data.clamp is None else data.clamp.tolist()
    tensors = {"strips": data.strips} if data.biases is None else {"strips": data.strips, "biases": data.biases}
    return WeightParts({"fields": fields, "rounded_row_bytes": data.rounded_row_bytes, "clamp": clamp}, tensors)


def from_parts(parts: WeightParts) -> CpuWeightData:
    return _weight_data(**parts.options, strips=parts.tensors["strips"], biases=parts.tensors.get("biases"))
