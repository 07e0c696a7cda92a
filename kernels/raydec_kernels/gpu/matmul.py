"""One matmul kernel for dense layers, batched matmuls and experts, with float or quantised weights.

M counts tokens, N outputs and K inputs. The kernel computes W @ X^T rather than X @ W^T. That makes the tokens the
tensor cores' narrow dimension, so 1 token and 512 tokens use the same instruction.

K is always summed in the same `split_k` parts, which are then added in order. With few tokens, each part has its own
program. With many, one program computes the parts one after another. A row gets the same bits either way.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from raydec_kernels.gpu.elementwise import and_scalar, sigmoid
from raydec_kernels.gpu.launcher import MAX_SPLIT_K_TILES, TRITON_DTYPES, Launcher, no_spill_options
from raydec_kernels.gpu.pdl import wait_for_previous_kernel
from raydec_kernels.gpu.tiles import DECODE_BLOCK_M, MAX_SPLIT_K, Tile
from raydec_kernels.gpu.unpacking import dequantize
from raydec_kernels.interface import PackedWeight

BLOCK_K = tl.constexpr(128)
_MXFP4_GROUP_SIZE = 32


@triton.jit
def _load_block(table_ptr: tl.tensor, block_start: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Loads one K block's codes, scales or zero points for the given output columns, as [BLOCK_N, WIDTH]."""
    return tl.load(table_ptr + block_start * WIDTH + (columns[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]))


