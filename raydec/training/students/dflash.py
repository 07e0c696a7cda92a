"""The DFlash network, for training. It drafts a block at once, from the anchor's token and mask tokens."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from raydec.models.learned.dflash import DFlashSpec
from raydec.models.spec import ModelSpec
from raydec.training.example import Example
from raydec.training.students.base import Student, StudentLayer
from raydec.training.students.initialization import OUTPUT_SCALE, aim_heads, scale_final_norm

_LOOK_BACK_TOKENS = (1, 2, 1, 2, 3, 1, 2, 4, 3)  # of the first layer's heads, in a new student
_ANCHORS_PER_MASK = 4  # the mix of real tokens and mask tokens in the inputs that those heads are fitted to


class _BlockLayer(StudentLayer):
    def forward(self, x: Tensor, context: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        """The block rows x [T, H] attend to `context` [C, H] and to each other.

        `positions` [C + T] has the context's first. `mask` [T, C + T] is true where a row may attend.
        """
        attention = self.self_attn
        normed = self.input_layernorm(x)
        row_positions = positions[len(context) :]
        q = attention.queries(normed, row_positions)
        k, v = attention.keys_and_values(torch.cat([context, normed]), positions)
        mask = attention.within_window(mask, row_positions, positions)
        x = x + attention.output(scaled_dot_product_attention(q[None], k[None], v[None], mask, enable_gqa=True)[0])
        return x + self.mlp(self.post_attention_layernorm(x))


class DFlashStudent(Student):
    learned: DFlashSpec
    hard_label_weight = 0.5
    regression_weight = 0.0
    anchors_per_example = 96

    def __init__(self, spec: ModelSpec, learned: DFlashSpec, embedding: Tensor, lm_head: Tensor) -> None:
        super().__init__(spec, learned, embedding, lm_head)
        self.training_depth = learned.max_drafts
        self.evaluation_depth = learned.max_drafts
        self.layers = nn.ModuleList(_BlockLayer(spec, index, spec.hidden_size) for index in range(len(spec.layers)))
        self.hidden_norm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.norm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps)

    def forward(self, tokens: Tensor, tap_states: Tensor, anchors: Tensor, depth: int | None = None) -> Tensor:
        block_size = self.learned.block_size
        device = tokens.device
        context_length = int(anchors.max())
        context = self.hidden_norm(self.project_taps(tap_states[:context_length]))

        blocks = torch.full((len(anchors), block_size), self.learned.mask_token, device=device)
        blocks[:, 0] = tokens[anchors]
        x = self.embedding[blocks.flatten()].float() * self.learned.embedding_scale

        row_anchors = anchors.repeat_interleave(block_size)
        row_positions = (anchors[:, None] + torch.arange(block_size, device=device)).flatten()
        context_positions = torch.arange(context_length, device=device)
        positions = torch.cat([context_positions, row_positions])
        # A row attends to the context before its anchor, and to its own block.
        mask = torch.cat([context_positions < row_anchors[:, None], row_anchors == row_anchors[:, None]], dim=1)
        for layer, bidirectional in zip(self.layers, self.learned.bidirectional, strict=True):
            layer_mask = mask if bidirectional else mask & (positions <= row_positions[:, None])
            x = layer(x, context, positions, layer_mask)
        return self.norm(x).view(len(anchors), block_size, -1)[:, 1:][:, :depth]

    @torch.no_grad()
    def initialize(self, examples: list[Example]) -> None:
        first, *others = cast(list[_BlockLayer], list(self.layers))
        states = self.project_taps(torch.cat([example.tap_states[example.anchors - 1] for example in examples]))
        tokens = torch.cat([example.tokens[example.anchors] for example in examples])
        masks = torch.full_like(tokens[::_ANCHORS_PER_MASK], self.learned.mask_token)
        inputs = torch.cat([states, self.embedding[torch.cat([tokens, masks])].float()])
        aim_heads(first.self_attn, rms_norm(inputs, inputs.shape[1:]), _LOOK_BACK_TOKENS)
        for layer in (first, *others):
            layer.mlp.down_proj.weight *= OUTPUT_SCALE
        for layer in others:
            layer.self_attn.o_proj.weight *= OUTPUT_SCALE
        scale_final_norm(self.norm, self.lm_head)
