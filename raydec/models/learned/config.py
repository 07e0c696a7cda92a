"""Reads a learned drafter's config, in its makers' layout or in speculators', and checks it against the target."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raydec.core.errors import SetupError
from raydec.models.config import read_config, text_values
from raydec.models.families.common import FULL, SLIDING, attention, layer_types, read_rope, require
from raydec.models.learned.spec import BLOCK, EAGLE, MTP, RECORD_VERSION, LearnedDrafterSpec, TrainingRecord
from raydec.models.spec import AttentionSpec, DeltaNetSpec, LayerSpec, MlaSpec, MlpSpec, ModelSpec
from raydec.models.weights.quantization_config import read_quantization
from raydec.models.weights.source import Source, read_json

Values = dict[str, Any]
Described = tuple[ModelSpec, LearnedDrafterSpec]  # the first has the drafter's layers, and the target's vocabulary
_MOST_ROWS = 64


def _whole(values: Values, key: str, default: int | None = None, low: int = 1, high: int = 2**31) -> int:
    value = default if values.get(key) is None else values[key]
    if type(value) is not int or not low <= value <= high:
        raise SetupError(f"{key} must be an integer from {low} to {high}, not {value!r}")
    return value


def _taps(ids: Any, offset: int, target: ModelSpec) -> tuple[int, ...]:
    """`offset` is 1 where an id names the layer that a state comes out of."""
    count = len(target.layers)
    if not isinstance(ids, list) or not ids or not all(type(i) is int and 0 <= i + offset <= count for i in ids):
        raise SetupError(f"it reads layers {ids!r:.80}, and the target has {count}")
    return tuple(each + offset for each in ids)


def _layer_config(values: Values, target: ModelSpec) -> Any:
    """transformers fills in defaults and old spellings. Every published drafter's layer is Llama's or Qwen3's."""
    from transformers import CONFIG_MAPPING

    inner = dict(values.get("transformer_layer_config") or values)
    kind = "llama" if inner.get("model_type") == "llama" else "qwen3"
    if isinstance(ropes := inner.get("rope_parameters"), dict) and SLIDING in ropes:
        inner["rope_parameters"] = ropes[SLIDING]
    inner["use_sliding_window"] = SLIDING in (inner.get("layer_types") or ())
    try:
        config = CONFIG_MAPPING[kind].from_dict(inner | {"model_type": kind})
    except Exception as error:  # its validators raise many kinds
        raise SetupError(f"config.json is invalid: {' '.join(str(error).split())}") from error
    require(config, hidden_act=("silu", "swish"))
    for what, ours, theirs in (
        ("hidden size", values.get("target_hidden_size") or config.hidden_size, target.hidden_size),
        ("vocabulary size", config.vocab_size, target.vocab_size),
        ("layer count", values.get("num_target_layers") or len(target.layers), len(target.layers)),
    ):
        if ours != theirs:
            raise SetupError(f"it was made for a target whose {what} is {ours}, and this one's is {theirs}")
    return config


def _network(config: Any, values: Values, target: ModelSpec, **differences: Any) -> ModelSpec:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    differences |= {"rope": read_rope(config, head_dim, partial=True), "qk_norm": config.model_type == "qwen3"}
    mlp = MlpSpec(config.intermediate_size, getattr(config, "mlp_bias", False))
    return ModelSpec(
        family="drafter",
        vocab_size=target.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(
            LayerSpec(attention(config, kind, **differences), mlp) for kind in layer_types(config, FULL, SLIDING)
        ),
        max_positions=target.max_positions,
        norm_eps=float(config.rms_norm_eps),
        tied_head=False,
        float_bytes=2,
        quantization=read_quantization(values.get("quantization_config")),
    )


