"""Qwen2 has biases on Q, K and V. Qwen3 norms each query and key head, and has a form with experts."""

from typing import Any

from raydec.core.errors import SetupError
from raydec.models.families.common import decoder_spec
from raydec.models.spec import ExpertNames, Experts, ModelSpec

_EXPERT_NAMES = (
    ExpertNames(
        router="mlp.gate.weight",
        gate="mlp.experts.{}.gate_proj.weight",
        up="mlp.experts.{}.up_proj.weight",
        down="mlp.experts.{}.down_proj.weight",
    ),
    ExpertNames(router="mlp.gate.weight", gate_up="mlp.experts.gate_up_proj", down="mlp.experts.down_proj"),
)


def _qwen_spec(config: Any, **differences: Any) -> ModelSpec:
    layer_types = getattr(config, "layer_types", None)
    if ("sliding_attention" in layer_types) if layer_types else config.sliding_window:
        raise SetupError("sliding-window attention (use_sliding_window) is not supported")
    return decoder_spec(config, **differences)


def describe_qwen2(config: Any) -> ModelSpec:
    return _qwen_spec(config, qkv_bias=True, output_bias=False)


def describe_qwen3(config: Any) -> ModelSpec:
    return _qwen_spec(config, qk_norm=True)


def describe_qwen3_moe(config: Any) -> ModelSpec:
    layers = frozenset(
        layer
        for layer in range(config.num_hidden_layers)
        if config.num_experts and layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0
    )
    experts = Experts(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, config.norm_topk_prob,
        layers, _EXPERT_NAMES,
    )  # fmt: skip
    return _qwen_spec(config, qk_norm=True, experts=experts if layers else None)
