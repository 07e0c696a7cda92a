"""Translates the Python API's keyword arguments, which have the shapes of OpenAI's, into a request's own types."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from raydec.core.errors import RequestError
from raydec.inputs.tools import ToolChoice, ToolDefinition, check_schema_size, check_tools
from raydec.text.parsers.grammar import OutputFormat

_OUTPUT_TYPES = {"json_schema": Mapping, "regex": str, "choices": list | tuple, "grammar": str}


def read_tools(
    tools: Sequence[Mapping[str, Any]], tool_choice: str | Mapping[str, Any], parallel_tool_calls: bool
) -> tuple[list[ToolDefinition], ToolChoice]:
    """A tool, or a `tool_choice` that names one, may have its fields under `function` or at its top."""
    definitions = []
    for function in (_function(tool, "tools") for tool in tools):
        strict = bool(function.get("strict"))
        definitions.append(
            ToolDefinition(function["name"], function.get("description"), function.get("parameters"), strict)
        )
    if tool_choice in ("auto", "none", "required"):
        choice = ToolChoice.from_mode(tool_choice, single=not parallel_tool_calls)
    else:
        name = tool_choice if isinstance(tool_choice, str) else _function(tool_choice, "tool_choice")["name"]
        choice = ToolChoice([name], required=True, single=True)
    check_tools(definitions, choice)
    return definitions, choice


def _function(tool: Any, field: str) -> Mapping[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(field, "a function must be a dictionary with a name")
    if not isinstance(function.get("parameters") or {}, dict):
        raise RequestError(field, "a function's parameters must be a JSON schema, as a dictionary")
    return function


def read_output_format(**options: Any) -> tuple[OutputFormat | None, str]:
    """Returns the format that one of the options sets, and that option's name."""
    given = {name: value for name, value in options.items() if value is not None}
    if not given:
        return None, ""
    (name, value), *others = given.items()
    if others:
        raise RequestError(name, f"can't be combined with {others[0][0]}")
    if hasattr(value, "model_json_schema"):  # a pydantic model
        value = value.model_json_schema()
    is_right_type = isinstance(value, _OUTPUT_TYPES[name])
    if not is_right_type or (name == "choices" and not (value and all(isinstance(each, str) for each in value))):
        raise RequestError(name, f"can't be {value!r:.40}")
    check_schema_size(value, name)
    return OutputFormat(**{"schema" if name == "json_schema" else name: value}), name


def with_decoded_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """Chat templates take a call's arguments as a dictionary. Any that were cut short are shown as the server does."""
    if not isinstance(message, dict):
        raise RequestError("messages", "each must be a dictionary with a role and a content")
    calls = []
    for call in message.get("tool_calls") or ():
        function = _function(call, "messages")
        arguments = function.get("arguments") or {}
        try:
            decoded = json.loads(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            decoded = None
        arguments = decoded if isinstance(decoded, dict) else {"arguments": arguments}
        calls.append({"id": call.get("id", ""), "type": "function", "function": {**function, "arguments": arguments}})
    return message | {"content": message.get("content") or "", "tool_calls": calls} if calls else message
