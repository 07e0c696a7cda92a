"""OpenAI's published schemas."""

import functools
import json
from pathlib import Path

import jsonschema
import pytest

_FILE = Path(__file__).parents[2] / "shared/data/openai/schemas.json"
needs_schemas = pytest.mark.skipif(not _FILE.exists(), reason="OpenAI's schemas are not beside this checkout")


def _allow_null(node):
    if node.pop("nullable", False) is True:
        return {"anyOf": [node, {"type": "null"}]}
    return node


@functools.cache
def _validator(name):
    document = json.loads(_FILE.read_text(), object_hook=_allow_null)
    return jsonschema.Draft202012Validator(document | {"$ref": f"#/components/schemas/{name}"})


def _refuse(word):
    raise AssertionError(f"{word} is not JSON")


def check(name, text):
    _validator(name).validate(json.loads(text, parse_constant=_refuse))


def check_stream(name, stream):
    *events, done = [event.removeprefix("data: ") for event in stream.strip().split("\n\n")]
    assert done == "[DONE]"
    assert events
    for event in events:
        check(name, event)
