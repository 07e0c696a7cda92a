"""The DFlash family of block drafters: DFlash, and its variants DFlash2, DSpark and Laguna's drafter."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from raydec.core.errors import SetupError
from raydec.core.scheduling.graph_buckets import round_up_to_bucket
from raydec.models.layers.attention import AttentionSpec
from raydec.models.learned.config import (
    ConfigJson,
    architecture_name,
    config_errors,
    drafter_model_spec,
    is_speculators_format,
    read_config_json,
    read_draft_vocab_size,
    read_int,
    read_layer_config,
    read_training_record,
    to_taps,
)
from raydec.models.learned.spec import DraftHeadSpec, LearnedDrafterSpec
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
from raydec.models.weights.tensor_slice import slice_of
from raydec.models.weights.weight_map import WeightMap, linear_slice, weight_map_at

if TYPE_CHECKING:
    from raydec.models.learned.networks import BlockNetwork, NetworkParts

_MAX_BLOCK_SIZE = 64


@dataclass(frozen=True, kw_only=True)
class DFlashSpec(LearnedDrafterSpec):
    """A drafter whose input is a block: the newest token, called the anchor, followed by mask tokens.

    Where a config leaves a key out, the default is that of the code that wrote the config.
    """

    mask_token: int
    # If set, each row predicts the token after its own position, so the anchor's row drafts too.
    # Otherwise each mask's row predicts the token at its own position.
    sample_from_anchor: bool
    bidirectional: tuple[bool, ...]  # per layer, whether a row attends to the later rows of its block
    embedding_scale: float
    # Laguna's drafter has a norm on each tap and a fused QKV matrix, and its context passes through each input norm.
    is_laguna: bool
    conv_kernel_size: int = 0  # of DFlash2's convolutions along the block, or 0 if there are none
    conv_group_size: int = 0  # channels that share one input-dependent convolution weight

    @property
    def first_draft_row(self) -> int:
        """The row of a block that predicts the first draft token."""
        return 0 if self.sample_from_anchor else 1

    @property
    def max_drafts(self) -> int:
        return self.block_size - self.first_draft_row

    @classmethod
    def matches(cls, config: ConfigJson) -> bool:
        name = architecture_name(config)
        return "dflash" in name or "dspark" in name

    @classmethod
    def read(cls, source: ModelSource, target: ModelSpec) -> tuple[ModelSpec, Self]:
        config = read_config_json(source)
        name = architecture_name(config)
        # speculators added `sample_from_anchor` after it had begun to write DSpark drafters, which don't.
        is_deepspec_dspark = "dspark" in name and not is_speculators_format(config)
        with config_errors(source):
            config = config | (config.get("dflash_config") or {})
            _check_variant(config)
            layer_config = read_layer_config(config, target)
            spec = drafter_model_spec(layer_config, config, target, **_read_output_gate(config, name, layer_config))
            learned = cls(
                head=_read_head(config, name, spec),
                taps=_read_taps(config, name, len(spec.layers), target),
                draft_vocab_size=read_draft_vocab_size(config, target),
                training_record=read_training_record(config),
                block_size=_read_block_size(config),
                mask_token=read_int(config, "mask_token_id", low=0, high=target.vocab_size - 1),
                sample_from_anchor=bool(config.get("sample_from_anchor", is_deepspec_dspark)),
                bidirectional=_read_bidirectional(config, name, layer_config),
                embedding_scale=float(config.get("input_embedding_scale", 1)),
                is_laguna="laguna" in name,
            )
            if "dflash2" in name:
                learned = learned._with_dflash2_parts(config)
        return spec, learned

    def with_conventions(self, target: ModelSpec, last_tap: str, first_row: str) -> Self:
        sample_from_anchor = self.sample_from_anchor if first_row == "auto" else first_row == "anchor"
        return replace(super().with_conventions(target, last_tap, first_row), sample_from_anchor=sample_from_anchor)

    def _with_dflash2_parts(self, config: ConfigJson) -> Self:
        return replace(
            self,
            conv_kernel_size=read_int(config, "conv_kernel_size", default=2),
            conv_group_size=read_int(config, "conv_group_size", default=16),
            head=replace(
                self.head,
                selector_rank=read_int(config, "selector_rank", default=256),
                selector_top_k=read_int(config, "selector_top_k", default=16, high=self.draft_vocab_size),
            ),
        )

    def weight_maps(
        self, spec: ModelSpec, target: ModelSpec, present: Container[str], shard: Shard = UNSHARDED
    ) -> DrafterWeightMaps:
        tap_norms = "aux_hidden_norms" if self.is_laguna else None
        projection = projection_weight_map(spec, target, len(self.taps), tap_norms, shard)
        outer = embedding_and_head_weight_map(spec, target, self.draft_vocab_size, present, shard)
        outer["context_norm"] = [norm_weight("hidden_norm", spec.hidden_size)]
        outer |= self._head_extras_weight_map(spec, present)
        layers = [self._layer_weight_map(spec, index, present, shard) for index in range(len(spec.layers))]
        return DrafterWeightMaps(projection=projection, outer=outer, layers=layers)

    def _head_extras_weight_map(self, spec: ModelSpec, present: Container[str]) -> WeightMap:
        head = self.head
        weight_map: WeightMap = {}
        if head.selector_rank:
            for key in ("predecessor", "successor"):
                codebook = f"candidate_selector.{key}_codebook"
                name = codebook if codebook in present else f"{codebook}.weight"
                weight_map[key] = [slice_of(name, spec.vocab_size, head.selector_rank)]
            projection = linear_slice("candidate_selector.hidden_projection", head.selector_rank, spec.hidden_size)
            weight_map["selector"] = [projection]
        if head.markov_rank:
            weight_map["markov_in"] = [slice_of("markov_head.markov_w1.weight", spec.vocab_size, head.markov_rank)]
            weight_map["markov_out"] = [linear_slice("markov_head.markov_w2", self.draft_vocab_size, head.markov_rank)]
        if head.confidence_inputs:
            weight_map["confidence"] = [slice_of("confidence_head.proj.weight", 1, head.confidence_inputs)]
            weight_map["confidence_bias"] = [slice_of("confidence_head.proj.bias", 1)]
        return weight_map

    def _layer_weight_map(self, spec: ModelSpec, index: int, present: Container[str], shard: Shard) -> WeightMap:
        hidden_size = spec.hidden_size
        prefix = layer_prefix(index, present)
        weight_map = weight_map_at(spec, shard, index, prefix, present)
        if self.is_laguna:
            attention = spec.layers[index].attention
            assert isinstance(attention, AttentionSpec)
            qkv_size = (attention.num_heads + 2 * attention.num_kv_heads) * attention.head_dim
            fused_slices = []
            first_row = 0
            for part in weight_map["qkv"]:  # the queries, keys and values, as if each had a matrix of its own
                rows = range(first_row + part.rows.start, first_row + part.rows.stop)
                fused_slices.append(linear_slice(f"{prefix}self_attn.qkv_proj", qkv_size, hidden_size, rows=rows))
                first_row += part.shape[0]
            weight_map["qkv"] = fused_slices
        if self.conv_kernel_size:
            num_dynamic_weights = 2 * self.conv_kernel_size * (hidden_size // self.conv_group_size)
            for key in ("attention_conv", "mlp_conv"):
                weight_map[f"{key}_base"] = [
                    slice_of(f"{prefix}{key}.base_kernel", 2, self.conv_kernel_size, hidden_size)
                ]
                weight_map[key] = [linear_slice(f"{prefix}{key}.kernel_projection", num_dynamic_weights, hidden_size)]
        return weight_map

    def build_network(self, parts: "NetworkParts") -> "BlockNetwork":
        import torch

        from raydec.models.learned.networks import BlockConvolution, BlockNetwork

        def convolutions(key: str) -> list[BlockConvolution | None]:
            if not self.conv_kernel_size:
                return [None] * len(parts.layers)
            base_shape = (2, self.conv_kernel_size, -1, self.conv_group_size)
            return [
                BlockConvolution(parameters.read_vector(f"{key}_base").view(base_shape), parameters.pack_linear(key))
                for parameters in parts.layer_parameters
            ]

        max_rows = round_up_to_bucket(parts.max_requests * self.block_size)
        block_offsets = torch.arange(max_rows, device=parts.kernels.device) % self.block_size
        return BlockNetwork(
            **parts.common(),
            block_size=self.block_size,
            first_draft_row=self.first_draft_row,
            mask_token=self.mask_token,
            block_offsets=block_offsets,
            rows_to_block_end=self.block_size - 1 - block_offsets,
            embedding_scale=self.embedding_scale,
            bidirectional=self.bidirectional,
            norm_context=self.is_laguna,
            attention_convs=convolutions("attention_conv"),
            mlp_convs=convolutions("mlp_conv"),
        )


def _check_variant(config: ConfigJson) -> None:
    """Other block drafters, such as Domino, may keep DFlash's architecture name."""
    for key, supported in (
        ("projector_type", ("dflash", "dspark")),
        ("attention_mode", ("gqa",)),
        ("kv_lora_rank", ()),
    ):
        if config.get(key) not in (None, *supported):
            raise SetupError(f"a block drafter whose {key} is {config[key]!r} is not supported")


