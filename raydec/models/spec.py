"""A model's architecture and the names of its checkpoint's tensors, as frozen plain values.

A family (see `families/`) builds a `ModelSpec` from transformers' config. Sharding, loading, memory accounting and the
forward pass read only the spec, whose layers are of the kinds in `layers/`. Sizes are the whole model's.
"""

from dataclasses import dataclass, field, replace

from raydec.models.layers.base import AnyAttentionSpec, AnyMlpSpec
from raydec.models.weights.quantization_config import QuantizationConfig


@dataclass(frozen=True)
class RopeSpec:
    """Rotary position embedding, with any context scaling (YaRN, Llama 3, linear) already applied."""

    # Radians per position, for each rotated pair. With partial RoPE the pairs cover only the start of a head.
    inv_freq: tuple[float, ...]
    attention_factor: float  # multiplies the cosines and sines


@dataclass(frozen=True)
class LayerSpec:
    """One pre-norm decoder layer."""

    attention: AnyAttentionSpec
    mlp: AnyMlpSpec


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
        return max((layer.attention.sliding_window for layer in self.layers), default=0)

    @property
    def has_recurrent_layers(self) -> bool:
        return any(layer.attention.is_recurrent for layer in self.layers)

    @property
    def needs_state_slots(self) -> bool:
        """Whether a sequence needs a state slot besides its pages, for sliding-window rings or recurrent state."""
        return self.has_recurrent_layers or self.sliding_window > 0
