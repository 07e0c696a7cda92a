"""Rewrites a JSON schema in the keywords that llguidance enforces, and finds those that it must leave out."""

from typing import Any

from raydec.text.parsers.patterns import FORMATS, plain_patterns
from raydec.text.parsers.unquoted_arguments import Schema, enum_values, resolve_reference

# llguidance enforces these only in some forms, so one is left out once a compilation has failed on it.
SOMETIMES_ENFORCED = ("oneOf", "minProperties", "maxProperties", "multipleOf")
_NEVER_ENFORCED = {
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
}
# Where a schema holds other schemas: as one or a list of them, or by name.
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_LARGEST_BOUND = 2**63 - 1  # zod states a float's whole range, which llguidance can't write an expression for
_NARROWED_BOUND = 2**53 - 1


class SchemaRewriter:
    """Rewrites one schema. Whatever fits the result fits the original, but for the keywords in `left_out`."""

    def __init__(self, root: Schema, waived: frozenset[str] = frozenset()) -> None:
        """`waived` names those of `SOMETIMES_ENFORCED` to leave out."""
        self.left_out: set[str] = set()
        self._root = root
        self._waived = waived

    def rewrite(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.rewrite(item) for item in node]
        if not isinstance(node, dict):
            return node
        if node.get("not") in ({}, True) and node is not self._root:
            return False
        schema = dict(node)
        self._rewrite_property_names(schema)
        for keyword in schema.keys() & _HOLD_SCHEMAS:
            schema[keyword] = self.rewrite(schema[keyword])
        for keyword in schema.keys() & _HOLD_NAMED_SCHEMAS:
            if isinstance(schema[keyword], dict):
                schema[keyword] = {name: self.rewrite(each) for name, each in schema[keyword].items()}
        self._rewrite_string(schema)
        _narrow_bounds(schema)
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        for keyword in schema.keys() & (_NEVER_ENFORCED | self._waived):
            self.left_out.add(keyword)
            value = schema.pop(keyword)
            if keyword == "oneOf":
                _require(schema, {"anyOf": value})
        return schema

    def _rewrite_string(self, schema: Schema) -> None:
        if isinstance(schema.get("format"), str) and schema["format"] not in FORMATS:
            del schema["format"]  # JSON Schema makes an unknown format an annotation
        if isinstance(schema.get("pattern"), str):
            patterns, is_exact = plain_patterns(schema.pop("pattern"))
            if not is_exact:
                self.left_out.add("pattern")
            if patterns:
                schema["pattern"] = patterns.pop()
            for pattern in patterns:
                _require(schema, {"pattern": pattern})

    def _rewrite_property_names(self, schema: Schema) -> None:
        """A dictionary's keys may be any string, those of an enum, or those that match a pattern."""
        names = schema.get("propertyNames")
        if isinstance(names, dict) and "$ref" in names:
            names = resolve_reference(names["$ref"], self._root)
        if not isinstance(names, dict):
            return
        keywords = names.keys() - {"type", "title", "description", "format"}
        is_dictionary = not schema.keys() & {"properties", "patternProperties"}
        values = schema.get("additionalProperties", True)
        listed = enum_values(names)
        if is_dictionary and listed and keywords <= {"enum", "const"}:
            schema.update(properties=dict.fromkeys(map(str, listed), values), additionalProperties=False)
        elif is_dictionary and keywords == {"pattern"} and _is_plain(names["pattern"]):
            schema.update(patternProperties={names["pattern"]: values}, additionalProperties=False)
        elif keywords:
            return
        del schema["propertyNames"]


def _is_plain(pattern: Any) -> bool:
    return isinstance(pattern, str) and plain_patterns(pattern) == ([pattern], True)


def _require(schema: Schema, further: Schema) -> None:
    required = schema.get("allOf", [])
    if isinstance(required, list):
        schema["allOf"] = [*required, further]


def _narrow_bounds(schema: Schema) -> None:
    for keyword, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        bound = schema.get(keyword)
        if isinstance(bound, int | float) and sign * bound >= _LARGEST_BOUND:
            schema[keyword] = sign * _NARROWED_BOUND
