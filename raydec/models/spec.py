"""A model's maths and its tensors' names, as plain values: all that a rank needs from its config."""

from dataclasses import dataclass, field

from raydec.models.weights.quantization_config import QuantizationConfig


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # one for each rotated pair; the rest of a head is left alone
    amplitude: float


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec
    scale: float
    window: int = 0  # keys that a token sees, if it slides
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False
    gate: str | None = None  # sigmoid, whose logits follow each head's query in q_proj; or softplus, from g_proj
    gate_width: int = 1  # its logits a head


@dataclass(frozen=True, kw_only=True)
class MlaSpec:
    """Multi-head latent attention: every head reads one compressed key, which is also the value."""

    heads: int
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int  # the part of a query that is not rotated
    qk_rope_head_dim: int
    v_head_dim: int
    rope: RopeSpec
    scale: float
    interleaved: bool  # rotated pairs are neighbours
    bias: bool
    window: int = 0

    @property
    def head_dim(self) -> int:
        return self.qk_rope_head_dim + self.kv_lora_rank


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int


@dataclass(frozen=True)
class MlpSpec:
    width: int
    bias: bool = False


@dataclass(frozen=True)
class ExpertNames:
    """One way that checkpoints name an expert layer's tensors. With {} for the expert, each has its own."""

    router: str
    down: str
    gate_up: str | None = None  # [E, 2 * width, H], the gate first
    gate: str | None = None
    up: str | None = None
    interleaved: bool = False  # gate and up alternate, and unquantised matrices are transposed


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    count: int
    top_k: int
    width: int
    names: tuple[ExpertNames, ...]
    normalize: bool = True  # the chosen experts' shares sum to 1
    corrections: tuple[str, ...] = ()  # names of the bias on a sigmoid router's choice; a softmax router has none
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    softcap: float = 0.0
    bias: bool = False  # on the router and on the experts
    clamp: tuple[float, float] | None = None  # SwiGLU's alpha and limit
    shared_width: int = 0  # of an MLP that every token passes through
    shared_names: tuple[str, ...] = ("shared_expert", "shared_experts")
    shared_gate: bool = False


AnyAttentionSpec = AttentionSpec | MlaSpec | DeltaNetSpec


@dataclass(frozen=True)
class LayerSpec:
    attention: AnyAttentionSpec
    mlp: MlpSpec | MoeSpec


@dataclass(frozen=True)
class TensorNames:
    prefixes: tuple[str, ...] = ("model.",)  # the published one first
    layers: tuple[str, ...] = ("layers",)
    heads: tuple[str, ...] = ("lm_head.weight",)
    skipped: tuple[str, ...] = ()  # prefixes of tensors that text generation doesn't use


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_positions: int
    norm_eps: float
    tied_head: bool
    float_bytes: int  # an unquantised element's, by the config
    names: TensorNames = field(default_factory=TensorNames)
    quantization: QuantizationConfig = field(default_factory=QuantizationConfig)
    norm_weight_offset: float = 0.0  # a norm scales by this plus its weight
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def window(self) -> int:
        """The widest sliding layer's, or 0."""
        return max(
            (layer.attention.window for layer in self.layers if not isinstance(layer.attention, DeltaNetSpec)),
            default=0,
        )

    @property
    def recurrent(self) -> bool:
        return any(isinstance(layer.attention, DeltaNetSpec) for layer in self.layers)

    @property
    def stateful(self) -> bool:
        """Whether a sequence keeps more than pages."""
        return self.recurrent or self.window > 0
