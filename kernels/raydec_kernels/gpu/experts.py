"""The fused MoE layer: it groups tokens by expert, runs the two grouped matmuls, and sums the weighted outputs.

A "pair" is one (token, selected expert) combination. Pair p is element p of the flattened topk_ids, so it belongs to
token p // top_k. Both matmuls write one row per pair, in that order. Grouping pairs by expert lets a tile of them share
one read of the expert's weights. When all the tokens fit one tile, the matmul groups them itself, which saves a launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from raydec_kernels.gpu.elementwise import and_scalar
from raydec_kernels.gpu.launcher import Launcher
from raydec_kernels.gpu.matmul import ExpertAssignment, launch_matmul
from raydec_kernels.gpu.pdl import wait_for_previous_kernel
from raydec_kernels.gpu.routing import MAX_EXPERTS
from raydec_kernels.gpu.tiles import DECODE_BLOCK_M
from raydec_kernels.interface import PackedWeight

_SORT_BLOCK_SIZE = 1024  # pairs per iteration of the sort
_COMBINE_BLOCK_SIZE = 512  # output columns per program


@triton.jit
def _count_pairs(
    topk_ids_ptr: tl.tensor, num_pairs: tl.tensor, NUM_BINS: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    """Returns each expert's number of pairs, as [NUM_BINS]."""
    counts = tl.zeros((NUM_BINS,), tl.int32)
    for start in range(0, num_pairs, BLOCK_SIZE):
        pairs = start + tl.arange(0, BLOCK_SIZE)
        topk_ids = tl.load(topk_ids_ptr + pairs, pairs < num_pairs, 0).to(tl.int32)
        counts += tl.histogram(topk_ids, NUM_BINS, pairs < num_pairs)
    return counts


