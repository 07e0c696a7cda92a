"""Reads a model's config files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from raydec.core.errors import SetupError
from raydec.models.families import FAMILIES
from raydec.models.spec import ModelSpec
from raydec.models.weights.quantization_config import read_quantization
from raydec.models.weights.source import Source, read_json

_TEXT_MODELS = {"kimi_k25": "deepseek_v3", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
_ALIASES = {"kimi_k2": "deepseek_v3"}


def text_values(values: dict[str, Any]) -> dict[str, Any]:
    """A wrapper's language model, with the keys that the wrapper decides."""
    inner = values.get("text_config")
    if not isinstance(inner, dict):
        return values
    own = {key: values[key] for key in ("tie_word_embeddings", "quantization_config") if values.get(key) is not None}
    return {"dtype": values.get("dtype") or values.get("torch_dtype")} | inner | own


def _parse(values: dict[str, Any]) -> Any:
    family = values.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise SetupError(f"model_type {family!r} is not supported; these are: {', '.join(FAMILIES)}")
    kind, text = _TEXT_MODELS.get(family) or _ALIASES.get(family, family), text_values(values)
    if text is not values and _ALIASES.get(inner := str(text.get("model_type", kind)), inner) != kind:
        raise SetupError(f"a text_config of model_type {inner!r} inside {family} is not supported")
    from transformers import CONFIG_MAPPING

    try:
        return CONFIG_MAPPING[kind].from_dict(text | {"model_type": kind})
    except Exception as error:  # its validators raise many kinds
        raise SetupError(f"config.json is invalid: {' '.join(str(error).split())}") from error


def read_config(source: Source) -> Any:
    """transformers' config of the language model, which fills in defaults and old spellings."""
    values = read_json(source.small_files() / "config.json")
    try:
        return _parse(values)
    except SetupError as error:
        raise SetupError(f"{source.name}: {error}") from error


def read_spec(source: Source) -> ModelSpec:
    folder, config = source.small_files(), read_config(source)
    values = read_json(folder / "config.json")
    scheme = text_values(values).get("quantization_config")
    if not scheme and (folder / "hf_quant_config.json").exists():  # older ModelOpt exports have only this
        scheme = read_json(folder / "hf_quant_config.json").get("quantization")
        scheme = scheme | {"quant_method": "modelopt"} if isinstance(scheme, dict) else scheme
    try:
        spec = FAMILIES[values["model_type"]](config)
        return replace(spec, family=values["model_type"], quantization=read_quantization(scheme))
    except SetupError as error:
        raise SetupError(f"{source.name}: {error}") from error


def read_eos_tokens(folder: Path) -> set[int]:
    tokens: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        whole = read_json(folder / name) if (folder / name).exists() else {}
        for named in (whole.get("eos_token_id"), text_values(whole).get("eos_token_id")):
            tokens.update(token for token in (named if isinstance(named, list) else [named]) if isinstance(token, int))
    return tokens
