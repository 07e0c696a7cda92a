"""A model's maths and its tensors' names, as plain values: all that a rank needs from its config."""

from dataclasses import dataclass, field

from raydec.models.schemes import Quantization


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # one for each rotated pair; the rest of a head is left alone
    amplitude: float


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float
    window: int = 0  # keys that a token sees, if it slides
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False
    gate: str | None = None  # sigmoid, whose logits follow each head's query in q_proj; or softplus, from g_proj
    gate_width: int = 1  # its logits a head


@dataclass(frozen=True, kw_only=True)
class Latent:
    """Multi-head latent attention: every head reads one compressed key, which is also the value."""

    heads: int
    query_rank: int | None
    rank: int
    plain_dim: int  # the part of a query that is not rotated
    rope_dim: int
    value_dim: int
    rope: Rope
    scale: float
    interleaved: bool  # rotated pairs are neighbours
    bias: bool
    window: int = 0

    @property
    def head_dim(self) -> int:
        return self.rope_dim + self.rank


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int


@dataclass(frozen=True)
class Mlp:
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
class Experts:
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


Mixer = Attention | Latent | DeltaNet


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    mlp: Mlp | Experts


@dataclass(frozen=True)
class Names:
    prefixes: tuple[str, ...] = ("model.",)  # the published one first
    layers: tuple[str, ...] = ("layers",)
    heads: tuple[str, ...] = ("lm_head.weight",)
    skipped: tuple[str, ...] = ()  # prefixes of tensors that text generation doesn't use


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden: int
    layers: tuple[Layer, ...]
    max_positions: int
    norm_eps: float
    tied_head: bool
    float_bytes: int  # an unquantised element's, by the config
    names: Names = field(default_factory=Names)
    quantization: Quantization = field(default_factory=Quantization)
    gain_offset: float = 0.0  # a norm scales by this plus its weight
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def window(self) -> int:
        """The widest sliding layer's, or 0."""
        return max((layer.mixer.window for layer in self.layers if not isinstance(layer.mixer, DeltaNet)), default=0)

    @property
    def recurrent(self) -> bool:
        return any(isinstance(layer.mixer, DeltaNet) for layer in self.layers)

    @property
    def stateful(self) -> bool:
        """Whether a sequence keeps more than pages."""
        return self.recurrent or self.window > 0
