"""Reads the YAML config file: a flat mapping of settings, with an optional `version` key."""

from pathlib import Path
from typing import Any

from raydec.core.errors import SetupError
from raydec.text.yaml_files import is_null, option_name, read_yaml_entries

CONFIG_VERSION = "1"


def read_config_file(path: Path) -> dict[str, Any]:
    """Returns the settings that the file gives, by name. A key with no value is left out.

    Values stay text until the settings convert them, because YAML would turn a revision such as 1.10 or 0123 into
    another number. A key may also be spelt like its flag, as in `--max-model-len`.
    """
    import yaml

    values: dict[str, Any] = {}
    for key, value in read_yaml_entries(path):
        name = option_name(key)
        location = f"{path}, line {key.start_mark.line + 1}"
        if name in values:
            raise SetupError(f"{location}: {name} is set twice")
        if not isinstance(value, yaml.ScalarNode):
            raise SetupError(f"{location}: {name} takes a single value")
        values[name] = None if is_null(value) else value.value
    version = values.pop("version", CONFIG_VERSION)
    if version != CONFIG_VERSION:
        raise SetupError(f"{path} has config version {version}; this raydec reads version {CONFIG_VERSION}")
    return {name: value for name, value in values.items() if value is not None}
