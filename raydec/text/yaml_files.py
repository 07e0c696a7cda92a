"""Reads users' YAML files as nodes, which keep their text and their line. Errors quote none, as it may hold a key."""

from pathlib import Path
from typing import Any

from raydec.core.errors import SetupError
from raydec.text.files import read_text


def read_yaml_entries(path: Path) -> list[tuple[Any, Any]]:
    """Returns the file's top-level (key, value) pairs."""
    import yaml

    text = read_text(path).replace("\xa0", " ")  # text pasted from a web page may have no-break spaces
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SetupError(f"{path}, line {line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise SetupError(f"{path} is not valid YAML ({type(error).__name__})") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise SetupError(f"{path} must hold `key: value` lines")
    return list(root.value)


def option_name(key: Any) -> str:
    """Returns the name in a key's node, which may also be spelt like a flag, as in `--max-model-len`."""
    return str(key.value).strip().lower().lstrip("-").replace("-", "_")


def is_null(value: Any) -> bool:
    return str(value.tag).endswith(":null")
