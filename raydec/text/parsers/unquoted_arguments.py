"""JSON schema helpers for the tool-call formats that write each argument as bare text, such as Qwen's XML.

In these formats a string has no quotes, so only the tool's schema can tell the string "12" from the number 12.
"""

import json
from contextlib import suppress
from typing import Any

Schema = dict[str, Any]

# Qwen's template prints earlier calls with Python's spellings, so the model writes them too.
_JSON_BY_PYTHON_LITERAL = {"True": "true", "False": "false", "None": "null"}
# The schema types that a decoded JSON value satisfies.
_SCHEMA_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
# Bounds the expansion of one schema, because references can form a cycle.
_MAX_EXPANDED_NODES = 256


def resolve_reference(reference: Any, root: Schema) -> Any:
    """Follows a JSON pointer such as `#/$defs/size`. Returns None if it leads nowhere."""
    node: Any = root
    for segment in str(reference).split("/")[1:]:
        node = node.get(segment.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def enum_values(schema: Schema) -> list[Any] | None:
    """Returns the values that a schema lists in `const` or `enum`, or None if it has neither."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def expand_branches(schema: Any, root: Schema) -> list[Schema]:
    """Expands references, unions and lists of types into a flat list of alternatives, each with at most one type."""
    branches = []
    queue = [schema]
    for _ in range(_MAX_EXPANDED_NODES):
        if not queue:
            break
        node = queue.pop(0)
        if not isinstance(node, dict):
            node = {}
        keyword = next((keyword for keyword in ("$ref", "anyOf", "oneOf") if keyword in node), None)
        values = enum_values(node)
        if keyword:
            siblings = {name: value for name, value in node.items() if name != keyword}
            options = node[keyword] if isinstance(node[keyword], list) else [resolve_reference(node[keyword], root)]
            queue += [siblings | option for option in options if isinstance(option, dict)]
        elif isinstance(node.get("type"), list):
            for name in node["type"]:
                if not values or any(str(name) in _SCHEMA_TYPES[type(value)] for value in values):
                    queue.append(node | {"type": name})
        elif "type" not in node and values:
            names = {max(_SCHEMA_TYPES[type(value)]) for value in values}  # "number" sorts after "integer"
            queue += [node | {"type": name} for name in sorted(names)]
        else:
            branches.append(node)
    return branches


def argument_types(name: str, parameters: Schema) -> set[str]:
    """Returns the types that a tool's schema allows for one argument. The set is empty if it allows any."""
    properties = parameters.get("properties")
    schema = properties.get(name) if isinstance(properties, dict) else None
    branches = expand_branches(schema, parameters)
    if not all("type" in branch for branch in branches):
        return set()
    return {str(branch["type"]) for branch in branches}


def argument_to_json(text: str, types: set[str]) -> str:
    """Converts an argument's bare text to JSON.

    The text becomes a string unless it parses as some other JSON value. Where `types` allows a string, that other
    value must also have one of `types`.
    """
    with suppress(ValueError, RecursionError):
        value = json.loads(_JSON_BY_PYTHON_LITERAL.get(text.strip(), text))
        if isinstance(value, float) and value.is_integer() and "integer" in types:
            value = int(value)
        if not isinstance(value, str) and (_SCHEMA_TYPES[type(value)] & types or "string" not in types):
            return json.dumps(value, allow_nan=False)
    return json.dumps(text, ensure_ascii=False)


def self_contained(schema: Schema, root: Schema) -> Schema:
    """Makes one argument's schema usable alone. If it refers into `root`, a copy of `root` goes under its `$defs`."""
    rebased = _rebase_references(schema)
    if rebased == schema:
        return schema
    return rebased | {"$defs": {"root": _rebase_references(root)}}


def _rebase_references(node: Any) -> Any:
    """Rewrites every local reference `#/...` as `#/$defs/root/...`."""
    if isinstance(node, list):
        return [_rebase_references(item) for item in node]
    if not isinstance(node, dict):
        return node
    rebased = {key: _rebase_references(value) for key, value in node.items()}
    reference = str(node.get("$ref"))
    if reference.startswith("#"):
        rebased["$ref"] = f"#/$defs/root{reference[1:]}"
    return rebased
