"""Qwen3-Next, 3.5 and 3.6: Gated DeltaNet in most layers, gated attention in the rest. Norms scale by 1 + weight."""

from typing import Any

from raydec.core.errors import SetupError
from raydec.models.families.common import (
    EXPERT_NAMES,
    FULL_ATTENTION,
    LINEAR_ATTENTION,
    attention_spec,
    decoder_spec,
    layer_types,
    read_rope,
    require_values,
)
from raydec.models.layers.gated_delta_net import DeltaNetSpec
from raydec.models.layers.mlp import MlpSpec
from raydec.models.layers.moe import MoeSpec
from raydec.models.spec import LayerSpec, ModelSpec, TensorNames

_NAMES = TensorNames(prefixes=("model.language_model.", "model."), ignored_prefixes=("model.visual.", "mtp."))


def _build_spec(config: Any, mlp: MlpSpec | MoeSpec) -> ModelSpec:
    require_values(config, attn_output_gate=(True,), output_gate_type=("silu", "swish"))
    # The config asks for multimodal RoPE. A text token's three positions are equal, which makes that ordinary RoPE.
    rope = read_rope(config, config.head_dim, partial=True)
    full = attention_spec(config, rope=rope, qk_norm=True, gate="sigmoid", gate_width=config.head_dim)
    delta_net = DeltaNetSpec(
        num_key_heads=config.linear_num_key_heads,
        num_heads=config.linear_num_value_heads,
        key_head_dim=config.linear_key_head_dim,
        value_head_dim=config.linear_value_head_dim,
        conv_kernel_size=config.linear_conv_kernel_dim,
        fused_by_key_head=config.model_type == "qwen3_next",
    )
    if delta_net.num_key_heads < 1 or delta_net.num_heads % delta_net.num_key_heads:
        raise SetupError(
            f"its {delta_net.num_heads} linear value heads don't divide among {delta_net.num_key_heads} key heads"
        )
    types = layer_types(config, FULL_ATTENTION, LINEAR_ATTENTION)
    layers = (LayerSpec(full if layer_type == FULL_ATTENTION else delta_net, mlp) for layer_type in types)
    return decoder_spec(config, layers, names=_NAMES, norm_weight_offset=1.0)


def build_dense_spec(config: Any) -> ModelSpec:
    return _build_spec(config, MlpSpec(config.intermediate_size))


def build_moe_spec(config: Any) -> ModelSpec:
    require_values(config, mlp_only_layers=([],), decoder_sparse_step=(1,), norm_topk_prob=(True,))
    moe = MoeSpec(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        names=EXPERT_NAMES,
        shared_intermediate_size=config.shared_expert_intermediate_size,
        shared_gate=True,
    )
    return _build_spec(config, moe)
