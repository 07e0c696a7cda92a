"""The EAGLE-3 network, for training. Row t reads the hidden state at t and token t + 1, and predicts token t + 2.

A draft's later rows read the network's own hidden states, as they do in serving: EAGLE-3's "training-time test".
"""

from typing import cast

import torch
from torch import Tensor, nn

from raydec.models.learned.eagle3 import Eagle3Spec
from raydec.models.spec import ModelSpec
from raydec.training.example import Example
from raydec.training.students.base import Student, StudentLayer
from raydec.training.students.initialization import OUTPUT_SCALE, aim_heads, scale_final_norm

# A row's token reaches the residual stream only through attention, so many of a new student's heads look at that row.
_LOOK_BACK_TOKENS = (0, None, 0, 1, None, 0, 2, None)
_PROMPT_ANCHORS = 60  # the last positions of a prompt, which it learns from too


class _ChainLayer(StudentLayer):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec, 0, attention_inputs=2 * spec.hidden_size)
        self.hidden_norm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps)


def _attend(q: Tensor, context: tuple[Tensor, Tensor], mask: Tensor, drafted: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Each of A drafts attends to the context that `mask` [A, C] allows, and to its own rows in `drafted`.

    `q` is [heads, A, head_dim]. Keys and values are [KV heads, C, head_dim], or A rows for each pair in `drafted`.
    """
    keys, values = context
    q = q.unflatten(0, (len(keys), -1)) * q.shape[-1] ** -0.5
    scores = (q @ keys[:, None].mT).float().masked_fill(~mask, -torch.inf)
    own_scores = [(q * key[:, None]).sum(-1, keepdim=True) for key, _ in drafted]
    weights, *own_weights = (
        torch.cat([scores, *own_scores], -1).softmax(-1).split([mask.shape[1], *[1] * len(drafted)], -1)
    )
    attended = weights @ values[:, None]
    for weight, (_, value) in zip(own_weights, drafted, strict=True):
        attended = attended + weight * value[:, None]
    return attended.flatten(0, 1)


class Eagle3Student(Student):
    learned: Eagle3Spec
    training_depth = 2
    evaluation_depth = 4
    anchors_per_example = 256
    # It soon memorises a server's few answers. The target's whole distribution and hidden state are harder to memorise.
    hard_label_weight = 0.0
    regression_weight = 12.0

    def __init__(self, spec: ModelSpec, learned: Eagle3Spec, embedding: Tensor, lm_head: Tensor) -> None:
        super().__init__(spec, learned, embedding, lm_head)
        self.layers = nn.ModuleList([_ChainLayer(spec)])
        self.norm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps)

    @property
    def _layer(self) -> _ChainLayer:
        return cast(_ChainLayer, self.layers[0])

    def _layer_inputs(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the start of the residual stream, and the input of the attention."""
        normed_states = self._layer.hidden_norm(states)
        x = torch.cat([self._layer.input_layernorm(self.embedding[tokens].float()), normed_states], dim=1)
        return normed_states if self.learned.norm_before_residual else states, x

    def forward(self, tokens: Tensor, tap_states: Tensor, anchors: Tensor, depth: int | None = None) -> Tensor:
        layer = self._layer
        attention = layer.self_attn
        context_length = int(anchors.max())
        positions = torch.arange(context_length, device=tokens.device)
        residual, x = self._layer_inputs(tokens[positions + 1], self.project_taps(tap_states[:context_length]))
        context = attention.keys_and_values(x, positions)

        first_rows = anchors - 1
        causal = positions <= first_rows[:, None]
        residual = residual.index_select(0, first_rows)
        x = x.index_select(0, first_rows)
        drafted: list[tuple[Tensor, Tensor]] = []
        outputs: list[Tensor] = []
        for offset in range(depth or self.training_depth):
            rows = first_rows + offset
            if offset:
                states = outputs[-1] if self.learned.norm_output else residual
                residual, x = self._layer_inputs(tokens[(rows + 1).clamp(max=len(tokens) - 1)], states)
                drafted.append(attention.keys_and_values(x, rows))
            mask = attention.within_window(causal, rows, positions)
            residual = residual + attention.output(_attend(attention.queries(x, rows), context, mask, drafted))
            residual = residual + layer.mlp(layer.post_attention_layernorm(residual))
            outputs.append(self.norm(residual))
        return torch.stack(outputs, dim=1)

    def training_anchors(self, example: Example) -> Tensor:
        """The end of the prompt and the whole answer, even where a server would draft from an n-gram instead."""
        first = max(int(example.anchors[0]) - _PROMPT_ANCHORS, 1)
        return torch.arange(first, len(example.tokens) - 1, device=example.tokens.device)

    def export_head(self, vocabulary: Tensor) -> tuple[dict[str, Tensor], dict[str, int]]:
        tensors = {"lm_head.weight": self.lm_head[vocabulary].to("cpu", torch.bfloat16)}
        ids = vocabulary.cpu()
        if len(ids) < len(self.lm_head):
            tensors["d2t"] = ids - torch.arange(len(ids))
            tensors["t2d"] = torch.isin(torch.arange(len(self.lm_head)), ids)
        return tensors, {"draft_vocab_size": len(ids)}

    @torch.no_grad()
    def initialize(self, examples: list[Example]) -> None:
        states = self.project_taps(torch.cat([example.tap_states[example.anchors - 1] for example in examples]))
        _, inputs = self._layer_inputs(torch.cat([example.tokens[example.anchors] for example in examples]), states)
        aim_heads(self._layer.self_attn, inputs, _LOOK_BACK_TOKENS)
        self._layer.mlp.down_proj.weight *= OUTPUT_SCALE
        scale_final_norm(self.norm, self.lm_head)