def _read_output_gate(config: ConfigJson, name: str, layer_config: Any) -> dict[str, Any]:
    """Laguna's drafter gates its attention output, per head or per channel. Returns fields of `AttentionSpec`."""
    gating = config.get("gating", True)
    if "laguna" not in name or not gating:
        return {}
    per_head = gating in (True, "per-head")
    return {"gate": "softplus", "gate_width": 1 if per_head else layer_config.head_dim}


def _read_head(config: ConfigJson, name: str, spec: ModelSpec) -> DraftHeadSpec:
    has_dspark_heads_by_default = "dspark" in name and is_speculators_format(config)
    markov_rank = read_int(config, "markov_rank", default=256 if has_dspark_heads_by_default else 0, low=0)
    if markov_rank and config.get("markov_head_type", "vanilla") != "vanilla":
        raise SetupError(f"markov_head_type {config['markov_head_type']!r} is not supported; only 'vanilla' is")

    confidence_inputs = spec.hidden_size
    if int(config.get("confidence_head_with_markov", True)):  # int() refuses a value such as null or "no"
        confidence_inputs += markov_rank
    has_confidence_head = config.get("enable_confidence_head", has_dspark_heads_by_default)
    return DraftHeadSpec(
        logit_scale=float(config.get("output_multiplier", 1)),
        softcap=max(float(config.get("final_logit_softcapping") or 0), 0.0),
        markov_rank=markov_rank,
        confidence_inputs=confidence_inputs if has_confidence_head else 0,
    )


