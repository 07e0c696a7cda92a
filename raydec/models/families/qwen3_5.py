"""Qwen3.5 and 3.6: Gated DeltaNet in most layers, and gated attention in the rest. Norms scale by 1 + weight."""

from typing import Any

from raydec.core.errors import SetupError
from raydec.models.families.common import (
    EXPERT_NAMES,
    FULL,
    LINEAR,
    attention,
    decoder_spec,
    layer_types,
    read_rope,
    require,
)
from raydec.models.spec import DeltaNetSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, TensorNames

_NAMES = TensorNames(prefixes=("model.language_model.", "model."), skipped=("model.visual.", "mtp."))


def _describe(config: Any, mlp: MlpSpec | MoeSpec) -> ModelSpec:
    require(config, attn_output_gate=(True,), output_gate_type=("silu", "swish"))
    rope = read_rope(config, config.head_dim, partial=True)  # for text, mRoPE's three positions are one
    full = attention(config, rope=rope, qk_norm=True, gate="sigmoid", gate_width=config.head_dim)
    recurrent = DeltaNetSpec(
        key_heads=config.linear_num_key_heads,
        heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_kernel_size=config.linear_conv_kernel_dim,
    )
    if recurrent.key_heads < 1 or recurrent.heads % recurrent.key_heads:
        raise SetupError(f"its {recurrent.heads} linear value heads don't divide among {recurrent.key_heads} key heads")
    layers = (LayerSpec(full if kind == FULL else recurrent, mlp) for kind in layer_types(config, FULL, LINEAR))
    return decoder_spec(config, layers, names=_NAMES, gain_offset=1.0)


def describe_dense(config: Any) -> ModelSpec:
    return _describe(config, MlpSpec(config.intermediate_size))


def describe_moe(config: Any) -> ModelSpec:
    require(config, mlp_only_layers=([],), decoder_sparse_step=(1,), norm_topk_prob=(True,))
    experts = MoeSpec(
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        names=EXPERT_NAMES,
        shared_width=config.shared_expert_intermediate_size,
        shared_gate=True,
    )
    return _describe(config, experts)
