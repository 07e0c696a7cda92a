"""Selects each token's top-k experts from the router's logits, as `ExpertRouter` describes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from raydec_kernels.gpu.elementwise import sigmoid
from raydec_kernels.gpu.launcher import Launcher, block_size_for
from raydec_kernels.gpu.matmul import matmul
from raydec_kernels.gpu.pdl import wait_for_previous_kernel
from raydec_kernels.interface import ExpertRouter
from raydec_kernels.reference.kernels import TOPK_SUM_EPS

MAX_EXPERTS = 1024  # the number of bins in `sort_pairs_kernel`'s histogram
_NEG_INF = tl.constexpr(float("-inf"))
_TOPK_SUM_EPS = tl.constexpr(TOPK_SUM_EPS)


@triton.jit
def _mask_losing_groups(
    scores: tl.tensor, expert_groups: tl.tensor, NUM_GROUPS: tl.constexpr, TOPK_GROUPS: tl.constexpr
) -> tl.tensor:
    """Sets the scores outside the best groups to minus infinity. A group's score is the sum of its two best."""
    ids = tl.arange(0, scores.shape[0])
    group_scores = tl.full(scores.shape, _NEG_INF, tl.float32)  # only the first NUM_GROUPS elements are used
    for group in range(NUM_GROUPS):
        in_group = tl.where(expert_groups == group, scores, _NEG_INF)
        best, best_id = tl.max(in_group, 0, return_indices=True)
        is_this_group = ids == group
        second = tl.max(tl.where(ids == best_id, _NEG_INF, in_group), 0)
        group_scores = tl.where(is_this_group, best + second, group_scores)
    kept = tl.full(scores.shape, _NEG_INF, tl.float32)
    for _ in range(TOPK_GROUPS):
        best_group = tl.argmax(group_scores, 0)
        kept = tl.where(expert_groups == best_group, scores, kept)
        group_scores = tl.where(ids == best_group, _NEG_INF, group_scores)
    return kept


@triton.jit
def select_experts_kernel(
    logits_ptr: tl.tensor,  # [T, NUM_EXPERTS]
    correction_bias_ptr: tl.tensor,  # [NUM_EXPERTS] for sigmoid routing, or None for softmax routing
    topk_ids_ptr: tl.tensor,  # output [T, TOP_K]
    topk_weights_ptr: tl.tensor,  # output [T, TOP_K]
    scale: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TOPK_GROUPS: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_E: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program handles one token."""
    wait_for_previous_kernel(USE_PDL)
    token = tl.program_id(0)
    ids = tl.arange(0, BLOCK_E)
    logits = tl.load(logits_ptr + token * NUM_EXPERTS + ids, ids < NUM_EXPERTS, 0.0)
    if SOFTCAP > 0:
        logits = (2.0 * sigmoid(2.0 * logits / SOFTCAP) - 1.0) * SOFTCAP  # tanh(x) = 2 * sigmoid(2 * x) - 1
    if correction_bias_ptr is not None:
        scores = sigmoid(logits)
        is_expert = ids < NUM_EXPERTS
        correction_bias = tl.load(correction_bias_ptr + ids, is_expert, 0.0)
        selection_scores = tl.where(is_expert, scores + correction_bias, _NEG_INF)
    else:
        selection_scores = tl.where(ids < NUM_EXPERTS, logits, _NEG_INF)
        scores = tl.exp(selection_scores - tl.max(selection_scores, 0))
        scores /= tl.sum(scores, 0)
    if TOPK_GROUPS < NUM_GROUPS:
        expert_groups = ids // (NUM_EXPERTS // NUM_GROUPS)
        selection_scores = _mask_losing_groups(selection_scores, expert_groups, NUM_GROUPS, TOPK_GROUPS)
    choices = tl.full((BLOCK_E,), -1, tl.int32)  # each expert's place in the top k, or -1
    for choice in range(TOP_K):
        best = tl.minimum(tl.argmax(selection_scores, 0), NUM_EXPERTS - 1)  # even a row of NaN must give a valid id
        tl.store(topk_ids_ptr + token * TOP_K + choice, best)
        choices = tl.where(ids == best, choice, choices)
        selection_scores = tl.where(ids == best, _NEG_INF, selection_scores)
    if NORMALIZE:
        scores /= tl.sum(tl.where(choices >= 0, scores, 0.0), 0) + _TOPK_SUM_EPS
    tl.store(topk_weights_ptr + token * TOP_K + choices, scores * scale, choices >= 0)


def route(launcher: Launcher, x: Tensor, router: ExpertRouter) -> tuple[Tensor, Tensor]:
    logits = matmul(launcher, x, router.weight)
    num_experts = router.weight.out_features
    if num_experts > MAX_EXPERTS:
        raise ValueError(f"the gpu kernels take up to {MAX_EXPERTS} experts, not {num_experts}")
    topk_ids = launcher.empty(len(x), router.top_k, dtype=torch.int64)
    topk_weights = launcher.empty(len(x), router.top_k)
    launcher.run(
        "route",
        select_experts_kernel,
        (len(x),),
        logits,
        router.correction_bias,
        topk_ids,
        topk_weights,
        router.scale,
        NUM_EXPERTS=num_experts,
        TOP_K=router.top_k,
        NUM_GROUPS=router.num_groups,
        TOPK_GROUPS=router.topk_groups,
        NORMALIZE=router.normalize,
        SOFTCAP=router.softcap,
        BLOCK_E=block_size_for(num_experts),
        num_warps=1,
    )
    return topk_ids, topk_weights
