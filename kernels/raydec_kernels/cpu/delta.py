"""The gated delta rule of Gated DeltaNet layers.

Prefill and decode both use the recurrent form, one token at a time. The chunked form would be faster for prefill, but
its bits would depend on how the prompt was chunked. `reference/delta.py` is the same computation in torch.
"""

import numpy as np

from raydec_kernels.cpu.gates import sigmoid, softplus
from raydec_kernels.cpu.jit import helper, lazy_kernel
from raydec_kernels.cpu.memory import F32_BYTES, I64_BYTES, as_f32, as_i64, stack_alloc
from raydec_kernels.cpu.threads import parallel_for
from raydec_kernels.reference.delta import L2_NORM_EPS

# These limits size the buffers on each task's stack.
MAX_HEAD_DIM = 256
MAX_CONV_KERNEL_SIZE = 16
_HEAD_BYTES = F32_BYTES * MAX_HEAD_DIM
_STATE_BYTES = F32_BYTES * MAX_HEAD_DIM**2
_CONV_ROWS_BYTES = I64_BYTES * MAX_CONV_KERNEL_SIZE


@helper
def _conv_silu(
    row_ptrs: int, conv_weight_ptr: int, conv_kernel_size: int, conv_dim: int, column: int, size: int, out_ptr: int
) -> None:
    """Applies the causal conv1d and SiLU to `size` columns of one token, starting at `column`.

    `row_ptrs` has the addresses of the latest input rows, oldest first, with 0 for a row before the sequence's start.
    """
    out = as_f32(out_ptr)
    for index in range(size):
        out[index] = 0
    for tap in range(conv_kernel_size):
        if as_i64(row_ptrs)[tap]:
            row = as_f32(as_i64(row_ptrs)[tap] + F32_BYTES * column)
            weights = as_f32(conv_weight_ptr + F32_BYTES * (tap * conv_dim + column))
            for index in range(size):
                out[index] += row[index] * weights[index]
    for index in range(size):
        out[index] *= sigmoid(out[index])


@helper
def _l2_normalize(x_ptr: int, size: int, scale: float) -> None:
    """Rescales a vector in place, so that its L2 norm is `scale`."""
    x = as_f32(x_ptr)
    sum_of_squares = L2_NORM_EPS
    for index in range(size):
        sum_of_squares += x[index] * x[index]
    for index in range(size):
        x[index] *= np.float32(scale / np.sqrt(sum_of_squares))


@helper
def _delta_rule_step(
    old_state_ptr: int,  # [head_k_dim, head_v_dim]
    new_state_ptr: int,  # may equal old_state_ptr
    q_ptr: int,
    k_ptr: int,
    v_ptr: int,  # overwritten
    out_ptr: int,
    head_k_dim: int,
    head_v_dim: int,
    decay: float,
    beta: float,
) -> None:
    """Advances one head by one token: new = decay * old + outer(k, beta * (v - decay * k @ old)), and out = q @ new."""
    error = as_f32(v_ptr)
    out = as_f32(out_ptr)  # holds k @ old at first
    for column in range(head_v_dim):
        out[column] = 0
    for index in range(head_k_dim):
        row = as_f32(old_state_ptr + F32_BYTES * index * head_v_dim)
        k = as_f32(k_ptr)[index]
        for column in range(head_v_dim):
            out[column] += row[column] * k
    for column in range(head_v_dim):
        error[column] = beta * (error[column] - decay * out[column])
        out[column] = 0
    for index in range(head_k_dim):
        row = as_f32(new_state_ptr + F32_BYTES * index * head_v_dim)
        k = as_f32(k_ptr)[index]
        q = as_f32(q_ptr)[index]
        if old_state_ptr != new_state_ptr:
            for column in range(head_v_dim):
                row[column] = as_f32(old_state_ptr)[index * head_v_dim + column]
        for column in range(head_v_dim):
            row[column] = decay * row[column] + k * error[column]
            out[column] += row[column] * q


