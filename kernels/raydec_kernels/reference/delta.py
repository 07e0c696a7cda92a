"""The gated delta rule for one sequence, a token at a time."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from raydec_kernels.interface import DeltaRule, DeltaState


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def gated_delta(rule: DeltaRule, state: DeltaState, x: Tensor, start: int, span: list[int]) -> Tensor:
    slot, absorbed, to_absorb = span
    log, (heads, key_size, _), (taps, channels) = state.log[slot], state.matrices.shape[1:], rule.convolution.shape

    def row(position: int) -> Tensor:
        if position < 0:
            return torch.zeros_like(x[0])
        return (x[position - start] if position >= start else log[position % len(log)]).clone()

    if not absorbed:
        state.matrices[slot] = 0
    matrices, outputs = state.matrices[slot].clone(), []
    for position in range(absorbed, start + len(x)):
        recent = torch.stack([row(at)[:channels] for at in range(position - taps + 1, position + 1)])
        q, k, v = silu((recent * rule.convolution).sum(0)).tensor_split([n * rule.key_heads * key_size for n in (1, 2)])
        q, k = (_unit(each.view(-1, key_size)).repeat_interleave(heads // rule.key_heads, 0) for each in (q, k))
        b, a = row(position)[channels:].chunk(2)
        matrices = matrices * (-rule.decay_rates * softplus(a + rule.step_biases)).exp()[:, None, None]
        error = v.view(heads, -1) - (matrices * k[..., None]).sum(1)
        matrices = matrices + k[..., None] * (b.sigmoid()[:, None] * error)[:, None]
        outputs.append((matrices * q[..., None]).sum(1).flatten() * key_size**-0.5)
        if position + 1 == to_absorb:
            state.matrices[slot] = matrices
    for position in range(start, start + len(x))[-len(log) :]:
        log[position % len(log)] = x[position - start]
    return torch.stack(outputs[start - absorbed :])
