"""EAGLE-3: one decoder layer that drafts autoregressively, from several of the target's hidden states."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from raydec.core.errors import SetupError
from raydec.models.learned.config import (
    ConfigJson,
    architecture_name,
    config_errors,
    drafter_model_spec,
    read_config_json,
    read_draft_vocab_size,
    read_layer_config,
    read_training_record,
    to_taps,
)
from raydec.models.learned.spec import LearnedDrafterSpec
from raydec.models.learned.weight_map import (
    DrafterWeightMaps,
    embedding_and_head_weight_map,
    layer_prefix,
    norm_weight,
    projection_weight_map,
)
from raydec.models.sharding import UNSHARDED, Shard
from raydec.models.spec import ModelSpec
from raydec.models.weights.source import ModelSource
from raydec.models.weights.weight_map import weight_map_at

if TYPE_CHECKING:
    from raydec.models.learned.networks import ChainNetwork, NetworkParts

_LAYER_IDS_KEY = "eagle_aux_hidden_state_layer_ids"
_USUAL_OPTIONS = {"use_input_layernorm_in_first_layer": True, "use_last_layernorm": True, "use_mtp_layernorm": False}


@dataclass(frozen=True, kw_only=True)
class Eagle3Spec(LearnedDrafterSpec):
    """An EAGLE-3 drafter. Its fields are the config keys that say where it has optional norms."""

    has_fc: bool = True  # without `fc`, it reads the target's final hidden state as it is
    fc_norm: bool  # a norm on each tap
    norm_before_fc: bool  # a norm over the concatenated taps
    norm_before_residual: bool  # the residual stream starts from the normed hidden state
    norm_output: bool  # the next pass is given the output of the final norm, and not the residual stream

    @classmethod
    def matches(cls, config: ConfigJson) -> bool:
        """EAGLE-3's authors left their drafters the architecture name of a language model."""
        name = architecture_name(config)
        return "eagle3" in name or ("forcausallm" in name and "eagle" not in name and "draft_vocab_size" in config)

    @classmethod
    def read(cls, source: ModelSource, target: ModelSpec) -> tuple[ModelSpec, Self]:
        config = read_config_json(source)
        with config_errors(source):
            spec = drafter_model_spec(read_layer_config(config, target), config, target)
            if len(spec.layers) != 1:
                raise SetupError(f"an EAGLE-3 drafter must have one layer, and this has {len(spec.layers)}")
            options = config.get("eagle_config") or {}
            for key, usual in _USUAL_OPTIONS.items():
                if options.get(key, usual) != usual:
                    raise SetupError(f"an EAGLE-3 drafter whose {key} is {options[key]!r} is not supported")
            has_fc = bool(options.get("use_aux_hidden_state", True))
            return spec, cls(
                taps=_read_taps(config, target) if has_fc else (len(target.layers),),
                has_fc=has_fc,
                draft_vocab_size=read_draft_vocab_size(config, target),
                training_record=read_training_record(config),
                fc_norm=bool(config.get("fc_norm")),
                norm_before_fc=bool(config.get("norm_before_fc")),
                norm_before_residual=bool(config.get("norm_before_residual")),
                norm_output=bool(config.get("norm_output")),
            )

    def weight_maps(
        self, spec: ModelSpec, target: ModelSpec, present: Container[str], shard: Shard = UNSHARDED
    ) -> DrafterWeightMaps:
        projection = projection_weight_map(spec, target, len(self.taps), "fc_norm" if self.fc_norm else None, shard)
        if self.norm_before_fc:
            projection["concat_norm"] = [norm_weight("input_norm", len(self.taps) * target.hidden_size)]

        prefix = layer_prefix(0, present)
        layer = weight_map_at(spec, shard, 0, prefix, present)
        # Attention reads the token's embedding and the hidden state side by side, so its input is twice as wide.
        width = 2 * spec.hidden_size
        keys = ["qkv"] if "qkv" in layer else ["qkv_a_proj"] if "q_a_norm" in layer else ["qkv_a_proj", "q_proj"]
        for key in keys:
            layer[key] = [replace(each, shape=(each.shape[0], width), columns=range(width)) for each in layer[key]]
        layer["hidden_norm"] = [norm_weight(f"{prefix}hidden_norm", spec.hidden_size)]

        outer = embedding_and_head_weight_map(spec, target, self.draft_vocab_size, present, shard)
        maps = DrafterWeightMaps(projection=projection, outer=outer, layers=[layer])
        return maps if self.has_fc else replace(maps, projection={}, ignored_prefixes=(*maps.ignored_prefixes, "fc."))

    def build_network(self, parts: "NetworkParts") -> "ChainNetwork":
        from raydec.models.learned.networks import ChainNetwork

        return ChainNetwork(
            **parts.common(),
            embedding_norm=parts.layers[0].input_norm,
            hidden_norm=parts.layer_parameters[0].read_norm_weight("hidden_norm"),
            norm_before_residual=self.norm_before_residual,
            norm_output=self.norm_output,
        )


def _read_taps(config: ConfigJson, target: ModelSpec) -> tuple[int, ...]:
    """SpecForge nests the layer ids under `eagle_config`, and numbers them differently from speculators."""
    if layer_ids := (config.get("eagle_config") or {}).get(_LAYER_IDS_KEY):
        return to_taps(layer_ids, target, ids_name_outputs=True)
    num_layers = len(target.layers)
    low_middle_high = [2, num_layers // 2, num_layers - 3]  # EAGLE-3's default
    return to_taps(config.get(_LAYER_IDS_KEY) or low_middle_high, target, ids_name_outputs=False)
