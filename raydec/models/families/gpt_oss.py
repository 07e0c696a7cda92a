"""gpt-oss: attention sinks, alternating sliding-window and full layers, and experts with biases and clamped SwiGLU."""

from typing import Any

from raydec.models.families.common import FULL, SLIDING, attention, decoder_spec, layer_types, require
from raydec.models.spec import ExpertNames, LayerSpec, ModelSpec, MoeSpec

EXPERT_NAMES = ExpertNames(
    router="mlp.router.weight", gate_up="mlp.experts.gate_up_proj", down="mlp.experts.down_proj", interleaved=True
)
_DEFAULT_SWIGLU_ALPHA = 1.702  # in x * sigmoid(alpha * x); the published configs leave it out


def build_spec(config: Any) -> ModelSpec:
    require(config, experts_per_token=(config.num_experts_per_tok,))
    swiglu_alpha = float(getattr(config, "swiglu_alpha", _DEFAULT_SWIGLU_ALPHA))
    moe = MoeSpec(
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        width=config.intermediate_size,
        names=(EXPERT_NAMES,),
        bias=True,
        clamp=(swiglu_alpha, float(config.swiglu_limit)),
    )
    types = layer_types(config, FULL, SLIDING)
    return decoder_spec(config, (LayerSpec(attention(config, layer_type, sinks=True), moe) for layer_type in types))
