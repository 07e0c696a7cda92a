"""Checks responses against OpenAI's definitions.

The `openai` package's types are always used, in strict mode. If OpenAI's published JSON schemas are beside the
checkout, responses are checked against them as well.
"""

import functools
import json
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
from openai.types import Completion, ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

_PUBLISHED_SCHEMAS = Path(__file__).parents[2] / "shared/data/openai/schemas.json"

# By the name of the published schema. The package has no type for the envelope of a list or of an error.
_TYPES = {
    "CreateChatCompletionResponse": ChatCompletion,
    "CreateChatCompletionStreamResponse": ChatCompletionChunk,
    "CreateCompletionResponse": Completion,
    "ListModelsResponse": pydantic.create_model("ModelList", object=Literal["list"], data=list[Model]),
    "ErrorResponse": pydantic.create_model("ErrorResponse", error=ErrorObject),
}


def check(name, text):
    """Raises unless `text` is JSON that fits the schema called `name`."""
    response = json.loads(text, parse_constant=_refuse_constant)
    _TYPES[name].model_validate_json(text, strict=True)
    if _PUBLISHED_SCHEMAS.exists():
        _published_validator(name).validate(response)


def check_stream(name, stream):
    """Raises unless `stream` is one or more events that fit the schema called `name`, and then [DONE]."""
    *events, done = [event.partition("\ndata: ")[2] for event in stream.strip().split("\n\n")]
    assert done == "[DONE]"
    assert events
    for event in events:
        check(name, event)


def _refuse_constant(constant):
    """Python's parser accepts NaN and Infinity, and other clients' parsers don't."""
    raise AssertionError(f"{constant} is not JSON")


@functools.cache
def _published_validator(name):
    document = json.loads(_PUBLISHED_SCHEMAS.read_text(), object_hook=_translate_nullable)
    return jsonschema.Draft202012Validator(document | {"$ref": f"#/components/schemas/{name}"})


def _translate_nullable(node):
    """Rewrites OpenAPI's `nullable`, which JSON Schema doesn't have."""
    if node.pop("nullable", False) is True:
        return {"anyOf": [node, {"type": "null"}]}
    return node
