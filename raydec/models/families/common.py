"""What the families share: reading and checking the config of a pre-norm decoder with RoPE and SwiGLU."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from raydec.core.errors import SetupError
from raydec.models.layers.attention import AttentionSpec
from raydec.models.layers.moe import ExpertNames, MoeSpec
from raydec.models.spec import LayerSpec, ModelSpec, RopeSpec

# The values of transformers' `layer_types`.
FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
LINEAR_ATTENTION = "linear_attention"

# The usual names of an MoE layer's tensors: one tensor per expert as published, or stacked as transformers holds them.
EXPERT_NAMES = (
    ExpertNames(
        router="mlp.gate.weight",
        gate="mlp.experts.{}.gate_proj.weight",
        up="mlp.experts.{}.up_proj.weight",
        down="mlp.experts.{}.down_proj.weight",
    ),
    ExpertNames(router="mlp.gate.weight", gate_up="mlp.experts.gate_up_proj", down="mlp.experts.down_proj"),
)

# transformers' other RoPE types change their frequencies as a sequence grows, which would invalidate the cached keys.
_SCALED_ROPE_TYPES = ("linear", "llama3", "yarn")
# Features of other architectures that we don't implement. A converted config may still carry these keys.
_UNSUPPORTED_KEYS = ("attn_logit_softcapping", "final_logit_softcapping", "attention_chunk_size", "clip_qkv", "alibi")


def require_values(config: Any, **allowed: tuple[Any, ...]) -> None:
    """Raises SetupError if a config key is set to a value that isn't listed for it. An empty tuple allows no value.

    transformers ignores many keys that a model's own code obeys, so ignoring them too could give wrong output silently.
    """
    for key, values in allowed.items():
        value = getattr(config, key, None)
        if value is not None and value not in values:
            hint = f"; only {values[0]!r} is" if values else ""
            raise SetupError(f"{key} {value!r} is not supported{hint}")


def layer_types(config: Any, *allowed: str) -> list[str]:
    """Each layer's attention type, which must be among `allowed`. If the config lists none, all have the first."""
    types = getattr(config, "layer_types", None) or [allowed[0]] * config.num_hidden_layers
    if unknown := set(types) - set(allowed):
        raise SetupError(f"layer type {min(unknown)!r} is not supported in {config.model_type}")
    if SLIDING_ATTENTION in types and (config.sliding_window or 0) < 1:
        raise SetupError(f"the config has sliding-window layers, but its sliding_window is {config.sliding_window}")
    return list(types)


def read_head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def read_rope(config: Any, head_dim: int, partial: bool = False, layer_type: str | None = None) -> RopeSpec:
    """Computes the RoPE frequencies as transformers does.

    `partial` allows a `partial_rotary_factor` below 1. Give `layer_type` if the config has RoPE parameters for each.
    """
    parameters = config.rope_parameters.get(layer_type) if layer_type else config.rope_parameters
    if not parameters or "rope_theta" not in parameters:
        raise SetupError(f"rope_parameters has no rope_theta for {layer_type or 'its'} layers")
    rotary_factor = parameters.get("partial_rotary_factor", 1.0)
    rotary_dim = int(head_dim * rotary_factor)
    if (rotary_factor != 1.0 and not partial) or not 0 < rotary_dim <= head_dim or rotary_dim % 2:
        raise SetupError(f"partial_rotary_factor {rotary_factor} is not supported in {config.model_type}")
    rope_type = parameters.get("rope_type")
    if rope_type == "default":
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
        inv_freq = 1.0 / parameters["rope_theta"] ** exponents
        return RopeSpec(inv_freq=tuple(inv_freq.tolist()), attention_factor=1.0)
    if rope_type not in _SCALED_ROPE_TYPES:
        supported = ", ".join(("default", *_SCALED_ROPE_TYPES))
        raise SetupError(f"RoPE type {rope_type!r} is not supported; these are: {supported}")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    inv_freq, attention_factor = ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=layer_type)
    return RopeSpec(inv_freq=tuple(inv_freq.tolist()), attention_factor=float(attention_factor))


def attention_spec(
    config: Any,
    layer_type: str = FULL_ATTENTION,
    *,
    num_heads: int | None = None,
    rope: RopeSpec | None = None,
    **overrides: Any,
) -> AttentionSpec:
    """Reads a layer's attention from Llama's config keys. The keyword arguments replace fields of the result."""
    head_dim = read_head_dim(config)
    has_bias = getattr(config, "attention_bias", False)
    spec = AttentionSpec(
        num_heads=config.num_attention_heads if num_heads is None else num_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        rope=rope or read_rope(config, head_dim),
        scale=head_dim**-0.5,
        sliding_window=config.sliding_window if layer_type == SLIDING_ATTENTION else 0,
        qkv_bias=has_bias,
        output_bias=has_bias,
    )
    spec = replace(spec, **overrides)
    if spec.num_kv_heads < 1 or spec.num_heads % spec.num_kv_heads:
        raise SetupError(f"its {spec.num_heads} attention heads don't divide among {spec.num_kv_heads} key-value heads")
    return spec


def _check_routing(moe: MoeSpec) -> None:
    num_experts = moe.num_experts
    num_groups = moe.num_expert_groups
    has_equal_groups = num_groups >= moe.topk_groups >= 1 and num_experts % num_groups == 0
    # Where only some groups are selected, a group's score is the sum of its two best experts' scores.
    has_too_small_groups = moe.topk_groups < num_groups and num_experts < 2 * num_groups
    if not has_equal_groups or has_too_small_groups:
        raise SetupError(
            f"its {num_experts} experts can't form {num_groups} groups, of which {moe.topk_groups} are chosen"
        )
    num_eligible = num_experts // num_groups * moe.topk_groups
    if not 1 <= moe.top_k <= num_eligible:
        raise SetupError(f"num_experts_per_tok is {moe.top_k}, but a token chooses among {num_eligible} experts")


def decoder_spec(config: Any, layers: Iterable[LayerSpec], **overrides: Any) -> ModelSpec:
    """Builds and checks a model's spec from its layers and the usual config keys. `overrides` sets further fields."""
    require_values(config, hidden_act=("silu", "swish"), is_causal=(True,), **dict.fromkeys(_UNSUPPORTED_KEYS, (0,)))
    spec = ModelSpec(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(layers),
        max_position_embeddings=config.max_position_embeddings,
        rms_norm_eps=float(config.rms_norm_eps),
        tie_word_embeddings=getattr(config, "tie_word_embeddings", False),
        float_bytes=4 if config.dtype == torch.float32 else 2,
        **overrides,
    )
    if not spec.layers:
        raise SetupError("the config has no layers")
    if not spec.sliding_window and getattr(config, "layer_types", None) is None:
        require_values(config, sliding_window=())  # the config may ask for a window that this family never reads
    for layer in spec.layers:
        if isinstance(layer.mlp, MoeSpec):
            _check_routing(layer.mlp)
    return spec