@triton.jit(do_not_specialize=["num_pairs", "first_local_expert", "num_local_experts"])
def sort_pairs_kernel(
    topk_ids_ptr: tl.tensor,
    sorted_pairs_ptr: tl.tensor,  # output: the local experts' pairs, sorted by expert
    expert_tiles_ptr: tl.tensor,  # output: the number of tiles, then (local expert, start in sorted_pairs, rows) each
    num_active_experts_ptr: tl.tensor,  # incremented by the number of distinct experts
    num_pairs: tl.tensor,
    first_local_expert: tl.tensor,
    num_local_experts: tl.tensor,
    BLOCK_M: tl.constexpr,
    NUM_BINS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Sorts pairs by expert and cuts them into tiles of up to BLOCK_M, with one program per local expert.

    This is the job of vLLM's moe_align_block_size. For example, with topk_ids [[2, 0], [0, 3]] and local experts 0 to
    2, sorted_pairs is [1, 2, 0] and expert_tiles is [2, 0, 0, 2, 2, 2, 1].
    """
    wait_for_previous_kernel(USE_PDL)
    expert = first_local_expert + tl.program_id(0)
    ids = tl.arange(0, NUM_BINS)
    counts = _count_pairs(topk_ids_ptr, num_pairs, NUM_BINS, BLOCK_SIZE)
    local_counts = tl.where((ids >= first_local_expert) & (ids < first_local_expert + num_local_experts), counts, 0)
    tile_counts = (local_counts + BLOCK_M - 1) // BLOCK_M
    if tl.program_id(0) == 0:
        tl.store(expert_tiles_ptr, tl.sum(tile_counts, 0))
        tl.store(num_active_experts_ptr, tl.load(num_active_experts_ptr) + tl.sum((counts > 0).to(tl.int32), 0))
    num_rows = tl.sum(tl.where(ids == expert, local_counts, 0), 0)
    offset = tl.sum(tl.where(ids < expert, local_counts, 0), 0)  # where this expert's pairs go in sorted_pairs
    if num_rows > 0:
        first_tile_ptr = expert_tiles_ptr + 1 + 3 * tl.sum(tl.where(ids < expert, tile_counts, 0), 0)
        for row in range(0, num_rows, BLOCK_M):
            tile_ptr = first_tile_ptr + 3 * (row // BLOCK_M)
            tl.store(tile_ptr, tl.program_id(0))
            tl.store(tile_ptr + 1, offset + row)
            tl.store(tile_ptr + 2, tl.minimum(num_rows - row, BLOCK_M))
        for start in range(0, num_pairs, BLOCK_SIZE):
            pairs = start + tl.arange(0, BLOCK_SIZE)
            matches = (tl.load(topk_ids_ptr + pairs, pairs < num_pairs, -1) == expert).to(tl.int32)
            tl.store(sorted_pairs_ptr + offset + tl.cumsum(matches, 0) - 1, pairs, matches > 0)
            offset += tl.sum(matches, 0)


@triton.jit(do_not_specialize=["first_local_expert", "num_local_experts"])
def combine_kernel(
    expert_outputs_ptr: tl.tensor,  # [pairs, H], uninitialised for experts that are not local
    topk_ids_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    shared_output_ptr: tl.tensor,  # [T, H], or None
    out_ptr: tl.tensor,  # [T, H]
    num_active_experts_ptr: tl.tensor,  # None if `sort_pairs_kernel` has counted them; otherwise T <= MAX_TOKENS
    hidden_size: tl.tensor,
    first_local_expert: tl.tensor,
    num_local_experts: tl.tensor,
    TOP_K: tl.constexpr,
    MAX_TOKENS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Sums each token's expert outputs times their weights, in top-k order. The grid is (tokens, blocks of H)."""
    wait_for_previous_kernel(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    acc = tl.zeros((BLOCK_SIZE,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        local_expert = tl.load(topk_ids_ptr + pair) - first_local_expert
        mask = and_scalar(columns < hidden_size, (local_expert >= 0) & (local_expert < num_local_experts))
        weight = tl.load(topk_weights_ptr + pair)
        acc += weight * tl.load(expert_outputs_ptr + pair * hidden_size + columns, mask, 0.0)
    if shared_output_ptr is not None:
        acc += tl.load(shared_output_ptr + token * hidden_size + columns, columns < hidden_size, 0.0)
    tl.store(out_ptr + token * hidden_size + columns, acc, columns < hidden_size)
    if num_active_experts_ptr is not None:
        if tl.program_id(1) == 0:  # each token counts the experts that no earlier token selected
            choices = tl.arange(0, triton.next_power_of_2(TOP_K))
            pairs = tl.arange(0, MAX_TOKENS * choices.shape[0])
            own_ids = tl.load(topk_ids_ptr + token * TOP_K + choices, choices < TOP_K, -2)[:, None]
            earlier_ids = tl.load(topk_ids_ptr + pairs, pairs < token * TOP_K, -1)[None, :]
            num_repeated = tl.sum(tl.max((own_ids == earlier_ids).to(tl.int64), 1), 0)
            tl.atomic_add(num_active_experts_ptr, TOP_K - num_repeated, sem="relaxed")


def experts(
    launcher: Launcher,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    local_experts: range,
    num_active_experts: Tensor,
    shared_output: Tensor | None = None,
) -> Tensor:
    topk_ids = topk_ids.contiguous()
    num_pairs = topk_ids.numel()
    top_k = topk_ids.shape[1]
    fits_one_tile = len(x) <= DECODE_BLOCK_M
    tokens_per_expert = 1 if fits_one_tile else num_pairs // len(local_experts)
    gate_up_tile = launcher.tiles.tile(gate_up, tokens_per_expert)
    down_tile = launcher.tiles.tile(down, tokens_per_expert)
    # The real number of tiles is known only on the device, so the grid is an upper bound, and spare programs exit.
    if fits_one_tile:
        max_tiles = num_pairs
        assignment = ExpertAssignment(
            pairs_per_input=top_k, top_k=top_k, first_local_expert=local_experts.start, topk_ids=topk_ids
        )
    else:
        max_tiles = min(num_pairs, len(local_experts)) + num_pairs // gate_up_tile.block_m
        sorted_pairs = launcher.empty(num_pairs, dtype=torch.int32)
        expert_tiles = launcher.empty(1 + 3 * max_tiles, dtype=torch.int32)
        launcher.run(
            "route",
            sort_pairs_kernel,
            (len(local_experts),),
            topk_ids,
            sorted_pairs,
            expert_tiles,
            num_active_experts,
            num_pairs,
            local_experts.start,
            len(local_experts),
            BLOCK_M=gate_up_tile.block_m,
            NUM_BINS=MAX_EXPERTS,
            BLOCK_SIZE=_SORT_BLOCK_SIZE,
            num_warps=8,
        )
        assignment = ExpertAssignment(pairs_per_input=top_k, sorted_pairs=sorted_pairs, expert_tiles=expert_tiles)

    intermediate = launcher.empty(num_pairs, down.in_features, dtype=down.data.dot_dtype)
    expert_outputs = launcher.empty(num_pairs, down.out_features)
    launch_matmul(launcher, x[None], gate_up, intermediate, gate_up_tile, max_tiles, assignment)
    assignment = assignment._replace(pairs_per_input=1)
    launch_matmul(launcher, intermediate[None], down, expert_outputs, down_tile, max_tiles, assignment)
    out = launcher.empty(*x.shape)
    launcher.run(
        "combine",
        combine_kernel,
        (len(x), cdiv(down.out_features, _COMBINE_BLOCK_SIZE)),
        expert_outputs,
        topk_ids,
        topk_weights.contiguous(),
        None if shared_output is None else shared_output.contiguous(),
        out,
        num_active_experts if fits_one_tile else None,
        down.out_features,
        local_experts.start,
        len(local_experts),
        TOP_K=top_k,
        MAX_TOKENS=DECODE_BLOCK_M,
        BLOCK_SIZE=_COMBINE_BLOCK_SIZE,
    )
    return out
