"""What the families share: a pre-norm decoder with SwiGLU, and the checks on its config."""

from collections.abc import Iterable
from typing import Any

import torch

from raydec.core.errors import SetupError
from raydec.models.spec import AttentionSpec, ExpertNames, LayerSpec, ModelSpec, MoeSpec, RopeSpec

# The other types change their frequencies with the sequence's length, which cached keys can't follow.
_SCALED_ROPES = ("linear", "llama3", "yarn")
# Keys that change the maths of other families, and that a converted config may carry over.
_FOREIGN_KEYS = ("attn_logit_softcapping", "final_logit_softcapping", "attention_chunk_size", "clip_qkv", "alibi")
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
EXPERT_NAMES = (
    ExpertNames(
        router="mlp.gate.weight",
        gate="mlp.experts.{}.gate_proj.weight",
        up="mlp.experts.{}.up_proj.weight",
        down="mlp.experts.{}.down_proj.weight",
    ),
    ExpertNames(router="mlp.gate.weight", gate_up="mlp.experts.gate_up_proj", down="mlp.experts.down_proj"),
)


def require(config: Any, **allowed: tuple[Any, ...]) -> None:
    """Refuses a key that is set to anything else. transformers ignores many that its authors' code obeys."""
    for key, values in allowed.items():
        if (value := getattr(config, key, None)) is not None and value not in values:
            raise SetupError(f"{key} {value!r} is not supported" + (f"; only {values[0]!r} is" if values else ""))


def layer_types(config: Any, *allowed: str) -> list[str]:
    types = getattr(config, "layer_types", None) or [allowed[0]] * config.num_hidden_layers
    if unknown := set(types) - set(allowed):
        raise SetupError(f"layer type {min(unknown)!r} is not supported in {config.model_type}")
    if SLIDING in types and (config.sliding_window or 0) < 1:
        raise SetupError(f"it has sliding layers, and a sliding_window of {config.sliding_window}")
    return list(types)


def read_rope(config: Any, head_dim: int, partial: bool = False, layer_type: str | None = None) -> RopeSpec:
    parameters = config.rope_parameters.get(layer_type) if layer_type else config.rope_parameters
    if not parameters or "rope_theta" not in parameters:
        raise SetupError(f"rope_parameters has no rope_theta for {layer_type or 'its'} layers")
    kind, share = parameters.get("rope_type"), parameters.get("partial_rotary_factor", 1.0)
    size = int(head_dim * share)
    if (share != 1.0 and not partial) or not 0 < size <= head_dim or size % 2:
        raise SetupError(f"partial_rotary_factor {share} is not supported in {config.model_type}")
    if kind == "default":
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        return RopeSpec(tuple((1.0 / parameters["rope_theta"] ** exponents).tolist()), 1.0)
    if kind not in _SCALED_ROPES:
        raise SetupError(f"RoPE type {kind!r} is not supported; these are: default, {', '.join(_SCALED_ROPES)}")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    return RopeSpec(tuple(frequencies.tolist()), float(amplitude))


def attention(config: Any, layer_type: str = FULL, **differences: Any) -> AttentionSpec:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    usual = {
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_dim": head_dim,
        "rope": differences.get("rope") or read_rope(config, head_dim),
        "scale": head_dim**-0.5,
        "window": config.sliding_window if layer_type == SLIDING else 0,
        "qkv_bias": getattr(config, "attention_bias", False),
        "output_bias": getattr(config, "attention_bias", False),
    }
    spec = AttentionSpec(**usual | differences)
    if spec.kv_heads < 1 or spec.heads % spec.kv_heads:
        raise SetupError(f"its {spec.heads} attention heads don't divide among {spec.kv_heads} key-value heads")
    return spec


def _check_experts(spec: MoeSpec) -> None:
    grouped = spec.groups >= spec.top_groups >= 1 and spec.count % spec.groups == 0
    if not grouped or (spec.top_groups < spec.groups and spec.count < 2 * spec.groups):
        raise SetupError(
            f"its {spec.count} experts can't form {spec.groups} groups, of which {spec.top_groups} are chosen"
        )
    if not 1 <= spec.top_k <= spec.count // spec.groups * spec.top_groups:
        raise SetupError(
            f"num_experts_per_tok is {spec.top_k}, of {spec.count // spec.groups * spec.top_groups} experts"
        )


def decoder_spec(config: Any, layers: Iterable[LayerSpec], **differences: Any) -> ModelSpec:
    require(config, hidden_act=("silu", "swish"), is_causal=(True,), **dict.fromkeys(_FOREIGN_KEYS, (0,)))
    spec = ModelSpec(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(layers),
        max_positions=config.max_position_embeddings,
        norm_eps=float(config.rms_norm_eps),
        tied_head=config.tie_word_embeddings,
        float_bytes=4 if config.dtype == torch.float32 else 2,
        **differences,
    )
    if not spec.layers:
        raise SetupError("it has no layers")
    if not spec.window and getattr(config, "layer_types", None) is None:
        require(config, sliding_window=())
    for layer in spec.layers:
        if isinstance(layer.mlp, MoeSpec):
            _check_experts(layer.mlp)
    return spec
