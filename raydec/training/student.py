"""The DFlash network in plain torch, for training. It drafts from many anchors of one sequence in a single pass.

Parameters have DFlash's names. Training checkpoints also depend on the order in which they are created.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

from raydec.models.learned.dflash import DFlashSpec
from raydec.models.spec import AttentionSpec, LayerSpec, ModelSpec


def _apply_rope(x: Tensor, angles: Tensor, amplitude: float) -> Tensor:
    """Rotates x [heads, T, head_dim] by `angles` [T, pairs]. Dimensions past the rotated pairs are left alone."""
    cos = angles.cos() * amplitude
    sin = angles.sin() * amplitude
    num_pairs = angles.shape[1]
    first, second, unrotated = x.tensor_split([num_pairs, 2 * num_pairs], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, unrotated], dim=-1)


class _StudentAttention(nn.Module):
    def __init__(self, spec: AttentionSpec, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.spec = spec
        q_size = spec.num_heads * spec.head_dim
        kv_size = spec.num_kv_heads * spec.head_dim
        self.q_proj = nn.Linear(hidden_size, q_size, bias=spec.qkv_bias)
        self.k_proj = nn.Linear(hidden_size, kv_size, bias=spec.qkv_bias)
        self.v_proj = nn.Linear(hidden_size, kv_size, bias=spec.qkv_bias)
        self.o_proj = nn.Linear(q_size, hidden_size, bias=spec.output_bias)
        self.q_norm = nn.RMSNorm(spec.head_dim, eps)
        self.k_norm = nn.RMSNorm(spec.head_dim, eps)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.spec.head_dim)).transpose(0, 1).float()

    def forward(self, x: Tensor, context: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        """The block rows x [T, H] attend to `context` [C, H] and to each other.

        `positions` [C + T] has the context's first. `mask` [T, C + T] is true where a row may attend.
        """
        spec = self.spec
        context_and_x = torch.cat([context, x])
        q = self._split_heads(self.q_proj(x))
        k = self._split_heads(self.k_proj(context_and_x))
        v = self._split_heads(self.v_proj(context_and_x))
        angles = positions[:, None] * x.new_tensor(spec.rope.inv_freq, dtype=torch.float32)
        q = _apply_rope(self.q_norm(q), angles[len(context) :], spec.rope.attention_factor)
        k = _apply_rope(self.k_norm(k), angles, spec.rope.attention_factor)
        if spec.sliding_window:
            mask = mask & (positions[len(context) :, None] - positions < spec.sliding_window)
        output = scaled_dot_product_attention(q[None], k[None], v[None], mask, enable_gqa=True)
        return self.o_proj(output[0].transpose(0, 1).flatten(1))


class _StudentMlp(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class _StudentLayer(nn.Module):
    def __init__(self, spec: LayerSpec, hidden_size: int, eps: float) -> None:
        super().__init__()
        assert isinstance(spec.attention, AttentionSpec)
        self.self_attn = _StudentAttention(spec.attention, hidden_size, eps)
        self.mlp = _StudentMlp(hidden_size, spec.mlp.intermediate_size)
        self.input_layernorm = nn.RMSNorm(hidden_size, eps)
        self.post_attention_layernorm = nn.RMSNorm(hidden_size, eps)

    def forward(self, x: Tensor, context: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, positions, mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class Student(nn.Module):
    """The drafter being trained. `embedding` and `lm_head`, both [V, H], are the target's and stay frozen."""

    # [taps * H] normalises each input channel of `fc`, since a few channels of a residual stream are hundreds of
    # times larger than the rest. It is folded into `fc` on export.
    tap_scales: Tensor

    def __init__(self, spec: ModelSpec, learned: DFlashSpec, embedding: Tensor, lm_head: Tensor) -> None:
        super().__init__()
        self.learned = learned
        self.embedding = embedding.detach()
        self.lm_head = lm_head.detach()
        hidden_size = spec.hidden_size
        self.fc = nn.Linear(len(learned.taps) * hidden_size, hidden_size, bias=False)
        self.layers = nn.ModuleList(_StudentLayer(layer, hidden_size, spec.rms_norm_eps) for layer in spec.layers)
        self.hidden_norm = nn.RMSNorm(hidden_size, spec.rms_norm_eps)
        self.norm = nn.RMSNorm(hidden_size, spec.rms_norm_eps)
        self.register_buffer("tap_scales", torch.ones(self.fc.in_features))

    def forward(self, tokens: Tensor, tap_states: Tensor, anchors: Tensor) -> Tensor:
        """Runs a block from each anchor, and returns its drafts' final hidden states [anchors, block size - 1, H].

        `tokens` is [L], `tap_states` is [L - 1, taps, H], and `anchors` are positions in `tokens`.
        """
        block_size = self.learned.block_size
        device = tokens.device
        context_length = int(anchors.max())
        context = self.hidden_norm(self.fc(tap_states[:context_length].flatten(1).float() * self.tap_scales).float())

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
        return self.norm(x).view(len(anchors), block_size, -1)[:, 1:]

    def logits(self, hidden: Tensor, lm_head_rows: Tensor) -> Tensor:
        """The logits of just those tokens whose rows of the LM head are given."""
        return (hidden * self.learned.head.logit_scale) @ lm_head_rows.T

    def export_weights(self) -> dict[str, Tensor]:
        """Returns the tensors of a DFlash checkpoint, in bf16."""
        tensors = self.state_dict()
        tensors["fc.weight"] = tensors["fc.weight"] * tensors.pop("tap_scales")
        return {name: tensor.to("cpu", torch.bfloat16).contiguous() for name, tensor in tensors.items()}

    def load_weights(self, tensors: dict[str, Tensor]) -> None:
        """Takes the tensors of a DFlash checkpoint, and keeps the present `tap_scales`."""
        fc_weight = tensors["fc.weight"].to(self.tap_scales) / self.tap_scales
        self.load_state_dict(tensors | {"fc.weight": fc_weight, "tap_scales": self.tap_scales})
