"""The reference implementation of the gated delta rule, for one sequence and one token at a time."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from raydec_kernels.interface import DeltaRule, DeltaState

L2_NORM_EPS = 1e-6


def _l2_normalize(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS)


def gated_delta(rule: DeltaRule, state: DeltaState, x: Tensor, start: int, state_update: list[int]) -> Tensor:
    """Computes `Kernels.gated_delta` for one sequence, whose inputs `x` begin at position `start`."""
    state_slot, num_committed, commit_until = state_update
    input_log = state.input_log[state_slot]
    _, num_v_heads, head_k_dim, _ = state.recurrent.shape
    conv_kernel_size, conv_dim = rule.conv_weight.shape
    key_dim = rule.num_key_heads * head_k_dim

    def input_at(position: int) -> Tensor:
        if position < 0:
            return torch.zeros_like(x[0])
        if position < start:
            return input_log[position % len(input_log)].clone()
        return x[position - start].clone()

    def per_value_head(q_or_k: Tensor) -> Tensor:
        return _l2_normalize(q_or_k.view(-1, head_k_dim)).repeat_interleave(num_v_heads // rule.num_key_heads, 0)

    if not num_committed:
        state.recurrent[state_slot] = 0
    recurrent = state.recurrent[state_slot].clone()  # [value heads, key head size, value head size]
    outputs = []
    for position in range(num_committed, start + len(x)):
        conv_positions = range(position - conv_kernel_size + 1, position + 1)
        conv_inputs = torch.stack([input_at(each)[:conv_dim] for each in conv_positions])
        q, k, v = silu((conv_inputs * rule.conv_weight).sum(0)).tensor_split([key_dim, 2 * key_dim])
        q = per_value_head(q)
        k = per_value_head(k)
        b, a = input_at(position)[conv_dim:].chunk(2)
        decay = (-rule.decay_rates * softplus(a + rule.dt_bias)).exp()
        recurrent = recurrent * decay[:, None, None]
        error = v.view(num_v_heads, -1) - (recurrent * k[..., None]).sum(1)
        recurrent = recurrent + k[..., None] * (b.sigmoid()[:, None] * error)[:, None]
        outputs.append((recurrent * q[..., None]).sum(1).flatten() * head_k_dim**-0.5)
        if position + 1 == commit_until:
            state.recurrent[state_slot] = recurrent
    for position in range(start, start + len(x))[-len(input_log) :]:
        input_log[position % len(input_log)] = x[position - start]
    num_replayed = start - num_committed
    return torch.stack(outputs[num_replayed:])