@triton.jit
def _partial_sum(
    x_ptrs: tl.tensor,  # [BLOCK_M] the start of each input row
    row_mask: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    matrix: tl.tensor,
    columns: tl.tensor,
    split: tl.tensor,
    split_k: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    KIND: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DOT_DTYPE: tl.constexpr,
) -> tl.tensor:
    """Returns one tile's product over part `split` of K, as [BLOCK_N, BLOCK_M]."""
    num_blocks = tl.cdiv(K, BLOCK_K)
    acc = tl.zeros((columns.shape[0], x_ptrs.shape[0]), tl.float32)
    for block in range(split * num_blocks // split_k, (split + 1) * num_blocks // split_k):
        block_start = (matrix * num_blocks + block).to(tl.int64) * N
        k = tl.arange(0, BLOCK_K) + block * BLOCK_K
        x = tl.load(x_ptrs[None, :] + k[:, None], row_mask[None, :] & (k < K)[:, None], 0.0).to(DOT_DTYPE)
        if KIND == "float":
            weights = _load_block(codes_ptr, block_start, columns, BLOCK_K)
        else:
            words = _load_block(
                codes_ptr, block_start, columns, BLOCK_K // (2 if KIND == "fp8" or KIND == "int8" else 4)
            )
            weights = dequantize(
                words,
                None if scales_ptr is None else _load_block(scales_ptr, block_start, columns, BLOCK_K // GROUP_SIZE),
                None if zeros_ptr is None else _load_block(zeros_ptr, block_start, columns, BLOCK_K // GROUP_SIZE),
                KIND,
                DOT_DTYPE,
            )
        acc = tl.dot(weights, x, acc, input_precision="ieee")
    return acc


@triton.jit
def _epilogue(
    acc: tl.tensor,  # [BLOCK_M, BLOCK_N]; for a SwiGLU, gate and up columns alternate
    stack_columns: tl.tensor,  # [BLOCK_N] matrix * N + column
    row_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptrs: tl.tensor,  # [BLOCK_M] the start of each output row
    row_mask: tl.tensor,
    N: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    """Applies the per-output scales, the bias and any SwiGLU to a tile, and stores it."""
    if row_scales_ptr is not None:
        acc *= tl.load(row_scales_ptr + stack_columns)[None, :]
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + stack_columns)[None, :]
    out_features = N
    if ACTIVATION != "none":
        gate, up = tl.split(tl.reshape(acc, (acc.shape[0], acc.shape[1] // 2, 2)))
        if ACTIVATION == "clamped":
            gate = tl.minimum(gate, limit)
            up = tl.minimum(tl.maximum(up, -limit), limit) + 1.0
        acc = gate * sigmoid(alpha * gate) * up
        out_features = N // 2
    columns = tl.program_id(1) * acc.shape[1] + tl.arange(0, acc.shape[1])
    tl.store(out_ptrs[:, None] + columns[None, :], acc, row_mask[:, None] & (columns < out_features)[None, :])


@triton.jit
def _pairs_of_expert(
    expert: tl.tensor, topk_ids_ptr: tl.tensor, num_pairs: tl.tensor, BLOCK_M: tl.constexpr, TOP_K: tl.constexpr
) -> tl.tensor:
    """Returns, for each token, the index of the pair in which it selected `expert`, or `num_pairs` if it didn't."""
    choices = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    pairs = tl.arange(0, BLOCK_M)[:, None] * TOP_K + choices
    topk_ids = tl.load(topk_ids_ptr + pairs, (pairs < num_pairs) & (choices < TOP_K), -1)
    return tl.min(tl.where(topk_ids == expert, pairs, num_pairs), 1)


@triton.jit(do_not_specialize=["M", "pairs_per_input", "num_out_rows", "first_local_expert", "num_matrices", "split_k"])
def matmul_kernel(
    x_ptr: tl.tensor,
    # The tensors of `GpuWeightData`. All but the codes may be None.
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    # The tensors of `ExpertAssignment`, which are None for a dense matmul.
    topk_ids_ptr: tl.tensor,
    sorted_pairs_ptr: tl.tensor,
    expert_tiles_ptr: tl.tensor,
    partials_ptr: tl.tensor,  # [split_k, num_out_rows, N] if the splits run in parallel, or else None
    counters_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_local_expert: tl.tensor,
    num_matrices: tl.tensor,
    split_k: tl.tensor,
    M: tl.tensor,
    pairs_per_input: tl.tensor,
    num_out_rows: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_row_stride: tl.tensor,
    x_matrix_stride: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    KIND: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DOT_DTYPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    TOP_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (M tiles, N tiles, split_k if the splits run in parallel and otherwise 1).

    The output has one row per (token, matrix) for a dense matmul, and one per pair (see `experts.py`) for experts.
    """
    wait_for_previous_kernel(USE_PDL)
    # Find this tile's matrix, input rows and output rows.
    rows = tl.arange(0, BLOCK_M)
    if expert_tiles_ptr is not None:  # experts with many tokens: the pairs have been sorted into tiles
        tile_ptr = expert_tiles_ptr + 1 + 3 * tl.program_id(0)
        matrix = tl.load(tile_ptr)
        tile_start = tl.load(tile_ptr + 1)
        tile_rows = tl.load(tile_ptr + 2)
        if tl.program_id(0) >= tl.load(expert_tiles_ptr):
            return
        row_mask = rows < tile_rows
        out_rows = tl.load(sorted_pairs_ptr + tile_start + rows, row_mask, 0).to(tl.int64)
        x_ptrs = x_ptr + out_rows // pairs_per_input * x_row_stride
    elif topk_ids_ptr is not None:  # experts with few tokens: each expert's first pair does the work of all its pairs
        expert = tl.load(topk_ids_ptr + tl.program_id(0))
        out_rows = _pairs_of_expert(expert, topk_ids_ptr, num_out_rows, BLOCK_M, TOP_K)
        matrix = (expert - first_local_expert).to(tl.int32)
        row_mask = out_rows < num_out_rows
        if (tl.min(out_rows, 0) != tl.program_id(0)) | (matrix < 0) | (matrix >= num_matrices):
            return
        x_ptrs = x_ptr + out_rows // pairs_per_input * x_row_stride
    else:  # dense or batched
        tiles_per_matrix = tl.cdiv(M, BLOCK_M)
        matrix = tl.program_id(0) // tiles_per_matrix
        tokens = (tl.program_id(0) % tiles_per_matrix * BLOCK_M + rows).to(tl.int64)
        row_mask = tokens < M
        out_rows = tokens * (num_out_rows // M) + matrix
        x_ptrs = x_ptr + tokens * x_row_stride + matrix.to(tl.int64) * x_matrix_stride
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    safe_columns = tl.minimum(columns, N - 1)  # so that loads of weights need no mask

    if partials_ptr is not None:
        partial = _partial_sum(
            x_ptrs,
            row_mask,
            codes_ptr,
            scales_ptr,
            zeros_ptr,
            matrix,
            safe_columns,
            tl.program_id(2),
            split_k,
            N,
            K,
            KIND,
            GROUP_SIZE,
            DOT_DTYPE,
        )
        partial_ptrs = partials_ptr + out_rows[:, None] * N + columns[None, :]
        mask = row_mask[:, None] & (columns < N)[None, :]
        tl.store(partial_ptrs + tl.program_id(2) * num_out_rows * N, tl.trans(partial), mask)
        tl.debug_barrier()  # every thread's store must come before the counter is incremented
        counter_ptr = counters_ptr + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        if tl.atomic_add(counter_ptr, 1) != split_k - 1:
            return
        # The last split to finish resets the counter, and adds up the parts. ".cg" bypasses L1, which could be stale.
        tl.store(counter_ptr, 0)
        acc = tl.load(partial_ptrs, mask, 0.0, cache_modifier=".cg")
        for split in tl.static_range(1, MAX_SPLITS):
            split_ptrs = partial_ptrs + split * num_out_rows * N
            acc += tl.load(split_ptrs, and_scalar(mask, split < split_k), -0.0, cache_modifier=".cg")
    else:
        transposed = tl.full((BLOCK_N, BLOCK_M), -0.0, tl.float32)  # adding -0.0 changes no bit, unlike adding 0.0
        for split in range(split_k if MAX_SPLITS > 1 else 1):
            transposed += _partial_sum(
                x_ptrs,
                row_mask,
                codes_ptr,
                scales_ptr,
                zeros_ptr,
                matrix,
                safe_columns,
                split,
                split_k,
                N,
                K,
                KIND,
                GROUP_SIZE,
                DOT_DTYPE,
            )
        acc = tl.trans(transposed)
    out_ptrs = out_ptr + out_rows * (N if ACTIVATION == "none" else N // 2)
    _epilogue(acc, matrix * N + safe_columns, row_scales_ptr, bias_ptr, out_ptrs, row_mask, N, alpha, limit, ACTIVATION)


class ExpertAssignment(NamedTuple):
    """Tells the matmul which rows each expert takes: by `topk_ids`, or by the output of `sort_pairs_kernel`."""

    pairs_per_input: int = 1  # consecutive pairs that read the same input row: top_k for gate_up, and 1 for down
    top_k: int = 1
    first_local_expert: int = 0
    topk_ids: Tensor | None = None
    sorted_pairs: Tensor | None = None
    expert_tiles: Tensor | None = None


_DENSE = ExpertAssignment()


def launch_matmul(
    launcher: Launcher,
    x: Tensor,
    weight: PackedWeight,
    out: Tensor,
    tile: Tile,
    num_m_tiles: int,
    assignment: ExpertAssignment = _DENSE,
) -> None:
    """Launches `matmul_kernel`. `x` is [matrices, M, K] for a batched matmul, and otherwise [1, M, K]."""
    data = weight.data
    split_k = launcher.tiles.split_k(weight)
    num_columns = data.codes.shape[2]
    for_experts = assignment is not _DENSE
    is_decode = tile.block_m == DECODE_BLOCK_M
    # Each tile can convert `x` for itself, but that is free only while the kernel is waiting for weights to load.
    if not is_decode or x.stride(2) != 1 or (for_experts and data.kind in ("int4", "fp4")):
        x = x.to(data.dot_dtype).contiguous()
    num_n_tiles = cdiv(num_columns, tile.block_n)
    parallel_splits = split_k > 1 and is_decode and num_m_tiles * num_n_tiles <= MAX_SPLIT_K_TILES
    operation = "matmul" if data.kind == "float" else data.kind
    if data.kind == "fp4":
        operation = "mxfp4" if data.group_size == _MXFP4_GROUP_SIZE else "nvfp4"
    launcher.run(
        f"{operation} experts" if for_experts else operation,
        matmul_kernel,
        (num_m_tiles, num_n_tiles, split_k if parallel_splits else 1),
        x,
        data.codes,
        data.scales,
        data.zero_points,
        data.row_scales,
        data.biases,
        assignment.topk_ids,
        assignment.sorted_pairs,
        assignment.expert_tiles,
        launcher.empty(split_k, len(out), num_columns) if parallel_splits else None,
        launcher.split_k_counters,
        out,
        assignment.first_local_expert,
        weight.num_matrices,
        split_k,
        x.shape[1],
        assignment.pairs_per_input,
        len(out),
        num_columns,
        weight.in_features,
        x.stride(1),
        x.stride(0) if len(x) > 1 else 0,
        *data.clamp,
        KIND=data.kind,
        GROUP_SIZE=data.group_size,
        DOT_DTYPE=TRITON_DTYPES[data.dot_dtype],
        ACTIVATION=data.activation,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        MAX_SPLITS=MAX_SPLIT_K if split_k > 1 else 1,
        TOP_K=assignment.top_k,
        num_stages=tile.num_stages,
        **no_spill_options(tile.num_warps),
    )


def matmul(launcher: Launcher, x: Tensor, weight: PackedWeight) -> Tensor:
    if x.shape[-1] != weight.in_features:
        raise ValueError(f"expected rows of {weight.in_features} values, not {x.shape[-1]}")
    num_tokens = x.shape[-2]
    out = launcher.empty(num_tokens * weight.num_matrices, weight.out_features)
    tile = launcher.tiles.tile(weight, num_tokens)
    num_m_tiles = weight.num_matrices * cdiv(num_tokens, tile.block_m)
    launch_matmul(launcher, x if x.dim() == 3 else x[None], weight, out, tile, num_m_tiles)
    return out if x.dim() == 2 else out.view(num_tokens, weight.num_matrices, -1).transpose(0, 1)
