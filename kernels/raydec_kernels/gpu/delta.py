"""The gated delta rule of Gated DeltaNet layers, in two kernels. `reference/delta.py` is the same computation in torch.

The first does everything that is parallel over tokens: the causal conv1d, the normalisation and the gates. The second
runs the recurrence one token at a time, with the state in registers.

They communicate through a buffer `prepared`, [T + S * LOG_ROWS, C]. Sequence s starts there at its first row in the
batch + s * LOG_ROWS, which leaves room for the tokens that it replays from the input log. Those come first.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from raydec_kernels.gpu.elementwise import and_scalar, sigmoid, softplus
from raydec_kernels.gpu.launcher import Launcher, block_size_for
from raydec_kernels.gpu.pdl import wait_for_previous_kernel
from raydec_kernels.interface import AttentionMetadata, DeltaRule, DeltaState
from raydec_kernels.reference.delta import L2_NORM_EPS

_INDEX_ARGUMENTS = ["positions_ptr", "query_start_loc_ptr", "state_updates_ptr"]
_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)
_LOG_BLOCK_T = tl.constexpr(8)  # tokens per iteration, while the recurrent kernel appends to the input log
_CONV_BLOCK_T = 8  # tokens per iteration of the convolution
# Each head of each sequence gets one convolution program per this many tokens in the batch, up to a limit.
_CONV_TOKENS_PER_PROGRAM = 16
_MAX_CONV_PROGRAMS = 32
_BLOCK_V = 8  # columns of a head's state per program of the recurrent kernel
_INTERPRETED_BLOCK_V = 16  # the interpreter runs one program at a time, so fewer and larger ones are faster


@triton.jit
def _load_inputs(
    x_ptr: tl.tensor,  # the sequence's first row in this batch
    log_ptr: tl.tensor,  # the sequence's input log
    positions: tl.tensor,
    start_position: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    LOG_ROWS: tl.constexpr,
) -> tl.tensor:
    """Loads the inputs at `positions`: from the batch, or from the input log if earlier, or zeros if negative."""
    batch_ptrs = x_ptr + (positions - start_position) * WIDTH + columns
    from_batch = tl.load(batch_ptrs, mask & (positions >= start_position), 0.0)
    log_ptrs = log_ptr + tl.maximum(positions, 0) % LOG_ROWS * WIDTH + columns
    return from_batch + tl.load(log_ptrs, mask & (positions < start_position) & (positions >= 0), 0.0)


@triton.jit(do_not_specialize_on_alignment=_INDEX_ARGUMENTS)
def conv_kernel(
    x_ptr: tl.tensor,  # [T, C]
    positions_ptr: tl.tensor,  # [T]
    query_start_loc_ptr: tl.tensor,  # [S + 1]
    state_updates_ptr: tl.tensor,  # [S, 3] state slot, num_committed and commit_until
    conv_weight_ptr: tl.tensor,  # [CONV_KERNEL_SIZE, CONV_DIM]
    decay_rates_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    input_log_ptr: tl.tensor,  # [state slots, LOG_ROWS, C]
    prepared_ptr: tl.tensor,  # output
    NUM_K_HEADS: tl.constexpr,
    NUM_V_HEADS: tl.constexpr,
    HEAD_K_DIM: tl.constexpr,
    HEAD_V_DIM: tl.constexpr,
    CONV_KERNEL_SIZE: tl.constexpr,
    LOG_ROWS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Applies the conv1d and SiLU, normalises queries and keys, and replaces `b` with beta and `a` with the decay.

    The grid is (sequences, query heads + key heads + value heads, programs that share the sequence's tokens).
    """
    wait_for_previous_kernel(USE_PDL)
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    first_row = tl.load(query_start_loc_ptr + sequence)
    end_row = tl.load(query_start_loc_ptr + sequence + 1)
    if first_row == end_row:  # a padding sequence
        return
    CONV_DIM: tl.constexpr = 2 * NUM_K_HEADS * HEAD_K_DIM + NUM_V_HEADS * HEAD_V_DIM
    WIDTH: tl.constexpr = CONV_DIM + 2 * NUM_V_HEADS
    start = tl.load(positions_ptr + first_row)
    num_committed = tl.load(state_updates_ptr + 3 * sequence + 1)
    rows_ptr = x_ptr + first_row * WIDTH
    log_ptr = input_log_ptr + tl.load(state_updates_ptr + 3 * sequence) * LOG_ROWS * WIDTH
    v_head = head - 2 * NUM_K_HEADS  # negative for a query or key head
    dims = tl.arange(0, BLOCK_D)[None, :]
    columns = dims + tl.minimum(head, 2 * NUM_K_HEADS) * HEAD_K_DIM + tl.maximum(v_head, 0) * HEAD_V_DIM
    first_position = num_committed + tl.program_id(2) * BLOCK_T
    end_position = start + end_row - first_row
    for block_start in range(first_position, end_position, tl.num_programs(2) * BLOCK_T):
        positions = tl.arange(0, BLOCK_T)[:, None].to(tl.int64) + block_start
        row_mask = positions < end_position
        mask = row_mask & (dims < tl.where(v_head < 0, HEAD_K_DIM, HEAD_V_DIM))
        acc = tl.zeros((BLOCK_T, BLOCK_D), tl.float32)
        for tap in tl.static_range(CONV_KERNEL_SIZE):
            tap_positions = positions - CONV_KERNEL_SIZE + 1 + tap
            inputs = _load_inputs(rows_ptr, log_ptr, tap_positions, start, columns, mask, WIDTH, LOG_ROWS)
            acc += inputs * tl.load(conv_weight_ptr + tap * CONV_DIM + columns, columns < CONV_DIM, 0.0)
        acc *= sigmoid(acc)
        out_ptrs = prepared_ptr + (first_row + sequence * LOG_ROWS + positions - num_committed) * WIDTH
        if v_head < 0:  # keys get an L2 norm of 1, and queries of HEAD_K_DIM ** -0.5
            sum_of_squares = tl.sum(acc * acc, 1)[:, None] + _L2_NORM_EPS
            acc *= tl.rsqrt(sum_of_squares * tl.where(head < NUM_K_HEADS, HEAD_K_DIM, 1))
        else:
            b = _load_inputs(rows_ptr, log_ptr, positions, start, CONV_DIM + v_head, row_mask, WIDTH, LOG_ROWS)
            a_column = CONV_DIM + NUM_V_HEADS + v_head
            a = _load_inputs(rows_ptr, log_ptr, positions, start, a_column, row_mask, WIDTH, LOG_ROWS)
            decay = tl.exp(-tl.load(decay_rates_ptr + v_head) * softplus(a + tl.load(dt_bias_ptr + v_head)))
            tl.store(out_ptrs + CONV_DIM + v_head, sigmoid(b), row_mask)
            tl.store(out_ptrs + CONV_DIM + NUM_V_HEADS + v_head, decay, row_mask)
        tl.store(out_ptrs + columns, acc, mask)


