"""A model's maths, as plain values: all that a rank needs from its config."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExpertNames:
    """One way that checkpoints name an expert layer's tensors, after `model.layers.N.`."""

    router: str
    down: str  # [E, H, width], or with {} for the expert, [H, width]
    gate_up: str | None = None  # [E, 2 * width, H], the gate first
    gate: str | None = None  # with {} for the expert
    up: str | None = None


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    width: int
    normalize: bool  # the chosen experts' shares sum to 1
    layers: frozenset[int]
    names: tuple[ExpertNames, ...]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    amplitude: float


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    max_positions: int
    norm_eps: float
    rope: Rope
    attention_scale: float
    tied_head: bool
    weight_bytes: int  # an element's, by the config
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    experts: Experts | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None
