"""Declares tools as TypeScript, which is how Kimi K2.5 and later were trained to see them.

Its chat template takes the text as `tools_ts_str`. The layout is that of the code in the model's repository, which
raydec doesn't run. Where that code gives up on a schema, this writes `any`.
"""

import json
from typing import Any

_INDENT = "  "
_ROOT_NAME = "parameters"  # of the arguments' own type, where it refers to itself
_NUMBER_BOUNDS = ("maximum", "minimum")
_SHOWN_CONSTRAINTS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": _NUMBER_BOUNDS,
    "integer": _NUMBER_BOUNDS,
    "array": ("maxItems", "minItems"),
}
_BARE_TYPES = {"integer": "number", "object": "{}", "array": "Array<any>"}


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _comment(text: Any, indent: str = "") -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in str(text).split("\n")) if text else ""


def _documentation(schema: Any, indent: str) -> str:
    schema = _mapping(schema)
    shown = () if schema.keys() & {"$ref", "anyOf", "enum"} else _SHOWN_CONSTRAINTS.get(str(schema.get("type")), ())
    constraints = ", ".join(f"{keyword}: {schema[keyword]}" for keyword in shown if keyword in schema)
    return _comment(schema.get("description"), indent) + _comment(constraints, indent)


def _member(name: str, schema: Any, is_optional: bool, indent: str) -> str:
    default = _mapping(schema).get("default")
    default_text = (
        default if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False, sort_keys=True)
    )
    default_line = "" if default is None else f"{indent}// Default: {default_text}\n"
    return f"{_documentation(schema, indent)}{default_line}{indent}{name}{'?' * is_optional}: {_type(schema, indent)}"


def _object(schema: dict[str, Any], indent: str, is_interface: bool = False) -> str:
    """Required members come first, except in the interface of a root that refers to itself."""
    inner = indent + _INDENT
    properties = _mapping(schema.get("properties"))
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    names = sorted(properties, key=lambda name: (name not in required and not is_interface, name))
    members = [_member(name, properties[name], name not in required, inner) for name in names]
    further = schema.get("additionalProperties")
    if further is not None and not is_interface:
        members.append(f"{inner}[k: string]: {'never' if further is False else _type(further, inner)}")
    return "{\n" + ",\n".join(members) + f"\n{indent}}}" if members else "{}"


def _type(schema: Any, indent: str) -> str:
    if not isinstance(schema, dict):
        return "null" if schema is False else "any"
    if "$ref" in schema:
        return _ROOT_NAME if schema["$ref"] == "#" else str(schema["$ref"]).rpartition("/")[2]
    branches = schema.get("anyOf", schema.get("oneOf"))
    if isinstance(branches, list):
        return " | ".join(_type(branch, indent) for branch in branches)
    if isinstance(schema.get("enum"), list):
        return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])
    kind = schema.get("type", "any")
    if kind == "object":
        return _object(schema, indent)
    if kind == "array":
        inner = indent + _INDENT
        items = schema.get("items") or True
        notes = _documentation(items, inner)
        return f"Array<\n{notes}{inner}{_type(items, inner)}\n{indent}>" if notes else f"Array<{_type(items, indent)}>"
    return " | ".join(_BARE_TYPES.get(str(name), str(name)) for name in (kind if isinstance(kind, list) else [kind]))


def _function(function: dict[str, Any]) -> str:
    parameters = _mapping(function.get("parameters"))
    is_recursive = '"$ref": "#"' in json.dumps(parameters.get("properties"))
    text = f"interface {_ROOT_NAME} {_object(parameters, '', is_interface=True)}\n" if is_recursive else ""
    for name, schema in sorted((_mapping(parameters.get("definitions")) | _mapping(parameters.get("$defs"))).items()):
        text += f"{_comment(_mapping(schema).get('description'))}interface {name} {_type(schema, '')}\n"
    argument = _ROOT_NAME if is_recursive else _object(parameters, "")
    return f"{text}{_comment(function.get('description'))}type {function['name']} = (_: {argument}) => any;\n"


def declare_tools(tools: list[dict[str, Any]]) -> str:
    functions = "".join(_function(tool["function"]) for tool in tools)
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"
