"""Sets up a new student's attention heads to look back by fixed distances.

A student can learn little until attention finds the newest token and the latest hidden states, and from random weights
that takes much of a short run. With RoPE, a constant query and a constant key score highest at the distance that aligns
them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from raydec.training.students.base import StudentAttention

OUTPUT_SCALE = 0.3  # shrinks the other sublayers' random outputs, so that they don't drown that attention

_MIN_RADIANS_PER_TOKEN = 0.02  # RoPE pairs that turn more slowly are left free to match by content
_POSITIONAL_STRENGTH = 1.5  # the length of the constant that is added to each other pair of a query or key
_QK_NORM_WEIGHT = 1.4  # above 1, which sharpens the attention
_LOGIT_STD = 1.6  # roughly the standard deviation of the first logits
_LM_HEAD_SAMPLE_ROWS = 4096  # over which the LM head's scale is measured
_RIDGE = 0.05  # the L2 penalty per row in `_bias_direction`


def _bias_direction(inputs: Tensor) -> Tensor:
    """A vector whose dot product with any row of `inputs` is about 1, found by ridge regression.

    The projections have no bias, but adding a multiple of this to a row of their weights has the same effect.
    """
    ridge = _RIDGE * len(inputs) * torch.eye(inputs.shape[1], device=inputs.device)
    return torch.linalg.solve(inputs.T @ inputs + ridge, inputs.sum(0))


def aim_heads(attention: StudentAttention, inputs: Tensor, look_back_tokens: Sequence[int | None]) -> None:
    """`inputs` is a sample of the attention's input rows. The distances are for successive heads, and repeat as needed.

    A head whose distance is None is left free to match by content.
    """
    bias_direction = _bias_direction(inputs)
    frequencies = bias_direction.new_tensor(attention.spec.rope.inv_freq)
    strengths = _POSITIONAL_STRENGTH * (frequencies > _MIN_RADIANS_PER_TOKEN)

    def add_constant(head_weight: Tensor, look_back: int) -> None:
        """Makes a head's output include a constant vector, rotated back by `look_back` positions."""
        angles = frequencies * look_back
        constant = torch.cat([strengths * angles.cos(), -strengths * angles.sin()])
        head_weight += constant[:, None] * bias_direction

    query_heads = attention.q_proj.weight.split(attention.spec.head_dim)
    key_heads = attention.k_proj.weight.split(attention.spec.head_dim)
    aimed_key_heads = set()
    for head, weight in enumerate(query_heads):
        look_back = look_back_tokens[head % len(look_back_tokens)]
        if look_back is not None:
            add_constant(weight, look_back)
            aimed_key_heads.add(head * len(key_heads) // len(query_heads))
    for head in aimed_key_heads:
        add_constant(key_heads[head], look_back=0)
    for norm in (attention.q_norm, attention.k_norm):
        assert isinstance(norm, nn.RMSNorm)
        norm.weight.fill_(_QK_NORM_WEIGHT)


def scale_final_norm(norm: nn.RMSNorm, lm_head: Tensor) -> None:
    mean_row_length = float(lm_head[:_LM_HEAD_SAMPLE_ROWS].float().norm(dim=1).mean())
    norm.weight.fill_(_LOGIT_STD / mean_row_length)
