"""Reads the YAML config file: a flat mapping of settings, with an optional `version` key."""

from pathlib import Path
from typing import Any

from raydec.core.errors import SetupError
from raydec.text.files import read_text

CONFIG_VERSION = "1"


def _parse_entries(path: Path) -> list[tuple[Any, Any]]:
    """Returns the file's top-level (key, value) pairs as YAML nodes, which keep their text and their line."""
    import yaml

    text = read_text(path).replace("\xa0", " ")  # text pasted from a web page may have no-break spaces
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:  # the library's message quotes the line, which may hold the API key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SetupError(f"{path}, line {line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise SetupError(f"{path} is not valid YAML ({type(error).__name__})") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise SetupError(f"{path} must hold `key: value` lines")
    return list(root.value)


def read_config_file(path: Path) -> dict[str, Any]:
    """Returns the settings that the file gives, by name. A key with no value is left out.

    Values stay text until the settings convert them, because YAML would turn a revision such as 1.10 or 0123 into
    another number. A key may also be spelt like its flag, as in `--max-model-len`.
    """
    import yaml

    values: dict[str, Any] = {}
    for key, value in _parse_entries(path):
        name = str(key.value).strip().lower().lstrip("-").replace("-", "_")
        location = f"{path}, line {key.start_mark.line + 1}"
        if name in values:
            raise SetupError(f"{location}: {name} is set twice")
        if not isinstance(value, yaml.ScalarNode):
            raise SetupError(f"{location}: {name} takes a single value")
        values[name] = None if value.tag.endswith(":null") else value.value
    version = values.pop("version", CONFIG_VERSION)
    if version != CONFIG_VERSION:
        raise SetupError(f"{path} has config version {version}; this raydec reads version {CONFIG_VERSION}")
    return {name: value for name, value in values.items() if value is not None}