@parallel_for
def _gated_delta_task(
    task: int,
    x_ptr: int,
    positions_ptr: int,
    query_start_loc_ptr: int,
    state_updates_ptr: int,
    conv_weight_ptr: int,
    decay_rates_ptr: int,
    dt_bias_ptr: int,
    states_ptr: int,
    input_log_ptr: int,
    out_ptr: int,
    num_k_heads: int,
    num_v_heads: int,
    head_k_dim: int,
    head_v_dim: int,
    conv_kernel_size: int,
    log_rows: int,
) -> None:
    """Runs one value head of one sequence: first the tokens replayed from the input log, then this batch's."""
    sequence, head = divmod(task, num_v_heads)
    state_slot = as_i64(state_updates_ptr)[3 * sequence]
    num_committed = as_i64(state_updates_ptr)[3 * sequence + 1]
    commit_until = as_i64(state_updates_ptr)[3 * sequence + 2]
    first_row = as_i64(query_start_loc_ptr)[sequence]
    if first_row == as_i64(query_start_loc_ptr)[sequence + 1]:  # the sequence is padding
        return
    start_position = as_i64(positions_ptr)[first_row]
    key_dim = num_k_heads * head_k_dim
    conv_dim = 2 * key_dim + num_v_heads * head_v_dim
    q_column = head // (num_v_heads // num_k_heads) * head_k_dim
    k_column = key_dim + q_column
    v_column = 2 * key_dim + head * head_v_dim
    row_bytes = F32_BYTES * (conv_dim + 2 * num_v_heads)
    q_ptr = stack_alloc(_HEAD_BYTES)
    k_ptr = stack_alloc(_HEAD_BYTES)
    v_ptr = stack_alloc(_HEAD_BYTES)
    discarded_ptr = stack_alloc(_HEAD_BYTES)  # takes the outputs of replayed tokens
    row_ptrs = stack_alloc(_CONV_ROWS_BYTES)
    uncommitted_state_ptr = stack_alloc(_STATE_BYTES)  # takes the updates from `commit_until` on
    state_ptr = states_ptr + F32_BYTES * (state_slot * num_v_heads + head) * head_k_dim * head_v_dim
    if not num_committed:
        for index in range(head_k_dim * head_v_dim):
            as_f32(state_ptr)[index] = 0
    end_position = start_position + as_i64(query_start_loc_ptr)[sequence + 1] - first_row
    for position in range(num_committed, end_position):
        for tap in range(conv_kernel_size):
            tap_position = position - conv_kernel_size + 1 + tap
            logged_row_ptr = input_log_ptr + (state_slot * log_rows + tap_position % log_rows) * row_bytes
            if tap_position >= start_position:
                row_ptr = x_ptr + (first_row + tap_position - start_position) * row_bytes
            else:
                row_ptr = logged_row_ptr if tap_position >= 0 else 0
            as_i64(row_ptrs)[tap] = row_ptr
        _conv_silu(row_ptrs, conv_weight_ptr, conv_kernel_size, conv_dim, q_column, head_k_dim, q_ptr)
        _conv_silu(row_ptrs, conv_weight_ptr, conv_kernel_size, conv_dim, k_column, head_k_dim, k_ptr)
        _conv_silu(row_ptrs, conv_weight_ptr, conv_kernel_size, conv_dim, v_column, head_v_dim, v_ptr)
        _l2_normalize(q_ptr, head_k_dim, head_k_dim**-0.5)
        _l2_normalize(k_ptr, head_k_dim, 1.0)
        b_and_a = as_f32(as_i64(row_ptrs)[conv_kernel_size - 1] + F32_BYTES * conv_dim)
        dt = softplus(b_and_a[num_v_heads + head] + as_f32(dt_bias_ptr)[head])
        decay = np.exp(-as_f32(decay_rates_ptr)[head] * dt)
        beta = sigmoid(b_and_a[head])
        out_offset = F32_BYTES * ((first_row + position - start_position) * num_v_heads + head) * head_v_dim
        result_ptr = out_ptr + out_offset if position >= start_position else discarded_ptr
        new_state_ptr = state_ptr if position < commit_until else uncommitted_state_ptr
        _delta_rule_step(state_ptr, new_state_ptr, q_ptr, k_ptr, v_ptr, result_ptr, head_k_dim, head_v_dim, decay, beta)
        state_ptr = new_state_ptr


@lazy_kernel
def gated_delta(
    pool_ptr: int,
    x_ptr: int,  # [T, C]
    positions_ptr: int,  # [T]
    query_start_loc_ptr: int,  # [S + 1]
    state_updates_ptr: int,  # [S, 3]
    conv_weight_ptr: int,  # [conv_kernel_size, conv_dim]
    decay_rates_ptr: int,  # [num_v_heads]
    dt_bias_ptr: int,  # [num_v_heads]
    states_ptr: int,  # [state slots, num_v_heads, head_k_dim, head_v_dim]
    input_log_ptr: int,  # [state slots, log_rows, C]
    out_ptr: int,  # [T, num_v_heads, head_v_dim]
    num_sequences: int,
    num_k_heads: int,
    num_v_heads: int,
    head_k_dim: int,
    head_v_dim: int,
    conv_kernel_size: int,
    log_rows: int,
) -> None:
    """Runs one task per sequence and value head. When all have read the input log, it appends this batch's inputs."""
    batch = (x_ptr, positions_ptr, query_start_loc_ptr, state_updates_ptr)
    tensors = (conv_weight_ptr, decay_rates_ptr, dt_bias_ptr, states_ptr, input_log_ptr, out_ptr)
    scalars = (num_k_heads, num_v_heads, head_k_dim, head_v_dim, conv_kernel_size, log_rows)
    _gated_delta_task(pool_ptr, num_sequences * num_v_heads, batch + tensors + scalars)

    width = 2 * num_k_heads * head_k_dim + num_v_heads * (head_v_dim + 2)
    for sequence in range(num_sequences):
        end_row = as_i64(query_start_loc_ptr)[sequence + 1]
        for row in range(max(as_i64(query_start_loc_ptr)[sequence], end_row - log_rows), end_row):
            state_slot = as_i64(state_updates_ptr)[3 * sequence]
            log_row = state_slot * log_rows + as_i64(positions_ptr)[row] % log_rows
            for index in range(width):
                as_f32(input_log_ptr)[log_row * width + index] = as_f32(x_ptr)[row * width + index]
