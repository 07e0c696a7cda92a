"""The limits on a schema that is to be enforced. Errors name the field `tools`, as those of `grammar.py` do."""

import itertools
from typing import Any

from raydec.core.errors import RequestError
from raydec.text.parsers.unquoted_arguments import Schema

# llguidance's compile time and stack depth grow with these sizes.
MAX_SUBSCHEMAS = 5000  # JSON objects in one schema
MAX_PATTERN_CHARS = 4096  # of one regular expression
MAX_OPTIONAL_PROPERTIES = 500  # in a row in one object. With more, its parser gives up at the first of them.


def check_complexity(schema: Schema) -> None:
    """Refuses a schema with too many subschemas or optional properties, or with too long a pattern."""
    nodes: list[Any] = [schema]
    for node in nodes:  # breadth first: the list grows as it is read
        children = node.values() if isinstance(node, dict) else node
        nodes += [child for child in children if isinstance(child, dict | list)]
    subschemas = [node for node in nodes if isinstance(node, dict)]
    if len(subschemas) > MAX_SUBSCHEMAS:
        raise RequestError("tools", f"a schema may hold up to {MAX_SUBSCHEMAS} objects")
    for subschema in subschemas:
        patterns = [subschema.get("pattern")]
        if isinstance(subschema.get("patternProperties"), dict):
            patterns.extend(subschema["patternProperties"])
        if any(isinstance(pattern, str) and len(pattern) > MAX_PATTERN_CHARS for pattern in patterns):
            raise RequestError("tools", f"a pattern may have up to {MAX_PATTERN_CHARS} characters")
        if _longest_optional_run(subschema) > MAX_OPTIONAL_PROPERTIES:
            raise RequestError(
                "tools", f"an object may have up to {MAX_OPTIONAL_PROPERTIES} optional properties in a row"
            )


def _longest_optional_run(schema: Schema) -> int:
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return 0
    names = {name for name in required if isinstance(name, str)}
    runs = itertools.groupby(properties, key=names.__contains__)
    return max((len(list(run)) for is_required, run in runs if not is_required), default=0)