def _read_taps(config: ConfigJson, name: str, num_layers: int, target: ModelSpec) -> tuple[int, ...]:
    """speculators and Laguna train on an engine's hidden states, and the others on those of transformers."""
    if config.get("aux_hidden_state_layer_ids") is not None:
        return to_taps(config["aux_hidden_state_layer_ids"], target, ids_name_outputs=False)
    layer_ids = config.get("target_layer_ids")
    if layer_ids is None:
        layer_ids = _default_layer_ids(num_layers, len(target.layers))
    return to_taps(layer_ids, target, ids_name_outputs=True, last_is_normed="laguna" not in name)


def _default_layer_ids(num_layers: int, num_target_layers: int) -> list[int]:
    """DFlash reads one target layer per layer of its own, evenly spaced from the second to the third from last."""
    if num_layers <= 1:
        return [num_target_layers // 2]
    return [round(1 + index * (num_target_layers - 4) / (num_layers - 1)) for index in range(num_layers)]


def _read_block_size(config: ConfigJson) -> int:
    default = 8 if is_speculators_format(config) else 16
    return read_int(config, "block_size", default=default, low=2, high=_MAX_BLOCK_SIZE)


def _read_bidirectional(config: ConfigJson, name: str, layer_config: Any) -> tuple[bool, ...]:
    """Unless the config rules on all layers, full attention is bidirectional and sliding attention usually causal."""
    from raydec.models.families.common import FULL_ATTENTION, SLIDING_ATTENTION, layer_types

    types = layer_types(layer_config, FULL_ATTENTION, SLIDING_ATTENTION)
    causal = config.get("is_causal", config.get("causal", True if "laguna" in name else None))
    if causal is not None:
        return (not causal,) * len(types)
    sliding_default = is_speculators_format(config) and "dflash2" in name
    sliding_is_bidirectional = bool(config.get("sliding_window_non_causal", sliding_default))
    return tuple(layer_type == FULL_ATTENTION or sliding_is_bidirectional for layer_type in types)
