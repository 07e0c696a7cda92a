"""A block drafter in plain torch, which drafts from many anchors of one sequence at once. Its names are DFlash's."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

from raydec.models.learned.spec import LearnedDrafterSpec
from raydec.models.spec import AttentionSpec, LayerSpec, ModelSpec


def _rotated(x: Tensor, angles: Tensor, amplitude: float) -> Tensor:
    """x is [heads, T, D]."""
    cos, sin = angles.cos() * amplitude, angles.sin() * amplitude
    low, high, rest = x.tensor_split([cos.shape[1], 2 * cos.shape[1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


class _Attention(nn.Module):
    def __init__(self, sizes: AttentionSpec, hidden: int, eps: float) -> None:
        super().__init__()
        self.sizes, wide, narrow = sizes, sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(hidden, n, sizes.qkv_bias) for n in (wide, narrow, narrow))
        self.o_proj = nn.Linear(wide, hidden, sizes.output_bias)
        self.q_norm, self.k_norm = nn.RMSNorm(sizes.head_dim, eps), nn.RMSNorm(sizes.head_dim, eps)

    def forward(self, x: Tensor, context: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
        """`positions` are the context's and then x's."""
        sizes, both = self.sizes, torch.cat([context, x])
        q, k, v = (
            projection(rows).unflatten(1, (-1, sizes.head_dim)).transpose(0, 1).float()
            for projection, rows in ((self.q_proj, x), (self.k_proj, both), (self.v_proj, both))
        )
        angles = positions[:, None] * x.new_tensor(sizes.rope.frequencies, dtype=torch.float32)
        q = _rotated(self.q_norm(q), angles[len(context) :], sizes.rope.amplitude)
        k = _rotated(self.k_norm(k), angles, sizes.rope.amplitude)
        if sizes.window:
            visible = visible & (positions[len(context) :, None] - positions < sizes.window)
        mixed = scaled_dot_product_attention(q[None], k[None], v[None], visible, enable_gqa=True)
        return self.o_proj(mixed[0].transpose(0, 1).flatten(1))


class _Mlp(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(hidden, width, False), nn.Linear(hidden, width, False)
        self.down_proj = nn.Linear(width, hidden, False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class _Layer(nn.Module):
    def __init__(self, sizes: LayerSpec, hidden: int, eps: float) -> None:
        super().__init__()
        assert isinstance(sizes.attention, AttentionSpec)
        self.self_attn, self.mlp = _Attention(sizes.attention, hidden, eps), _Mlp(hidden, sizes.mlp.width)
        self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(hidden, eps), nn.RMSNorm(hidden, eps)

    def forward(self, x: Tensor, context: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, positions, visible)
        return x + self.mlp(self.post_attention_layernorm(x))


class Student(nn.Module):
    """`embedding` and `head` are the target's, and stay as they are."""

    tap_scales: Tensor

    def __init__(self, network: ModelSpec, learned: LearnedDrafterSpec, embedding: Tensor, head: Tensor) -> None:
        super().__init__()
        self.learned, self.embedding, self.head = learned, embedding.detach(), head.detach()
        hidden, eps = network.hidden_size, network.norm_eps
        self.fc = nn.Linear(len(learned.taps) * hidden, hidden, False)
        self.layers = nn.ModuleList(_Layer(layer, hidden, eps) for layer in network.layers)
        self.hidden_norm, self.norm = nn.RMSNorm(hidden, eps), nn.RMSNorm(hidden, eps)
        # A few channels of a residual stream are hundreds of times the rest, and would drown them.
        self.register_buffer("tap_scales", torch.ones(self.fc.in_features))

    def forward(self, tokens: Tensor, states: Tensor, anchors: Tensor) -> Tensor:
        """What the head reads for each anchor's drafts: [anchors, block - 1, H]. `states` are [L - 1, taps, H]."""
        learned, device, seen = self.learned, tokens.device, int(anchors.max())
        context = self.hidden_norm(self.fc(states[:seen].flatten(1).float() * self.tap_scales).float())
        rows = torch.full((len(anchors), learned.block), learned.mask_token, device=device)
        rows[:, 0] = tokens[anchors]
        x, owner = (
            self.embedding[rows.flatten()].float() * learned.embedding_scale,
            anchors.repeat_interleave(learned.block),
        )
        own = (anchors[:, None] + torch.arange(learned.block, device=device)).flatten()
        positions = torch.cat([torch.arange(seen, device=device), own])
        visible = torch.cat([positions[:seen] < owner[:, None], owner == owner[:, None]], dim=1)
        for layer, two_way in zip(self.layers, learned.two_way, strict=True):
            x = layer(x, context, positions, visible if two_way else visible & (positions <= own[:, None]))
        return self.norm(x).view(len(anchors), learned.block, -1)[:, 1:]

    def exported(self) -> dict[str, Tensor]:
        tensors = self.state_dict()
        tensors["fc.weight"] = tensors["fc.weight"] * tensors.pop("tap_scales")
        return {name: tensor.to("cpu", torch.bfloat16).contiguous() for name, tensor in tensors.items()}

    def start_from(self, tensors: dict[str, Tensor]) -> None:
        weight = tensors["fc.weight"].to(self.tap_scales) / self.tap_scales
        self.load_state_dict(tensors | {"fc.weight": weight, "tap_scales": self.tap_scales})
