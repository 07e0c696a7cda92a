"""Quantises weights while they load, as `reference/quantizer.py` does. A vector's lanes try 16 scales at once."""

from typing import Any

import numpy as np

from raydec_kernels.cpu.jit import helper, lazy_kernel
from raydec_kernels.cpu.memory import F32_BYTES, as_f32, as_i16, as_u8, bits_of_float, float_from_bits, stack_alloc
from raydec_kernels.cpu.rounding import bfloat16_bits
from raydec_kernels.cpu.simd import (
    ROUNDING_MAGIC,
    VEC_BYTES,
    VEC_SIZE,
    fma,
    if_at_least,
    load,
    maximum,
    minimum,
    reduce_max,
    splat,
    store,
)
from raydec_kernels.cpu.threads import parallel_for
from raydec_kernels.quantized import INT4, ZERO_POINTS
from raydec_kernels.reference.quantizer import INT4_EXTREME_CODES, MIN_MAGNITUDE

MAX_GROUP_SIZE = 2 * VEC_SIZE
_GROUP_BYTES = F32_BYTES * MAX_GROUP_SIZE
_GROUPS_PER_TASK = 256
_INT4_ZERO_POINT = ZERO_POINTS[INT4]
assert len(INT4_EXTREME_CODES) == VEC_SIZE


@helper
def _round(scaled: Any, zero_point: int) -> Any:
    clamped = minimum(maximum(scaled, splat(-zero_point)), splat(zero_point - 1))
    return clamped + splat(ROUNDING_MAGIC) - splat(ROUNDING_MAGIC)


@helper
def _reciprocal(x: Any) -> Any:
    return np.float32(0) if abs(x) < MIN_MAGNITUDE else np.float32(1) / x


@helper
def _search_int4_scale(group_ptr: int, extreme: Any, candidates: Any) -> Any:
    """The group has MAX_GROUP_SIZE weights, of which any padding is zero."""
    inverse = _reciprocal(extreme)
    multipliers = candidates * splat(inverse)
    magic = splat(ROUNDING_MAGIC)
    lowest = splat(ROUNDING_MAGIC - _INT4_ZERO_POINT)
    highest = splat(ROUNDING_MAGIC + _INT4_ZERO_POINT - 1)
    correlation = splat(0.0)
    squares = splat(0.0)
    for index in range(MAX_GROUP_SIZE):
        weight = splat(as_f32(group_ptr)[index])
        codes = minimum(maximum(fma(weight, multipliers, magic), lowest), highest) - magic
        correlation = fma(weight, codes, correlation)
        squares = fma(codes, codes, squares)
    correlation = correlation * splat(inverse)
    scales = correlation / maximum(squares, splat(1.0))
    gains = correlation * scales
    # Every scale is negative, and the first of the best is the largest in magnitude.
    return -reduce_max(if_at_least(gains, splat(reduce_max(gains)), splat(0.0) - scales)) * extreme


@parallel_for
def _quantize_task(
    task: int, matrix_ptr: int, codes_ptr: int, scales_ptr: int, num_groups: int, group_size: int, zero_point: int
) -> None:
    group_ptr = stack_alloc(_GROUP_BYTES)  # the weights, padded with zeros, and then their codes
    group = as_f32(group_ptr)
    code_bytes = as_u8(stack_alloc(MAX_GROUP_SIZE))  # loops of a fixed length fill this, which LLVM vectorises
    bytes_per_group = group_size // 2 if zero_point == _INT4_ZERO_POINT else group_size
    candidates_ptr = stack_alloc(VEC_BYTES)
    for lane in range(VEC_SIZE):
        as_f32(candidates_ptr)[lane] = -INT4_EXTREME_CODES[lane]
    for index in range(task * _GROUPS_PER_TASK, min((task + 1) * _GROUPS_PER_TASK, num_groups)):
        weights_ptr = matrix_ptr + F32_BYTES * index * group_size
        if group_size < MAX_GROUP_SIZE:
            for position in range(MAX_GROUP_SIZE):
                group[position] = as_f32(weights_ptr)[position] if position < group_size else np.float32(0)
            weights_ptr = group_ptr
        first_half = load(weights_ptr, 0)
        second_half = load(weights_ptr, VEC_SIZE)
        high = reduce_max(maximum(first_half, second_half))
        low = -reduce_max(splat(0.0) - minimum(first_half, second_half))
        extreme = high if high > -low else low
        if zero_point == _INT4_ZERO_POINT:
            scale = _search_int4_scale(weights_ptr, extreme, load(candidates_ptr, 0))
        else:
            scale = extreme / np.float32(-zero_point)
        scale_bits = bfloat16_bits(bits_of_float(scale))
        as_i16(scales_ptr)[index] = scale_bits
        inverse = splat(_reciprocal(float_from_bits(scale_bits << 16)))
        store(group_ptr, 0, _round(first_half * inverse, zero_point) + splat(zero_point))
        store(group_ptr, VEC_SIZE, _round(second_half * inverse, zero_point) + splat(zero_point))
        if zero_point == _INT4_ZERO_POINT:
            for pair in range(MAX_GROUP_SIZE // 2):
                code_bytes[pair] = np.int32(group[2 * pair] + np.float32(16) * group[2 * pair + 1])
        else:
            for position in range(MAX_GROUP_SIZE):
                code_bytes[position] = np.int32(group[position])
        out = as_u8(codes_ptr + index * bytes_per_group)
        for position in range(bytes_per_group):
            out[position] = code_bytes[position]


@lazy_kernel
def quantize(
    pool_ptr: int,
    matrix_ptr: int,  # float32 [num_groups, group_size]
    codes_ptr: int,  # output
    scales_ptr: int,  # output, bfloat16 [num_groups]
    num_groups: int,
    group_size: int,
    zero_point: int,  # says whether the codes are INT4 or INT8
) -> None:
    num_tasks = (num_groups + _GROUPS_PER_TASK - 1) // _GROUPS_PER_TASK
    _quantize_task(pool_ptr, num_tasks, (matrix_ptr, codes_ptr, scales_ptr, num_groups, group_size, zero_point))
