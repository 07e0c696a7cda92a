"""Helpers for reading a learned drafter's config.json, and checking it against the target.

A config is either in the format of the drafter's authors, or in that of the `speculators` library, which nests the
layers' settings under `transformer_layer_config`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from raydec.core.errors import SetupError
from raydec.models.layers.attention import AttentionSpec
from raydec.models.layers.mla import MlaSpec
from raydec.models.layers.mlp import MlpSpec
from raydec.models.learned.spec import TRAINING_RECORD_KEY, TRAINING_RECORD_VERSION, TrainingRecord
from raydec.models.spec import LayerSpec, ModelSpec
from raydec.models.weights.quantization_config import read_quantization
from raydec.models.weights.source import ModelSource, read_json

ConfigJson = dict[str, Any]

_NUM_GPU_TAPS = 5
_NUM_CPU_TAPS = 3


def read_config_json(source: ModelSource) -> ConfigJson:
    return read_json(source.small_files() / "config.json")


def is_speculators_format(config: ConfigJson) -> bool:
    return "speculators_model_type" in config


def architecture_name(config: ConfigJson) -> str:
    """What the config calls its architecture, in lower case, as a text to search for words such as "dflash"."""
    return f"{config.get('speculators_model_type') or config.get('architectures') or ''}".lower()


@contextmanager
def config_errors(source: ModelSource) -> Iterator[None]:
    """Turns any fault found in a drafter's config into a `SetupError` that names the drafter."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"drafter {source.name}: {error}") from error
    except (TypeError, ValueError, KeyError, IndexError, AttributeError) as error:
        raise SetupError(f"drafter {source.name}: config.json has a value of the wrong kind: {error!r}") from error


def read_int(config: ConfigJson, key: str, default: int | None = None, low: int = 1, high: int = 2**31) -> int:
    """Reads an integer from `low` to `high` inclusive. Without a `default`, the key is required."""
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not low <= value <= high:
        raise SetupError(f"{key} must be an integer from {low} to {high}, not {value!r}")
    return value


def read_draft_vocab_size(config: ConfigJson, target: ModelSpec) -> int:
    return read_int(config, "draft_vocab_size", default=target.vocab_size, high=target.vocab_size)


def read_training_record(config: ConfigJson) -> TrainingRecord | None:
    record = config.get(TRAINING_RECORD_KEY)
    if record is None:
        return None
    if record["version"] != TRAINING_RECORD_VERSION:
        raise SetupError(
            f"it has format version {record['version']!r}; this raydec reads version {TRAINING_RECORD_VERSION}"
        )
    return TrainingRecord(str(record["target_fingerprint"]), float(record["acceptance"][0]))


def to_taps(
    layer_ids: Any, target: ModelSpec, *, ids_name_outputs: bool, last_is_normed: bool = False
) -> tuple[int, ...]:
    """Converts a config's list of the target's layers into taps.

    Some formats name the layer that a hidden state comes out of. Others, like taps, name the layer that it enters.
    transformers gives the last layer's output after the final norm, and vLLM and SGLang give it before.
    """
    offset = 1 if ids_name_outputs else 0
    num_layers = len(target.layers)
    is_int_list = isinstance(layer_ids, list) and all(type(layer_id) is int for layer_id in layer_ids)
    if not is_int_list or not layer_ids or not all(0 <= layer_id + offset <= num_layers for layer_id in layer_ids):
        raise SetupError(f"it reads layers {layer_ids!r:.80}, and the target has {num_layers}")
    taps = (layer_id + offset for layer_id in layer_ids)
    return tuple(tap + 1 if tap == num_layers and not last_is_normed else tap for tap in taps)


def default_taps(target: ModelSpec, on_gpu: bool) -> tuple[int, ...]:
    """What a new DFlash drafter reads: the outputs of evenly spaced layers, from the second to the last but one.

    The last is avoided, since transformers gives its output after the final norm, and other engines before it.
    """
    num_layers = len(target.layers)
    num_taps = _NUM_GPU_TAPS if on_gpu else _NUM_CPU_TAPS
    spaced = (round(1 + tap * (num_layers - 3) / (num_taps - 1)) for tap in range(num_taps))
    layer_ids = {min(layer_id, num_layers - 2) for layer_id in spaced}
    return tuple(sorted(max(layer_id, 0) + 1 for layer_id in layer_ids))