def _block_taps(values: Values, layers: int, target: ModelSpec) -> tuple[int, ...]:
    if values.get("aux_hidden_state_layer_ids") is not None:
        return _taps(values["aux_hidden_state_layer_ids"], 0, target)
    count = len(target.layers)
    usual = [round(1 + j * (count - 4) / (layers - 1)) for j in range(layers)] if layers > 1 else [count // 2]
    return _taps(usual if values.get("target_layer_ids") is None else values["target_layer_ids"], 1, target)


def _record(values: Values) -> TrainingRecord | None:
    if (noted := values.get("raydec")) is None:
        return None
    if noted["version"] != RECORD_VERSION:
        raise SetupError(f"it has format version {noted['version']!r}; this raydec reads version {RECORD_VERSION}")
    return TrainingRecord(str(noted["target_fingerprint"]), float(noted["acceptance"][0]))


def _block(top: Values, name: str, target: ModelSpec) -> Described:
    values, laguna, spark = top | (top.get("dflash_config") or {}), "laguna" in name, "dspark" in name
    config, theirs = _layer_config(values, target), "speculators_model_type" in values
    gated = values.get("gating", True) if laguna else False
    gate = {"gate": "softplus", "gate_width": 1 if gated in (True, "per-head") else config.head_dim} if gated else {}
    network = _network(config, values, target, **gate)
    causal = values.get("is_causal", values.get("causal", True if laguna else None))
    sliding_two_way = values.get("sliding_window_non_causal", theirs and "dflash2" in name)
    markov_rank = _whole(values, "markov_rank", 256 * (spark and theirs), low=0)
    if markov_rank and values.get("markov_head_type", "vanilla") != "vanilla":
        raise SetupError(f"markov_head_type {values['markov_head_type']!r} is not supported; only 'vanilla' is")
    confidence_inputs = config.hidden_size + markov_rank * values.get("confidence_head_with_markov", True)
    learned = LearnedDrafterSpec(
        kind=BLOCK,
        taps=_block_taps(values, len(network.layers), target),
        vocabulary=_whole(values, "draft_vocab_size", target.vocab_size, high=target.vocab_size),
        tap_norms="aux_hidden_norms.{}" if laguna else None,
        record=_record(values),
        block=_whole(values, "block_size", 8 if theirs else 16, 2, _MOST_ROWS),
        mask_token=_whole(values, "mask_token_id", low=0, high=target.vocab_size - 1),
        shifted=bool(values.get("sample_from_anchor", spark)),
        two_way=tuple(
            kind == FULL or bool(sliding_two_way) if causal is None else not causal
            for kind in layer_types(config, FULL, SLIDING)
        ),
        laguna=laguna,
        embedding_scale=float(values.get("input_embedding_scale", 1)),
        logit_scale=float(values.get("output_multiplier", 1)),
        softcap=max(float(values.get("final_logit_softcapping") or 0), 0.0),
        markov_rank=markov_rank,
        confidence_inputs=confidence_inputs * bool(values.get("enable_confidence_head", spark and theirs)),
    )
    if "dflash2" in name:
        convolution = _whole(values, "conv_kernel_size", 2), _whole(values, "conv_group_size", 16)
        selector = _whole(values, "selector_rank", 256), _whole(values, "selector_top_k", 16, high=learned.vocabulary)
        learned = replace(learned, convolution=convolution, selector=selector)
    return network, learned


def _eagle(values: Values, name: str, target: ModelSpec) -> Described:
    network, count = _network(_layer_config(values, target), values, target), len(target.layers)
    if len(network.layers) != 1:
        raise SetupError(f"an EAGLE-3 drafter of {len(network.layers)} layers is not supported; only one of 1 is")
    key = "eagle_aux_hidden_state_layer_ids"
    makers = (values.get("eagle_config") or {}).get(key)
    return network, LearnedDrafterSpec(
        kind=EAGLE,
        taps=_taps(makers or values.get(key) or [2, count // 2, count - 3], int(bool(makers)), target),
        vocabulary=_whole(values, "draft_vocab_size", target.vocab_size, high=target.vocab_size),
        tap_norms="fc_norm.{}" if values.get("fc_norm") else None,
        joint_norm=bool(values.get("norm_before_fc")),
        normed_residual=bool(values.get("norm_before_residual")),
        normed_output=bool(values.get("norm_output")),
    )


def read_learned(source: Source, target: ModelSpec) -> Described | None:
    """None for an ordinary language model."""
    values = read_json(source.small_files() / "config.json")
    name = f"{values.get('speculators_model_type') or values.get('architectures') or ''}".lower()
    describe: Callable[[Values, str, ModelSpec], Described] = _eagle if "eagle3" in name else _block
    if not any(word in name for word in ("eagle3", "dflash", "dspark")):
        if "eagle" in name or "speculators_model_type" in values:
            raise SetupError(f"drafter {source.name} is of the kind {name}; these work: DFlash, DSpark, EAGLE-3")
        return None
    try:
        return describe(values, name, target)
    except SetupError as error:
        raise SetupError(f"drafter {source.name}: {error}") from error
    except (TypeError, ValueError, KeyError, IndexError, AttributeError) as error:
        raise SetupError(f"drafter {source.name}: config.json has a value of the wrong kind: {error!r}") from error


def read_mtp(source: Source, target: ModelSpec) -> Described:
    """The first predictor layer of the target's own checkpoint, which is then used for every draft."""
    mixer = next((layer.attention for layer in target.layers if not isinstance(layer.attention, DeltaNetSpec)), None)
    values = text_values(read_json(source.small_files() / "config.json"))
    count = values.get("mtp_num_hidden_layers") if target.recurrent else 0
    if not mixer or not (read_config(source).num_mtp_layers if isinstance(mixer, MlaSpec) else count):
        raise SetupError(f"drafter mtp: {source.name} has no MTP layer; DeepSeek's and Qwen3.5's checkpoints do")
    network = replace(target, layers=(LayerSpec(mixer, target.layers[-1].mlp),), tied_head=False)
    return network, LearnedDrafterSpec(
        kind=MTP, taps=(len(target.layers),), vocabulary=target.vocab_size, normed_output=True
    )


def within(network: ModelSpec, context: int) -> ModelSpec:
    """Every layer slides, so that a ring holds all that it sees."""

    def sliding(layer: LayerSpec) -> LayerSpec:
        assert isinstance(layer.attention, AttentionSpec | MlaSpec)
        return replace(
            layer, attention=replace(layer.attention, window=min(layer.attention.window or context, context))
        )

    return replace(network, layers=tuple(map(sliding, network.layers)))
