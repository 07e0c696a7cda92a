"""Flattens JSON values and JSON schemas into lines, each of which states one fact."""

import json
from pathlib import Path

STORED = Path(__file__).parent / "b0f650f"
_NAMING_KEYS = ("object", "type", "code", "role", "owned_by", "finish_reason", "status")  # clients match their values
_KINDS = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems", "minLength", "pattern")


def json_fields(path, value):
    """The path and the type of everything in a value."""
    yield path
    if value is not None:
        yield f"{path} type {_KINDS[type(value)]}"
    if isinstance(value, str) and path.rpartition(".")[2] in _NAMING_KEYS:
        yield f"{path} value {value}"
    elif isinstance(value, list):
        for item in value:
            yield from json_fields(f"{path}[]", item)
    elif isinstance(value, dict) and not path.endswith(".logprobs.top_logprobs[]"):  # whose keys are tokens
        for key, item in value.items():
            yield from json_fields(f"{path}.{key}", item)


def schema_rules(path, schema, document):
    """What a schema accepts. References are followed, so the names of classes play no part."""
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        target = document
        for step in schema["$ref"].split("/")[1:]:
            target = target[step]
        yield from schema_rules(path, target, document)
    for branch in [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]:
        yield from schema_rules(path, branch, document)
    kinds = schema.get("type", [])
    yield from (f"{path} type {kind}" for kind in ([kinds] if isinstance(kinds, str) else kinds))
    choices = [schema["const"]] if "const" in schema else schema.get("enum", ())
    yield from (f"{path} choice {json.dumps(choice)}" for choice in choices)
    yield from (f"{path} {bound} {schema[bound]}" for bound in _BOUNDS if bound in schema)
    if schema.get("default") is not None:
        yield f"{path} default {json.dumps(schema['default'])}"
    for name, member in schema.get("properties", {}).items():
        yield f"{path}.{name} {'required' if name in schema.get('required', ()) else 'optional'}"
        yield from schema_rules(f"{path}.{name}", member, document)
    yield from schema_rules(f"{path}[]", schema.get("items"), document)
    yield from schema_rules(f"{path}.*", schema.get("additionalProperties"), document)
