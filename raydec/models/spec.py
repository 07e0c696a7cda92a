"""A model's architecture and the names of its checkpoint's tensors, as frozen plain values.

A family (see `families/`) builds a `ModelSpec` from transformers' config. Sharding, loading, memory accounting and the
forward pass read only the spec. All sizes here are the whole model's, before sharding.
"""

from dataclasses import dataclass, field, replace

from raydec.models.weights.quantization_config import QuantizationConfig


@dataclass(frozen=True)
class RopeSpec:
    """Rotary position embedding, with any context scaling (YaRN, Llama 3, linear) already applied."""

    # Radians per position, for each rotated pair. With partial RoPE the pairs cover only the start of a head.
    inv_freq: tuple[float, ...]
    attention_factor: float  # multiplies the cosines and sines


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Multi-head or grouped-query attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec
    scale: float  # multiplies the scores before the softmax
    sliding_window: int = 0  # keys that a token sees, its own included; 0 means full attention
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # an RMS norm on each query and key head, before RoPE
    sinks: bool = False  # a learned logit per head that joins the softmax and has no value
    # The activation of a gate on the attention output, if there is one. The logits of a "sigmoid" gate follow each
    # head's query in q_proj. Those of a "softplus" gate come from g_proj.
    gate: str | None = None
    gate_width: int = 1  # gate logits per head: 1 or head_dim


@dataclass(frozen=True, kw_only=True)
class MlaSpec:
    """Multi-head latent attention (MLA): all heads share one compressed latent per token, as both key and value."""

    num_heads: int
    q_lora_rank: int | None  # None if queries are projected straight from the hidden state
    kv_lora_rank: int  # the size of the latent
    qk_nope_head_dim: int  # the part of a query or key head that RoPE leaves alone
    qk_rope_head_dim: int
    v_head_dim: int
    rope: RopeSpec
    scale: float  # multiplies the scores before the softmax
    rope_interleave: bool  # RoPE pairs neighbouring values, and not the two halves of a head
    bias: bool  # on kv_a_proj_with_mqa, q_a_proj and o_proj
    sliding_window: int = 0  # keys that a token sees, its own included; 0 means full attention

    @property
    def head_dim(self) -> int:
        """The size of one token's cache entry: the rotated key, then the latent."""
        return self.qk_rope_head_dim + self.kv_lora_rank


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """Gated DeltaNet: linear attention, which keeps a recurrent state of fixed size instead of a KV cache."""

    num_key_heads: int  # queries have as many
    num_heads: int  # value heads, a multiple of the key heads
    key_head_dim: int
    value_head_dim: int
    conv_kernel_size: int  # of the causal convolution over queries, keys and values, in tokens
    fused_by_key_head: bool = False  # Qwen3-Next's in_proj_qkvz and in_proj_ba hold all of one key head's rows together


@dataclass(frozen=True)
class MlpSpec:
    """A dense SwiGLU MLP."""

    intermediate_size: int
    bias: bool = False


@dataclass(frozen=True)
class ExpertNames:
    """One convention for naming an MoE layer's tensors, relative to the layer's prefix.

    With `gate_up`, one tensor stacks all experts: [experts, 2 * intermediate size, hidden size], gate rows first.
    With `gate` and `up`, each expert has its own tensors, and `{}` in a name stands for the expert's index.
    """

    router: str
    down: str
    gate_up: str | None = None
    gate: str | None = None
    up: str | None = None
    interleaved: bool = False  # as in gpt-oss: gate and up rows alternate
    transposed: bool = False  # unquantised matrices are stored as [inputs, outputs]


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    """A mixture of SwiGLU experts with top-k routing, and optionally a shared expert that every token passes through.

    Fields that end in `names` list alternatives. The loader takes the first that the checkpoint has.
    """

    num_experts: int
    top_k: int
    intermediate_size: int  # of one routed expert
    names: tuple[ExpertNames, ...]
    norm_topk_prob: bool = True  # a token's top-k weights are scaled to sum to 1
    # A sigmoid router adds this bias to its scores when it selects experts. With no names, routing is by softmax.
    correction_bias_names: tuple[str, ...] = ()
    num_expert_groups: int = 1
    topk_groups: int = 1  # a token's experts all come from this many groups
    routed_scaling_factor: float = 1.0  # multiplies the top-k weights
    softcap: float = 0.0  # the tanh cap on router logits; 0 means none
    bias: bool = False  # on the router and on the experts
    clamp: tuple[float, float] | None = None  # (alpha, limit) of gpt-oss's clamped SwiGLU
    shared_intermediate_size: int = 0  # 0 means no shared expert
    shared_names: tuple[str, ...] = ("shared_expert", "shared_experts")
    shared_gate: bool = False  # a sigmoid gate scales the shared expert's output


AnyAttentionSpec = AttentionSpec | MlaSpec | DeltaNetSpec


@dataclass(frozen=True)
class LayerSpec:
    """One pre-norm decoder layer."""

    attention: AnyAttentionSpec
    mlp: MlpSpec | MoeSpec


@dataclass(frozen=True)
class TensorNames:
    """The parts of tensor names that differ between families, or between the tools that saved a checkpoint.

    The first three fields list alternatives, starting with the one that the published checkpoints use.
    """

    prefixes: tuple[str, ...] = ("model.",)  # of the embedding, the layers and the final norm
    layer_lists: tuple[str, ...] = ("layers",)  # the part between the prefix and a layer's index
    lm_heads: tuple[str, ...] = ("lm_head.weight",)
    ignored_prefixes: tuple[str, ...] = ()  # of tensors that the target model doesn't use, such as a vision tower's


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Everything that a rank needs from a model's config."""

    family: str  # `model_type` in config.json
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    float_bytes: int  # per unquantised weight, going by the config's dtype
    names: TensorNames = field(default_factory=TensorNames)
    quantization: QuantizationConfig = field(default_factory=QuantizationConfig)
    norm_weight_offset: float = 0.0  # an RMS norm multiplies by this offset plus its stored weight
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each attention and MLP output before it joins the residual stream
    logit_scale: float = 1.0

    def quantized_on_load(self, method: str) -> "ModelSpec":
        """The same model under a value of the `quantize` setting."""
        return replace(self, quantization=replace(self.quantization, on_load=None if method == "none" else method))

    @property
    def sliding_window(self) -> int:
        """The largest sliding window of any layer, in tokens, or 0 if no layer has one."""
        return max(
            (layer.attention.sliding_window for layer in self.layers if not isinstance(layer.attention, DeltaNetSpec)),
            default=0,
        )

    @property
    def has_recurrent_layers(self) -> bool:
        """Whether any layer is a Gated DeltaNet."""
        return any(isinstance(layer.attention, DeltaNetSpec) for layer in self.layers)

    @property
    def needs_state_slots(self) -> bool:
        """Whether a sequence needs a state slot besides its pages, for sliding-window rings or recurrent state."""
        return self.has_recurrent_layers or self.sliding_window > 0