@triton.jit(do_not_specialize_on_alignment=_INDEX_ARGUMENTS)
def recurrent_kernel(
    x_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    state_updates_ptr: tl.tensor,
    prepared_ptr: tl.tensor,
    states_ptr: tl.tensor,  # [state slots, NUM_V_HEADS, HEAD_K_DIM, HEAD_V_DIM]
    input_log_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [T, NUM_V_HEADS, HEAD_V_DIM]
    NUM_K_HEADS: tl.constexpr,
    NUM_V_HEADS: tl.constexpr,
    HEAD_K_DIM: tl.constexpr,
    HEAD_V_DIM: tl.constexpr,
    LOG_ROWS: tl.constexpr,
    BLOCK_LOG: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Runs the recurrence for BLOCK_V columns of one head's state. The grid is (column blocks, value heads, sequences).

    `conv_kernel` has finished reading the input log, so each program also appends BLOCK_LOG columns of `x` to it.
    """
    wait_for_previous_kernel(USE_PDL)
    sequence = tl.program_id(2)
    head = tl.program_id(1)
    first_row = tl.load(query_start_loc_ptr + sequence)
    end_row = tl.load(query_start_loc_ptr + sequence + 1)
    if first_row == end_row:  # a padding sequence
        return
    KEY_DIM: tl.constexpr = NUM_K_HEADS * HEAD_K_DIM
    CONV_DIM: tl.constexpr = 2 * KEY_DIM + NUM_V_HEADS * HEAD_V_DIM
    WIDTH: tl.constexpr = CONV_DIM + 2 * NUM_V_HEADS
    update_ptr = state_updates_ptr + 3 * sequence
    start = tl.load(positions_ptr + first_row)
    state_slot = tl.load(update_ptr)
    num_committed = tl.load(update_ptr + 1)
    commit_until = tl.load(update_ptr + 2)

    log_columns = (head * tl.num_programs(0) + tl.program_id(0)) * BLOCK_LOG + tl.arange(0, BLOCK_LOG)[None, :]
    for block_start in range(tl.maximum(first_row, end_row - LOG_ROWS), end_row, _LOG_BLOCK_T):
        rows = tl.arange(0, _LOG_BLOCK_T)[:, None].to(tl.int64) + block_start
        log_rows = state_slot * LOG_ROWS + (start + rows - first_row) % LOG_ROWS
        log_mask = (rows < end_row) & (log_columns < WIDTH)
        log_ptrs = input_log_ptr + log_rows * WIDTH + log_columns
        tl.store(log_ptrs, tl.load(x_ptr + rows * WIDTH + log_columns, log_mask), log_mask)

    k_dims = tl.arange(0, BLOCK_K)[:, None]
    v_dims = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    k_mask = k_dims < HEAD_K_DIM
    v_mask = v_dims < HEAD_V_DIM
    qk_columns = head // (NUM_V_HEADS // NUM_K_HEADS) * HEAD_K_DIM + k_dims
    state_ptrs = states_ptr + ((state_slot * NUM_V_HEADS + head) * HEAD_K_DIM + k_dims) * HEAD_V_DIM + v_dims
    state = tl.load(state_ptrs, and_scalar(k_mask & v_mask, num_committed > 0), 0.0)
    for position in tl.range(num_committed, start + end_row - first_row, num_stages=4):
        row_ptr = prepared_ptr + (first_row + sequence * LOG_ROWS + position - num_committed) * WIDTH
        q = tl.load(row_ptr + qk_columns, k_mask, 0.0)
        k = tl.load(row_ptr + KEY_DIM + qk_columns, k_mask, 0.0)
        v = tl.load(row_ptr + 2 * KEY_DIM + head * HEAD_V_DIM + v_dims, v_mask, 0.0)
        decay = tl.load(row_ptr + CONV_DIM + NUM_V_HEADS + head)
        state *= decay
        beta = tl.load(row_ptr + CONV_DIM + head)
        state += k * (beta * (v - tl.sum(state * k, 0)[None, :]))
        out_ptrs = out_ptr + ((first_row + position - start) * NUM_V_HEADS + head) * HEAD_V_DIM + v_dims
        # A replayed token has no output.
        tl.store(out_ptrs, tl.sum(state * q, 0)[None, :], and_scalar(v_mask, position >= start))
        if position + 1 == commit_until:
            tl.store(state_ptrs, state, k_mask & v_mask)


def gated_delta(
    launcher: Launcher,
    x: Tensor,
    metadata: AttentionMetadata,
    state_updates: Tensor,
    rule: DeltaRule,
    state: DeltaState,
) -> Tensor:
    _, num_v_heads, head_k_dim, head_v_dim = state.recurrent.shape
    _, log_rows, width = state.input_log.shape
    num_tokens = len(x)
    num_sequences = len(state_updates)
    out = launcher.empty(num_tokens, num_v_heads * head_v_dim)
    prepared = launcher.empty(num_tokens + num_sequences * log_rows, width)
    batch = x.contiguous(), metadata.positions, metadata.query_start_loc, state_updates
    sizes = {
        "NUM_K_HEADS": rule.num_key_heads,
        "NUM_V_HEADS": num_v_heads,
        "HEAD_K_DIM": head_k_dim,
        "HEAD_V_DIM": head_v_dim,
        "LOG_ROWS": log_rows,
    }
    num_conv_programs = min(cdiv(num_tokens, _CONV_TOKENS_PER_PROGRAM), _MAX_CONV_PROGRAMS)
    launcher.run(
        "delta",
        conv_kernel,
        (num_sequences, 2 * rule.num_key_heads + num_v_heads, num_conv_programs),
        *batch,
        rule.conv_weight,
        rule.decay_rates,
        rule.dt_bias,
        state.input_log,
        prepared,
        **sizes,
        CONV_KERNEL_SIZE=len(rule.conv_weight),
        BLOCK_T=_CONV_BLOCK_T,
        BLOCK_D=block_size_for(max(head_k_dim, head_v_dim)),
        num_warps=8,
    )
    block_v = _INTERPRETED_BLOCK_V if launcher.interpreted else _BLOCK_V
    num_v_blocks = cdiv(head_v_dim, block_v)
    launcher.run(
        "delta",
        recurrent_kernel,
        (num_v_blocks, num_v_heads, num_sequences),
        *batch,
        prepared,
        state.recurrent,
        state.input_log,
        out,
        **sizes,
        BLOCK_LOG=block_size_for(cdiv(width, num_v_blocks * num_v_heads)),
        BLOCK_K=block_size_for(head_k_dim),
        BLOCK_V=block_v,
        num_warps=1,
    )
    return out
