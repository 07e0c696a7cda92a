"""Reads the YAML config: a flat mapping of settings, with an optional `version`."""

from pathlib import Path
from typing import Any

from raydec.core.errors import SetupError
from raydec.text.files import read_text

CONFIG_VERSION = "1"


def read_config_file(path: Path) -> dict[str, Any]:
    """Values stay text until the settings convert them, so that a revision such as 1.10 or 0123 isn't mangled."""
    import yaml

    try:
        root = yaml.compose(read_text(path).replace("\xa0", " "), yaml.SafeLoader)  # as pasted from a web page
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold the API key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SetupError(f"{path}, line {line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise SetupError(f"{path} is not valid YAML ({type(error).__name__})") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise SetupError(f"{path} must hold `key: value` lines")
    values: dict[str, Any] = {}
    for key, value in root.value if root else []:
        name, where = (
            str(key.value).strip().lower().lstrip("-").replace("-", "_"),
            f"{path}, line {key.start_mark.line + 1}",
        )
        if name in values:
            raise SetupError(f"{where}: {name} is set twice")
        if not isinstance(value, yaml.ScalarNode):
            raise SetupError(f"{where}: {name} takes a single value")
        values[name] = None if value.tag.endswith(":null") else value.value
    if (version := values.pop("version", CONFIG_VERSION)) != CONFIG_VERSION:
        raise SetupError(f"{path} has config version {version}; this raydec reads version {CONFIG_VERSION}")
    return {name: value for name, value in values.items() if value is not None}
