"""The parts of a mixture-of-experts layer around its two matmuls: routing, sorting by expert, and the weighted sum.

A "pair" is one (token, selected expert) combination. Pair p is element p of the flattened topk_ids, so it belongs to
token p // top_k. Sorting the pairs by expert lets the matmul read each expert's weights only once.
"""

import numpy as np

from raydec_kernels.cpu.jit import helper, kernel
from raydec_kernels.cpu.matmul import JOB_HEADER_BYTES, NUM_ROW_GROUPS, ROW_GROUP_BYTES, ROW_PTRS
from raydec_kernels.cpu.memory import F32_BYTES, I64_BYTES, as_f32, as_i64
from raydec_kernels.cpu.threads import parallel_for
from raydec_kernels.reference.kernels import TOPK_SUM_EPS

_TOKENS_PER_TASK = 16  # in `combine`


@helper
def _pop_argmax(scores_ptr: int, count: int) -> int:
    """Returns the index of the first largest score, and sets that score to minus infinity."""
    scores = as_f32(scores_ptr)
    best = 0
    for index in range(count):
        if scores[index] > scores[best]:
            best = index
    scores[best] = -np.inf
    return best


@helper
def _mask_losing_groups(
    scores_ptr: int, group_scores_ptr: int, num_groups: int, experts_per_group: int, topk_groups: int
) -> None:
    """Sets the scores outside the best groups to minus infinity. A group's score is the sum of its two best."""
    scores = as_f32(scores_ptr)
    group_scores = as_f32(group_scores_ptr)
    for group in range(num_groups):
        best = second = np.float32(-np.inf)
        for expert in range(group * experts_per_group, (group + 1) * experts_per_group):
            second = max(second, min(best, scores[expert]))
            best = max(best, scores[expert])
        group_scores[group] = best + second
    for _ in range(topk_groups):
        _pop_argmax(group_scores_ptr, num_groups)
    for expert in range(num_groups * experts_per_group):
        if group_scores[expert // experts_per_group] != -np.inf:  # its group was not popped, so it lost
            scores[expert] = -np.inf


@kernel
def select_experts(
    scratch_ptr: int,  # room for 2 floats per expert
    logits_ptr: int,  # [T, E], overwritten
    correction_bias_ptr: int,  # [E] for sigmoid routing, or 0 for softmax routing
    topk_ids_ptr: int,  # output [T, top_k]
    topk_weights_ptr: int,  # output [T, top_k]
    num_tokens: int,
    num_experts: int,
    top_k: int,
    num_groups: int,
    topk_groups: int,
    normalize: int,  # 0 or 1
    scale: float,
    softcap: float,
) -> None:
    """Picks each token's top-k experts from the router's logits, as `ExpertRouter` describes."""
    selection_scores = as_f32(scratch_ptr)
    one = np.float32(1)
    for token in range(num_tokens):
        row = as_f32(logits_ptr + F32_BYTES * token * num_experts)  # sigmoid routing replaces logits with scores
        weights = as_f32(topk_weights_ptr + F32_BYTES * token * top_k)
        max_logit = np.float32(-np.inf)
        denominator = np.float32(0)
        for expert in range(num_experts):
            if softcap:
                row[expert] = np.tanh(row[expert] / softcap) * softcap
            max_logit = max(max_logit, row[expert])
            selection_scores[expert] = row[expert]
            if correction_bias_ptr:
                row[expert] = one / (one + np.exp(-row[expert]))
                selection_scores[expert] = row[expert] + as_f32(correction_bias_ptr)[expert]
        if topk_groups < num_groups:
            group_scores_ptr = scratch_ptr + F32_BYTES * num_experts
            _mask_losing_groups(scratch_ptr, group_scores_ptr, num_groups, num_experts // num_groups, topk_groups)
        for choice in range(top_k):
            best = _pop_argmax(scratch_ptr, num_experts)
            as_i64(topk_ids_ptr)[token * top_k + choice] = best
            weights[choice] = row[best] if correction_bias_ptr else np.exp(row[best] - max_logit)
            denominator += weights[choice]
        if not normalize:  # sigmoid scores stay as they are, and a softmax is taken over all the experts
            denominator = one if correction_bias_ptr else np.float32(0)
            for expert in range(0 if correction_bias_ptr else num_experts):
                denominator += np.exp(row[expert] - max_logit)
        for choice in range(top_k):
            weights[choice] = weights[choice] / (denominator + np.float32(TOPK_SUM_EPS)) * np.float32(scale)


@kernel
def sort_pairs(
    gate_up_job_ptr: int,  # output
    down_job_ptr: int,  # output
    sorted_rows_ptr: int,  # output [pairs], followed by scratch room for one int64 per expert
    x_ptr: int,  # [T] rows: the input of the gate_up matmul, after any rounding
    intermediate_ptr: int,  # [pairs] rows: the same for the down matmul
    topk_ids_ptr: int,
    num_active_experts_ptr: int,  # incremented once per distinct expert
    num_pairs: int,
    top_k: int,
    first_local_expert: int,
    num_local_experts: int,
    x_row_bytes: int,
    intermediate_row_bytes: int,
) -> None:
    """Counting-sorts the pairs by expert, and writes the jobs of both matmuls (see `matmul.py`).

    `sorted_rows` gets each pair's row in the matmuls' outputs, or -1 if its expert is not local. For example, with
    topk_ids [[2, 0], [0, 3]] and local experts 0 to 2, sorted_rows is [2, 0, 1, -1].
    """
    topk_ids = as_i64(topk_ids_ptr)
    sorted_rows = as_i64(sorted_rows_ptr)
    num_experts = 0
    for pair in range(num_pairs):
        num_experts = max(num_experts, topk_ids[pair] + 1)

    # At first this counts each expert's pairs. Afterwards it holds the row for each expert's next pair.
    cursors = as_i64(sorted_rows_ptr + I64_BYTES * num_pairs)
    num_row_groups = 0
    first_row = 0
    for expert in range(num_experts):
        cursors[expert] = 0
    for pair in range(num_pairs):
        cursors[topk_ids[pair]] += 1
    for expert in range(num_experts):
        num_rows = cursors[expert]
        cursors[expert] = first_row
        as_i64(num_active_experts_ptr)[0] += 1 if num_rows > 0 else 0
        if num_rows and 0 <= expert - first_local_expert < num_local_experts:
            for job_ptr in (gate_up_job_ptr, down_job_ptr):
                entry = as_i64(job_ptr + JOB_HEADER_BYTES + ROW_GROUP_BYTES * num_row_groups)
                entry[0] = expert - first_local_expert
                entry[1] = first_row
                entry[2] = num_rows
            num_row_groups += 1
            first_row += num_rows
    for job_ptr in (gate_up_job_ptr, down_job_ptr):
        as_i64(job_ptr)[NUM_ROW_GROUPS] = num_row_groups
        as_i64(job_ptr)[ROW_PTRS] = job_ptr + JOB_HEADER_BYTES + ROW_GROUP_BYTES * num_pairs

    for pair in range(num_pairs):
        expert = topk_ids[pair]
        sorted_rows[pair] = -1
        if 0 <= expert - first_local_expert < num_local_experts:
            row = cursors[expert]
            sorted_rows[pair] = row
            as_i64(as_i64(gate_up_job_ptr)[ROW_PTRS])[row] = x_ptr + pair // top_k * x_row_bytes
            as_i64(as_i64(down_job_ptr)[ROW_PTRS])[row] = intermediate_ptr + row * intermediate_row_bytes
            cursors[expert] += 1


@parallel_for
def _combine_task(
    task: int,
    expert_outputs_ptr: int,
    sorted_rows_ptr: int,
    topk_weights_ptr: int,
    shared_output_ptr: int,
    out_ptr: int,
    num_tokens: int,
    top_k: int,
    hidden_size: int,
) -> None:
    sorted_rows = as_i64(sorted_rows_ptr)
    for token in range(task * _TOKENS_PER_TASK, min(num_tokens, (task + 1) * _TOKENS_PER_TASK)):
        out = as_f32(out_ptr + F32_BYTES * token * hidden_size)
        for index in range(hidden_size):
            out[index] = 0
        for pair in range(token * top_k, (token + 1) * top_k):
            if sorted_rows[pair] >= 0:
                expert_output = as_f32(expert_outputs_ptr + F32_BYTES * sorted_rows[pair] * hidden_size)
                weight = as_f32(topk_weights_ptr)[pair]
                for index in range(hidden_size):
                    out[index] += weight * expert_output[index]
        if shared_output_ptr:
            shared_output = as_f32(shared_output_ptr + F32_BYTES * token * hidden_size)
            for index in range(hidden_size):
                out[index] += shared_output[index]


@kernel
def combine(
    pool_ptr: int,
    expert_outputs_ptr: int,  # [pairs, H] in sorted order
    sorted_rows_ptr: int,  # [pairs] from `sort_pairs`
    topk_weights_ptr: int,  # [T, top_k]
    shared_output_ptr: int,  # [T, H] added last, or 0
    out_ptr: int,  # [T, H]
    num_tokens: int,
    top_k: int,
    hidden_size: int,
) -> None:
    """Sums each token's expert outputs times their weights. The order is the token's own top-k order."""
    num_tasks = (num_tokens + _TOKENS_PER_TASK - 1) // _TOKENS_PER_TASK
    tensors = (expert_outputs_ptr, sorted_rows_ptr, topk_weights_ptr, shared_output_ptr, out_ptr)
    _combine_task(pool_ptr, num_tasks, (*tensors, num_tokens, top_k, hidden_size))
