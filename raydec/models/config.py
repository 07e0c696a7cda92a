"""Reads a model's config files."""

from pathlib import Path
from typing import Any

from raydec.core.errors import SetupError
from raydec.models.families import FAMILIES
from raydec.models.source import Source, read_json
from raydec.models.spec import ModelSpec


def read_config(source: Source) -> Any:
    """transformers' config, which fills in defaults and old spellings."""
    values = read_json(source.small_files() / "config.json")
    family = values.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise SetupError(f"{source.name}: model_type {family!r} is not supported; these are: {', '.join(FAMILIES)}")
    if scheme := values.get("quantization_config"):
        method = scheme.get("quant_method") if isinstance(scheme, dict) else scheme
        raise SetupError(f"{source.name}: quantised weights ({method}) are not supported")
    from transformers import CONFIG_MAPPING

    try:
        return CONFIG_MAPPING[family].from_dict(values)
    except Exception as error:  # its validators raise many kinds
        raise SetupError(f"{source.name}: config.json is invalid: {' '.join(str(error).split())}") from error


def read_spec(source: Source) -> ModelSpec:
    config = read_config(source)
    try:
        return FAMILIES[config.model_type](config)
    except SetupError as error:
        raise SetupError(f"{source.name}: {error}") from error


def read_eos_tokens(folder: Path) -> set[int]:
    tokens: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        if (folder / name).exists():
            named = read_json(folder / name).get("eos_token_id")
            tokens.update(token for token in (named if isinstance(named, list) else [named]) if isinstance(token, int))
    return tokens
