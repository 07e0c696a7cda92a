"""Starts a new student where it learns soonest.

A block's masks are all alike, so they learn nothing until attention finds the anchor and the latest state. From random
weights that takes a large part of a short run.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from raydec.training.network import Student
from raydec.training.workspace import Example

_DISTANCES = (1, 2, 1, 2, 3, 1, 2, 4, 3)  # that successive heads look back by
_SLOWEST = 0.02  # radians a token; slower pairs are left to match by content
_STRENGTH, _SHARPNESS, _RIDGE = 1.5, 1.4, 0.05
_QUIET, _LOGIT_SPREAD = 0.3, 1.6


def _constant(student: Student, examples: list[Example]) -> Tensor:
    """The direction along which states, tokens and the mask all measure about 1. It stands in for a bias."""
    states = torch.cat([example.states[example.anchors - 1, :-1].flatten(1).float() for example in examples])
    tokens = torch.cat([example.tokens[example.anchors] for example in examples])
    tokens = torch.cat([tokens, torch.full_like(tokens[::4], student.learned.mask_token)])
    rows = torch.cat([student.fc(states * student.tap_scales), student.embedding[tokens].float()])
    rows = rms_norm(rows, rows.shape[1:])
    ridge = _RIDGE * len(rows) * torch.eye(rows.shape[1], device=rows.device)
    return torch.linalg.solve(rows.T @ rows + ridge, rows.sum(0))


@torch.no_grad()
def initialize(student: Student, examples: list[Example]) -> None:
    layers: list[Any] = list(student.layers)
    attention, constant = layers[0].self_attn, _constant(student, examples)
    sizes = attention.sizes
    frequencies = constant.new_tensor(sizes.rope.frequencies)

    def aim(weight: Tensor, distance: int) -> None:
        angles, strength = frequencies * distance, _STRENGTH * (frequencies > _SLOWEST)
        weight += torch.cat([strength * angles.cos(), -strength * angles.sin()])[:, None] * constant

    for head, weight in enumerate(attention.q_proj.weight.split(sizes.head_dim)):
        aim(weight, _DISTANCES[head % len(_DISTANCES)])
    for weight in attention.k_proj.weight.split(sizes.head_dim):
        aim(weight, 0)
    for norm in (attention.q_norm, attention.k_norm):
        norm.weight.fill_(_SHARPNESS)
    for index, layer in enumerate(layers):
        layer.mlp.down_proj.weight *= _QUIET
        layer.self_attn.o_proj.weight *= _QUIET if index else 1.0
    student.norm.weight.fill_(_LOGIT_SPREAD / float(student.head[:4096].float().norm(dim=1).mean()))
