"""gpt-oss: attention sinks, alternating sliding-window and full layers, and experts with biases and clamped SwiGLU."""

from typing import Any

from raydec.models.families.common import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    attention_spec,
    decoder_spec,
    layer_types,
    require_values,
)
from raydec.models.layers.moe import ExpertNames, MoeSpec
from raydec.models.spec import LayerSpec, ModelSpec

EXPERT_NAMES = ExpertNames(
    router="mlp.router.weight",
    gate_up="mlp.experts.gate_up_proj",
    down="mlp.experts.down_proj",
    interleaved=True,
    transposed=True,
)
_DEFAULT_SWIGLU_ALPHA = 1.702  # in x * sigmoid(alpha * x); the published configs leave it out


def build_spec(config: Any) -> ModelSpec:
    require_values(config, experts_per_token=(config.num_experts_per_tok,))
    swiglu_alpha = float(getattr(config, "swiglu_alpha", _DEFAULT_SWIGLU_ALPHA))
    moe = MoeSpec(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        names=(EXPERT_NAMES,),
        bias=True,
        clamp=(swiglu_alpha, float(config.swiglu_limit)),
    )
    types = layer_types(config, FULL_ATTENTION, SLIDING_ATTENTION)
    return decoder_spec(
        config, (LayerSpec(attention_spec(config, layer_type, sinks=True), moe) for layer_type in types)
    )
