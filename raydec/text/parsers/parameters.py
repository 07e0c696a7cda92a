"""Arguments that a model writes one at a time, with strings unquoted. Only the tool's schema says what they are."""

import json
from typing import Any

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen's template writes them
_TYPES = {
    type(None): {"null"}, bool: {"boolean"}, int: {"integer", "number"}, float: {"number"},
    str: {"string"}, list: {"array"}, dict: {"object"},
}  # fmt: skip
_MOST_BRANCHES = 256


def _referent(reference: Any, root: dict[str, Any]) -> Any:
    node: Any = root
    for step in str(reference).split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def branches(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schema's alternatives, each of one type or of none that it names."""
    found, waiting = [], [schema]
    for _ in range(_MOST_BRANCHES):  # references may go in a circle
        if not waiting:
            break
        node = waiting.pop(0)
        node = node if isinstance(node, dict) else {}
        if key := next((key for key in ("$ref", "anyOf", "oneOf") if key in node), None):
            rest = {name: value for name, value in node.items() if name != key}
            options = node[key] if isinstance(node[key], list) else [_referent(node[key], root)]
            waiting += [rest | option for option in options if isinstance(option, dict)]
        elif isinstance(node.get("type"), list):
            values = choices(node)
            kinds = (kind for kind in node["type"] if not values or any(str(kind) in _TYPES[type(v)] for v in values))
            waiting += [node | {"type": kind} for kind in kinds]
        elif "type" not in node and (values := choices(node)):
            waiting += [node | {"type": kind} for kind in sorted({max(_TYPES[type(value)]) for value in values})]
        else:
            found.append(node)
    return found


def choices(schema: dict[str, Any]) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types_of(name: str, parameters: dict[str, Any]) -> set[str]:
    """Empty where any will do."""
    properties = parameters.get("properties")
    options = branches(properties.get(name) if isinstance(properties, dict) else None, parameters)
    return {str(option["type"]) for option in options} if all("type" in option for option in options) else set()


def as_json(written: str, types: set[str]) -> str:
    """What doesn't read as one of the other `types` is a string."""
    text = _PYTHON_WORDS.get(written.strip(), written)
    try:
        value = json.loads(text)
        if isinstance(value, float) and value.is_integer() and "integer" in types:
            value = int(value)
        if not isinstance(value, str) and (_TYPES[type(value)] & types or "string" not in types):
            return json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        pass
    return json.dumps(written, ensure_ascii=False)


def standalone(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """One property's schema, with the whole that its references point into."""

    def moved(node: Any) -> Any:
        if not isinstance(node, dict):
            return list(map(moved, node)) if isinstance(node, list) else node
        node, reference = {key: moved(value) for key, value in node.items()}, str(node.get("$ref"))
        return node | {"$ref": f"#/$defs/root{reference[1:]}"} if reference.startswith("#") else node

    return schema if (own := moved(schema)) == schema else own | {"$defs": {"root": moved(root)}}