def learning_taps(target: ModelSpec, on_gpu: bool) -> tuple[int, ...]:
    """What a new EAGLE-3 drafter, or a new one of `--learn`, reads. With a CPU's data, more taps only slow it."""
    taps = default_taps(target, on_gpu)
    return taps if on_gpu else taps[-1:]


def read_layer_config(config: ConfigJson, target: ModelSpec) -> Any:
    """Returns a transformers config for the drafter's layers, after checking that they were made for such a target.

    Published drafters have Llama's, Qwen3's or DeepSeek's layers. transformers fills in defaults, and reads old keys.
    """
    from transformers import CONFIG_MAPPING

    from raydec.models.families.common import SLIDING_ATTENTION, require_values

    values = dict(config.get("transformer_layer_config") or config)
    model_type = "llama" if values.get("model_type") in ("llama", "phi3", "qwen2") else "qwen3"
    if values.get("kv_lora_rank"):
        model_type = "deepseek_v3"
    rope_parameters = values.get("rope_parameters")
    if isinstance(rope_parameters, dict) and SLIDING_ATTENTION in rope_parameters:
        values["rope_parameters"] = rope_parameters[SLIDING_ATTENTION]
    values["use_sliding_window"] = SLIDING_ATTENTION in (values.get("layer_types") or ())
    try:
        layer_config = CONFIG_MAPPING[model_type].from_dict(values | {"model_type": model_type})
    except Exception as error:  # transformers' validators raise many types
        raise SetupError(f"config.json is invalid: {' '.join(str(error).split())}") from error

    require_values(layer_config, hidden_act=("silu", "swish"))
    for size, expected, actual in (
        ("hidden size", config.get("target_hidden_size") or layer_config.hidden_size, target.hidden_size),
        ("vocabulary size", layer_config.vocab_size, target.vocab_size),
        ("layer count", config.get("num_target_layers") or len(target.layers), len(target.layers)),
    ):
        if expected != actual:
            raise SetupError(f"it was made for a target whose {size} is {expected}, and this one's is {actual}")
    return layer_config


def drafter_model_spec(layer_config: Any, config: ConfigJson, target: ModelSpec, **attention_options: Any) -> ModelSpec:
    """Describes the drafter's decoder layers. `attention_options` override fields of their `AttentionSpec`."""
    from raydec.models.families.common import FULL_ATTENTION, SLIDING_ATTENTION, attention_spec, layer_types, read_rope
    from raydec.models.families.deepseek import mla_spec

    def attention(layer_type: str) -> AttentionSpec | MlaSpec:
        if layer_config.model_type == "deepseek_v3":
            return mla_spec(layer_config)
        rope = read_rope(layer_config, layer_config.head_dim, partial=True)
        options = {"qk_norm": layer_config.model_type == "qwen3"} | attention_options
        return attention_spec(layer_config, layer_type, rope=rope, **options)

    mlp = MlpSpec(layer_config.intermediate_size, getattr(layer_config, "mlp_bias", False))
    layers = tuple(LayerSpec(attention(it), mlp) for it in layer_types(layer_config, FULL_ATTENTION, SLIDING_ATTENTION))
    return ModelSpec(
        family="drafter",
        vocab_size=target.vocab_size,
        hidden_size=layer_config.hidden_size,
        layers=layers,
        max_position_embeddings=target.max_position_embeddings,
        rms_norm_eps=float(layer_config.rms_norm_eps),
        tie_word_embeddings=False,
        float_bytes=2,
        quantization=read_quantization(config.get("quantization_config")),
    )


def with_qk_norm_as_stored(spec: ModelSpec, tensor_names: Iterable[str]) -> ModelSpec:
    """A drafter's layers may be Qwen3's, whatever `model_type` its config has copied from the target's."""
    qk_norm = any(name.endswith("self_attn.q_norm.weight") for name in tensor_names)
    layers = (
        replace(it, attention=replace(it.attention, qk_norm=qk_norm)) if isinstance(it.attention, AttentionSpec) else it
        for it in spec.layers
    )
    return replace(spec, layers=tuple(layers))


def with_sliding_window(spec: ModelSpec, max_window: int) -> ModelSpec:
    """Limits every layer to a sliding window of at most `max_window` tokens, so that its KV cache fits in a ring."""
    layers = []
    for layer in spec.layers:
        assert isinstance(layer.attention, AttentionSpec | MlaSpec)
        window = min(layer.attention.sliding_window or max_window, max_window)
        layers.append(replace(layer, attention=replace(layer.attention, sliding_window=window)))
    return replace(spec, layers=tuple(layers))
