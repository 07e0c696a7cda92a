"""The RMS norm, fused with the residual add before it."""

import numpy as np

from raydec_kernels.cpu.jit import helper, kernel
from raydec_kernels.cpu.memory import F32_BYTES, as_f32
from raydec_kernels.cpu.simd import VEC_SIZE, fma, load, reduce_sum, splat
from raydec_kernels.cpu.threads import parallel_for

_TOKENS_PER_TASK = 16


@helper
def rms_norm(x_ptr: int, weight_ptr: int, out_ptr: int, size: int, eps: float) -> None:
    """Normalises one vector of `size` floats. `out_ptr` may equal `x_ptr`."""
    x = as_f32(x_ptr)
    vectorized_end = size - size % VEC_SIZE
    squares = splat(0.0)
    for index in range(0, vectorized_end, VEC_SIZE):
        squares = fma(load(x_ptr, index), load(x_ptr, index), squares)
    sum_of_squares = reduce_sum(squares)
    for index in range(vectorized_end, size):
        sum_of_squares += x[index] * x[index]
    inverse_rms = np.float32(1 / np.sqrt(sum_of_squares / size + eps))
    for index in range(size):
        as_f32(out_ptr)[index] = x[index] * inverse_rms * as_f32(weight_ptr)[index]


@parallel_for
def _add_rms_norm_task(
    task: int,
    residual_ptr: int,
    delta_ptr: int,
    weight_ptr: int,
    out_ptr: int,
    num_tokens: int,
    hidden_size: int,
    scale: float,
    eps: float,
) -> None:
    for token in range(task * _TOKENS_PER_TASK, min(num_tokens, (task + 1) * _TOKENS_PER_TASK)):
        row_offset = F32_BYTES * token * hidden_size
        if delta_ptr:
            for index in range(hidden_size):
                as_f32(residual_ptr + row_offset)[index] += as_f32(delta_ptr + row_offset)[index] * np.float32(scale)
        rms_norm(residual_ptr + row_offset, weight_ptr, out_ptr + row_offset, hidden_size, eps)


@kernel
def add_rms_norm(
    pool_ptr: int,
    residual_ptr: int,  # [T, H], updated in place
    delta_ptr: int,  # [T, H], or 0
    weight_ptr: int,  # [H]
    out_ptr: int,  # [T, H]
    num_tokens: int,
    hidden_size: int,
    scale: float,
    eps: float,
) -> None:
    num_tasks = (num_tokens + _TOKENS_PER_TASK - 1) // _TOKENS_PER_TASK
    arguments = (residual_ptr, delta_ptr, weight_ptr, out_ptr, num_tokens, hidden_size, scale, eps)
    _add_rms_norm_task(pool_ptr, num_tasks, arguments)
