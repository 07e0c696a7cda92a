"""gpt-oss: sinks in every softmax, sliding layers between full ones, a clamped SwiGLU, and biases throughout."""

from typing import Any

from raydec.models.families.common import FULL, SLIDING, attention, decoder_spec, layer_types, require
from raydec.models.spec import ExpertNames, LayerSpec, ModelSpec, MoeSpec

EXPERT_NAMES = ExpertNames(
    router="mlp.router.weight", gate_up="mlp.experts.gate_up_proj", down="mlp.experts.down_proj", interleaved=True
)


def describe(config: Any) -> ModelSpec:
    require(config, experts_per_token=(config.num_experts_per_tok,))
    experts = MoeSpec(
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        width=config.intermediate_size,
        names=(EXPERT_NAMES,),
        bias=True,
        clamp=(float(getattr(config, "swiglu_alpha", 1.702)), float(config.swiglu_limit)),
    )
    types = layer_types(config, FULL, SLIDING)
    return decoder_spec(config, (LayerSpec(attention(config, kind, sinks=True), experts) for kind in types))
