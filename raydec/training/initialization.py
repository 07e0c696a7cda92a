"""Initialises a new student so that it starts learning at once.

The mask tokens of a block are all alike, so they can learn nothing until attention finds the anchor and the latest
hidden states. From random weights, that takes much of a short run. So the first layer's heads are set up to look back
by fixed distances, using RoPE: a constant query and a constant key score highest at the distance that aligns them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from raydec.training.student import Student
from raydec.training.workspace import Example

_LOOK_BACK_TOKENS = (1, 2, 1, 2, 3, 1, 2, 4, 3)  # for successive heads, repeated as needed
_MIN_RADIANS_PER_TOKEN = 0.02  # RoPE pairs that turn more slowly are left free to match by content
_POSITIONAL_STRENGTH = 1.5  # the length of the constant that is added to each other pair of a query or key
_QK_NORM_WEIGHT = 1.4  # above 1, which sharpens the attention
_OUTPUT_SCALE = 0.3  # shrinks the other sublayers' random outputs, so that they don't drown that attention
_LOGIT_STD = 1.6  # roughly the standard deviation of the first logits
_LM_HEAD_SAMPLE_ROWS = 4096  # over which the LM head's scale is measured
_RIDGE = 0.05  # the L2 penalty per row in `_bias_direction`
_ANCHORS_PER_MASK = 4  # the mix of real tokens and mask tokens in that fit


def _bias_direction(student: Student, examples: list[Example]) -> Tensor:
    """A vector [H] whose dot product with any normed input of the first layer is about 1, found by ridge regression.

    The projections have no bias, but adding a multiple of this to a row of their weights has the same effect.
    """
    states = torch.cat([example.tap_states[example.anchors - 1].flatten(1).float() for example in examples])
    tokens = torch.cat([example.tokens[example.anchors] for example in examples])
    masks = torch.full_like(tokens[::_ANCHORS_PER_MASK], student.learned.mask_token)
    inputs = torch.cat([student.fc(states * student.tap_scales), student.embedding[torch.cat([tokens, masks])].float()])
    inputs = rms_norm(inputs, inputs.shape[1:])
    ridge = _RIDGE * len(inputs) * torch.eye(inputs.shape[1], device=inputs.device)
    return torch.linalg.solve(inputs.T @ inputs + ridge, inputs.sum(0))


@torch.no_grad()
def initialize(student: Student, examples: list[Example]) -> None:
    """Adjusts a student's random weights in place. Its `tap_scales` must have been set."""
    layers: list[Any] = list(student.layers)
    attention = layers[0].self_attn
    bias_direction = _bias_direction(student, examples)
    frequencies = bias_direction.new_tensor(attention.spec.rope.inv_freq)
    strengths = _POSITIONAL_STRENGTH * (frequencies > _MIN_RADIANS_PER_TOKEN)

    def add_constant(head_weight: Tensor, look_back: int) -> None:
        """Makes a head's output include a constant vector, rotated back by `look_back` positions."""
        angles = frequencies * look_back
        constant = torch.cat([strengths * angles.cos(), -strengths * angles.sin()])
        head_weight += constant[:, None] * bias_direction

    for head, weight in enumerate(attention.q_proj.weight.split(attention.spec.head_dim)):
        add_constant(weight, _LOOK_BACK_TOKENS[head % len(_LOOK_BACK_TOKENS)])
    for weight in attention.k_proj.weight.split(attention.spec.head_dim):
        add_constant(weight, look_back=0)
    attention.q_norm.weight.fill_(_QK_NORM_WEIGHT)
    attention.k_norm.weight.fill_(_QK_NORM_WEIGHT)

    for layer in layers:
        layer.mlp.down_proj.weight *= _OUTPUT_SCALE
    for layer in layers[1:]:
        layer.self_attn.o_proj.weight *= _OUTPUT_SCALE
    mean_row_length = float(student.lm_head[:_LM_HEAD_SAMPLE_ROWS].float().norm(dim=1).mean())
    student.norm.weight.fill_(_LOGIT_STD / mean_row_length)
