"""Multi-token prediction (MTP): an extra decoder layer that DeepSeek's, GLM's and Qwen's own checkpoints include."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

from raydec.core.errors import SetupError
from raydec.models.learned.config import read_config_json
from raydec.models.learned.spec import LearnedDrafterSpec
from raydec.models.learned.weight_map import DrafterWeightMaps, norm_weight
from raydec.models.sharding import UNSHARDED, Shard
from raydec.models.spec import LayerSpec, ModelSpec
from raydec.models.weights.source import ModelSource
from raydec.models.weights.weight_map import linear_slice, weight_map_at

if TYPE_CHECKING:
    from raydec.models.learned.networks import ChainNetwork, NetworkParts


class _MtpModuleNames(NamedTuple):
    layer_prefix: str
    embedding_norm: str
    hidden_norm: str
    input_projection: str
    final_norm: str


def _module_names(target: ModelSpec) -> _MtpModuleNames:
    if target.has_recurrent_layers:  # Qwen3.5
        return _MtpModuleNames(
            layer_prefix="mtp.layers.0.",
            embedding_norm="mtp.pre_fc_norm_embedding",
            hidden_norm="mtp.pre_fc_norm_hidden",
            input_projection="mtp.fc",
            final_norm="mtp.norm",
        )
    prefix = f"{target.names.prefixes[0]}layers.{len(target.layers)}."  # DeepSeek stores it after its last layer
    return _MtpModuleNames(
        layer_prefix=prefix,
        embedding_norm=f"{prefix}enorm",
        hidden_norm=f"{prefix}hnorm",
        input_projection=f"{prefix}eh_proj",
        final_norm=f"{prefix}shared_head.norm",
    )


@dataclass(frozen=True, kw_only=True)
class MtpSpec(LearnedDrafterSpec):
    """The target's first MTP layer, which is used for every draft position. It reads the final hidden state."""

    is_own_checkpoint = False

    @classmethod
    def read(cls, source: ModelSource, target: ModelSpec) -> tuple[ModelSpec, Self]:
        from raydec.models.config import read_config, text_config_values
        from raydec.models.families.deepseek import count_mtp_layers

        # The MTP layer has the target's softmax attention, and the MLP of its last layer.
        attentions = (layer.attention.for_mtp() for layer in target.layers if not layer.attention.is_recurrent)
        attention = next(attentions, None)
        if target.has_recurrent_layers:
            unstated = 1 if target.family == "qwen3_next" else 0
            num_mtp_layers = text_config_values(read_config_json(source)).get("mtp_num_hidden_layers", unstated)
        else:
            num_mtp_layers = count_mtp_layers(read_config(source))
        if attention is None or not num_mtp_layers:
            raise SetupError(f"drafter mtp: {source.name} has no MTP layer; DeepSeek's, GLM's and Qwen3.5's do")
        spec = replace(target, layers=(LayerSpec(attention, target.layers[-1].mlp),), tie_word_embeddings=False)
        return spec, cls(taps=(len(target.layers),), draft_vocab_size=target.vocab_size)

    def weight_maps(
        self, spec: ModelSpec, target: ModelSpec, present: Container[str], shard: Shard = UNSHARDED
    ) -> DrafterWeightMaps:
        names = _module_names(target)
        hidden_size = spec.hidden_size
        return DrafterWeightMaps(
            projection={},  # its one tap is stored as it is
            outer={
                "embedding_norm": [norm_weight(names.embedding_norm, hidden_size)],
                "hidden_norm": [norm_weight(names.hidden_norm, hidden_size)],
                "final_norm": [norm_weight(names.final_norm, hidden_size)],
                "input_projection": [linear_slice(names.input_projection, hidden_size, 2 * hidden_size)],
            },
            layers=[weight_map_at(spec, shard, 0, names.layer_prefix, present)],
            ignored_prefixes=("",),  # every other tensor in the checkpoint is the target's
        )

    def build_network(self, parts: "NetworkParts") -> "ChainNetwork":
        from raydec.models.learned.networks import ChainNetwork

        return ChainNetwork(
            **parts.common(),
            embedding_norm=parts.outer_parameters.read_norm_weight("embedding_norm"),
            hidden_norm=parts.outer_parameters.read_norm_weight("hidden_norm"),
            input_projection=parts.outer_parameters.pack_linear("input_projection"),
            norm_output=True,
        )
