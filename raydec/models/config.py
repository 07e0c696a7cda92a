"""Reads a model's config files into transformers' config, a `ModelSpec`, the EOS tokens and sampling defaults."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from raydec.core.errors import RequestError, SetupError
from raydec.core.sampling import MODEL_DEFAULTED, SamplingParams
from raydec.models.families import FAMILIES
from raydec.models.spec import ModelSpec
from raydec.models.weights.quantization_config import read_quantization
from raydec.models.weights.source import ModelSource, read_json

# The `model_type` of the language model inside each multimodal model.
_TEXT_MODEL_TYPES = {"kimi_k25": "deepseek_v3"} | {
    family: f"{family}_text" for family in ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
}
# Model types that are read with another type's config class.
_MODEL_TYPE_ALIASES = {"kimi_k2": "deepseek_v3"}
# In a multimodal model's config.json, the top-level keys that override those of `text_config`.
_TOP_LEVEL_KEYS = ("tie_word_embeddings", "quantization_config")


def text_config_values(values: dict[str, Any]) -> dict[str, Any]:
    """The language model's part of config.json: a multimodal model's `text_config`, or else `values` itself."""
    text_config = values.get("text_config")
    if not isinstance(text_config, dict):
        return values
    defaults = {"dtype": values.get("dtype") or values.get("torch_dtype")}
    overrides = {key: values[key] for key in _TOP_LEVEL_KEYS if values.get(key) is not None}
    return defaults | text_config | overrides


def _parse_config(values: dict[str, Any]) -> Any:
    family = values.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise SetupError(f"model_type {family!r} is not supported; these are: {', '.join(FAMILIES)}")
    text_type = _TEXT_MODEL_TYPES.get(family) or _MODEL_TYPE_ALIASES.get(family, family)
    text_config = text_config_values(values)
    if text_config is not values:
        stated_type = str(text_config.get("model_type", text_type))
        if _MODEL_TYPE_ALIASES.get(stated_type, stated_type) != text_type:
            raise SetupError(f"a text_config of model_type {stated_type!r} inside {family} is not supported")
    from transformers import CONFIG_MAPPING

    try:
        return CONFIG_MAPPING[text_type].from_dict(text_config | {"model_type": text_type})
    except Exception as error:  # transformers' validators raise many exception types
        raise SetupError(f"config.json is invalid: {' '.join(str(error).split())}") from error


def read_config(source: ModelSource) -> Any:
    """Returns transformers' config of the language model, which fills in defaults and converts old key names."""
    values = read_json(source.small_files() / "config.json")
    try:
        return _parse_config(values)
    except SetupError as error:
        raise SetupError(f"{source.name}: {error}") from error


def read_tokenizer_config(source: ModelSource) -> Any:
    """Returns the config by which transformers chooses a tokenizer class: a multimodal model's outer one."""
    from transformers import CONFIG_MAPPING

    config = read_config(source)
    family = read_json(source.small_files() / "config.json")["model_type"]
    return CONFIG_MAPPING[family]() if family in _TEXT_MODEL_TYPES else config


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """The sampling options that generation_config.json recommends."""
    path = folder / "generation_config.json"
    values = read_json(path) if path.exists() else {}
    defaults = {name: values[name] for name in MODEL_DEFAULTED if values.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise SetupError(f"{path}: {error}; --generation-config none ignores its sampling options") from None
    return defaults


def _quantization_values(folder: Path, values: dict[str, Any]) -> Any:
    """The `quantization_config` of config.json, or else what older ModelOpt exports keep in a file of their own."""
    quantization = text_config_values(values).get("quantization_config")
    modelopt_file = folder / "hf_quant_config.json"
    if quantization or not modelopt_file.exists():
        return quantization
    quantization = read_json(modelopt_file).get("quantization")
    return quantization | {"quant_method": "modelopt"} if isinstance(quantization, dict) else quantization


def read_spec(source: ModelSource) -> ModelSpec:
    """Reads a model's architecture and quantisation, without its weights. Raises SetupError for what we can't run."""
    folder = source.small_files()
    config = read_config(source)
    values = read_json(folder / "config.json")
    quantization = _quantization_values(folder, values)
    family = values["model_type"]
    try:
        spec = FAMILIES[family](config)
        return replace(spec, family=family, quantization=read_quantization(quantization))
    except SetupError as error:
        raise SetupError(f"{source.name}: {error}") from error


def read_eos_tokens(folder: Path) -> set[int]:
    """All the token ids that config.json and generation_config.json give as `eos_token_id`."""
    tokens: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        values = read_json(folder / name) if (folder / name).exists() else {}
        for eos in (values.get("eos_token_id"), text_config_values(values).get("eos_token_id")):
            candidates = eos if isinstance(eos, list) else [eos]
            tokens.update(token for token in candidates if isinstance(token, int))
    return tokens
