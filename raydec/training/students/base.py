"""What every student has. Parameters have their published names, and checkpoints depend on their order too."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from raydec.models.layers.attention import AttentionSpec
from raydec.models.learned.spec import LearnedDrafterSpec
from raydec.models.spec import ModelSpec
from raydec.training.example import Example

_TAP_SCALE_EPS = 1e-12


class StudentAttention(nn.Module):
    """Attention's projections, norms and RoPE. Each student decides what its rows attend to."""

    def __init__(self, spec: AttentionSpec, input_size: int, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.spec = spec
        q_size = spec.num_heads * spec.head_dim
        kv_size = spec.num_kv_heads * spec.head_dim
        self.q_proj = nn.Linear(input_size, q_size, bias=spec.qkv_bias)
        self.k_proj = nn.Linear(input_size, kv_size, bias=spec.qkv_bias)
        self.v_proj = nn.Linear(input_size, kv_size, bias=spec.qkv_bias)
        self.o_proj = nn.Linear(q_size, hidden_size, bias=spec.output_bias)
        self.q_norm = nn.RMSNorm(spec.head_dim, eps) if spec.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(spec.head_dim, eps) if spec.qk_norm else nn.Identity()

    def queries(self, x: Tensor, positions: Tensor) -> Tensor:
        """Returns [heads, T, head_dim]."""
        return self._apply_rope(self.q_norm(self._split_heads(self.q_proj(x))), positions)

    def keys_and_values(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns two tensors of [KV heads, T, head_dim]."""
        keys = self._apply_rope(self.k_norm(self._split_heads(self.k_proj(x))), positions)
        return keys, self._split_heads(self.v_proj(x))

    def within_window(self, mask: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        window = self.spec.sliding_window
        return mask & (query_positions[:, None] - key_positions < window) if window else mask

    def output(self, attended: Tensor) -> Tensor:
        """Maps [heads, T, head_dim] to [T, H]."""
        return self.o_proj(attended.transpose(0, 1).flatten(1))

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.spec.head_dim)).transpose(0, 1).float()

    def _apply_rope(self, x: Tensor, positions: Tensor) -> Tensor:
        """Dimensions past the rotated pairs are left alone."""
        rope = self.spec.rope
        angles = positions[:, None] * x.new_tensor(rope.inv_freq, dtype=torch.float32)
        cos = angles.cos() * rope.attention_factor
        sin = angles.sin() * rope.attention_factor
        num_pairs = angles.shape[1]
        first, second, unrotated = x.tensor_split([num_pairs, 2 * num_pairs], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, unrotated], dim=-1)


class StudentMlp(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class StudentLayer(nn.Module):
    """One decoder layer's parts. Its attention reads rows of `attention_inputs` values."""

    def __init__(self, spec: ModelSpec, index: int, attention_inputs: int) -> None:
        super().__init__()
        layer = spec.layers[index]
        assert isinstance(layer.attention, AttentionSpec)
        self.self_attn = StudentAttention(layer.attention, attention_inputs, spec.hidden_size, spec.rms_norm_eps)
        self.mlp = StudentMlp(spec.hidden_size, layer.mlp.intermediate_size)
        self.input_layernorm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps)


class Student(nn.Module, ABC):
    """The drafter being trained. `embedding` and `lm_head`, both [V, H], are the target's and stay frozen."""

    training_depth: int  # the draft positions that it learns from at each anchor
    evaluation_depth: int
    anchors_per_example: int  # the most that one training pass drafts from
    # A greedy draft must match the target's token, and a sampled one its distribution. The labels can mix the two.
    hard_label_weight: float
    regression_weight: float  # in the loss, of the squared error against the target's final hidden state
    # [taps * H] normalises each input channel of `fc`, since a few channels of a residual stream are hundreds of
    # times larger than the rest. It is folded into `fc` on export.
    tap_scales: Tensor

    def __init__(self, spec: ModelSpec, learned: LearnedDrafterSpec, embedding: Tensor, lm_head: Tensor) -> None:
        super().__init__()
        self.learned = learned
        self.embedding = embedding.detach()
        self.lm_head = lm_head.detach()
        self.fc = nn.Linear(len(learned.taps) * spec.hidden_size, spec.hidden_size, bias=False)
        self.register_buffer("tap_scales", torch.ones(self.fc.in_features))

    @abstractmethod
    def forward(self, tokens: Tensor, tap_states: Tensor, anchors: Tensor, depth: int | None = None) -> Tensor:
        """Drafts from each anchor, and returns the final hidden states [anchors, depth, H].

        `tokens` is [L], `tap_states` is [L - 1, taps, H], and `anchors` are positions in `tokens`. A draft position
        that reads the token before it is given the true one. The default depth is `training_depth`.
        """

    @abstractmethod
    def initialize(self, examples: list[Example]) -> None:
        """Adjusts the random weights in place, so that it starts learning at once. `fit_tap_scales` comes first."""

    def training_anchors(self, example: Example) -> Tensor:
        """The positions that it learns to draft from."""
        return example.anchors

    def fit_tap_scales(self, examples: list[Example]) -> None:
        mean_squares = [each.tap_states[each.anchors - 1].flatten(1).float().square().mean(0) for each in examples]
        self.tap_scales.copy_(torch.stack(mean_squares).mean(0).add(_TAP_SCALE_EPS).rsqrt())

    def project_taps(self, tap_states: Tensor) -> Tensor:
        """Maps [T, taps, H] to [T, H]."""
        return self.fc(tap_states.flatten(1).float() * self.tap_scales).float()

    def logits(self, hidden: Tensor, lm_head_rows: Tensor) -> Tensor:
        """The logits of just those tokens whose rows of the LM head are given."""
        return (hidden * self.learned.head.logit_scale) @ lm_head_rows.T

    def export_weights(self) -> dict[str, Tensor]:
        """Returns the tensors of its published checkpoint, in bf16, without an embedding or an LM head."""
        tensors = self.state_dict()
        tensors["fc.weight"] = tensors["fc.weight"] * tensors.pop("tap_scales")
        return {name: tensor.to("cpu", torch.bfloat16).contiguous() for name, tensor in tensors.items()}

    def export_head(self, vocabulary: Tensor) -> tuple[dict[str, Tensor], dict[str, int]]:
        """Returns any tensors and config keys with which its published format describes an LM head for these ids."""
        return {}, {}

    def load_weights(self, tensors: dict[str, Tensor]) -> None:
        """Takes the tensors of a published checkpoint, and keeps the present `tap_scales`."""
        own = {name: tensors[name] for name, _ in self.named_parameters()}
        own["fc.weight"] = own["fc.weight"].to(self.tap_scales) / self.tap_scales
        self.load_state_dict(own | {"tap_scales": self.tap_scales})
