"""What the families share: a pre-norm decoder with rotary attention and SwiGLU."""

from typing import Any

import torch

from raydec.core.errors import SetupError
from raydec.models.spec import ModelSpec, Rope

# The other types change their frequencies with the sequence's length, which cached keys can't follow.
_SCALED_ROPES = ("linear", "llama3", "yarn")


def _rope(config: Any, head_dim: int) -> Rope:
    parameters = config.rope_parameters
    kind = parameters["rope_type"]
    if parameters.get("partial_rotary_factor", 1.0) != 1.0:
        raise SetupError("partial_rotary_factor is not supported")
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        return Rope(tuple((1.0 / parameters["rope_theta"] ** exponents).tolist()), 1.0)
    if kind not in _SCALED_ROPES:
        raise SetupError(f"RoPE type {kind!r} is not supported; these are: default, {', '.join(_SCALED_ROPES)}")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
    return Rope(tuple(frequencies.tolist()), float(amplitude))


def decoder_spec(config: Any, **differences: Any) -> ModelSpec:
    if config.hidden_act not in ("silu", "swish"):
        raise SetupError(f"hidden_act {config.hidden_act!r} is not supported; only silu is")
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if kv_heads < 1 or heads % kv_heads:
        raise SetupError(f"its {heads} attention heads don't divide among {kv_heads} key-value heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    shared = {
        "family": config.model_type,
        "vocab_size": config.vocab_size,
        "hidden": config.hidden_size,
        "layers": config.num_hidden_layers,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "mlp_width": config.intermediate_size,
        "max_positions": config.max_position_embeddings,
        "norm_eps": float(config.rms_norm_eps),
        "rope": _rope(config, head_dim),
        "attention_scale": head_dim**-0.5,
        "tied_head": config.tie_word_embeddings,
        "weight_bytes": 4 if config.dtype == torch.float32 else 2,
        "qkv_bias": getattr(config, "attention_bias", False),
        "output_bias": getattr(config, "attention_bias", False),
    }
    spec = ModelSpec(**shared | differences)
    if spec.experts and not 1 <= spec.experts.top_k <= spec.experts.count:
        raise SetupError(f"num_experts_per_tok is {spec.experts.top_k}, of {spec.experts.count} experts")
    return spec
