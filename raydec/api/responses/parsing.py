"""Translates a Responses body into a `GenerationRequest`."""

import base64
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from raydec.api.body import JsonObject, as_request_error
from raydec.api.conversation import Conversation, content_text, left_out_warnings
from raydec.api.responses import schemas
from raydec.api.responses.schemas import ResponsesBody, Tool
from raydec.core.errors import RequestError
from raydec.inputs.request import ChatInput, GenerationRequest
from raydec.inputs.tools import ToolChoice, ToolDefinition, check_schema_size, check_tools
from raydec.text.parsers.grammar import OutputFormat
from raydec.text.parsers.history import TemplateMessage

# Chat templates know only functions, so a free-form tool becomes one whose one argument has this name.
FREE_FORM_ARGUMENT = "input"
_REASONING_PREFIX = "raydec1:"
# The items of tools that aren't shown to the model. They appear in a conversation that began on another server.
_HOSTED_ITEM_SUFFIXES = ("_call", "_output", "_list_tools", "_approval_request", "_approval_response")

ItemT = TypeVar("ItemT", bound=JsonObject)


class OfferedTool(NamedTuple):
    tool: Tool
    namespace: schemas.ToolOrNamespace | None

    @property
    def prompt_name(self) -> str:
        return _prompt_name(self.tool.name, self.namespace.name if self.namespace else None)


def encode_reasoning(text: str) -> str:
    """Returns a reasoning item's `encrypted_content`. It is only encoded, since the client has seen the text."""
    return _REASONING_PREFIX + base64.b64encode(text.encode()).decode()


def offered_tools(body: ResponsesBody) -> list[OfferedTool]:
    """Returns every tool, hosted or not, with those of each namespace taken out of it."""
    tools = list(body.tools)
    for index, item in enumerate(body.items):
        if item.get("type") == "additional_tools":
            tools += _validated(schemas.ToolsItem, item, index).tools
    offered = []
    for tool in tools:
        is_namespace = tool.type == "namespace"
        offered += [OfferedTool(each, tool) for each in tool.tools] if is_namespace else [OfferedTool(tool, None)]
    return offered


def parse_response(body: ResponsesBody) -> GenerationRequest:
    if "message.output_text.logprobs" in body.include:
        raise RequestError("include", "logprobs are served by /v1/chat/completions, and not here")
    sampling = body.sampling_params(max_tokens=body.max_output_tokens)
    offered = offered_tools(body)
    usable = [each for each in offered if each.tool.type in ("function", "custom")]
    tools = list(map(_definition, usable))
    tool_choice = _tool_choice(body, usable)
    check_tools(tools, tool_choice)
    chat = ChatInput(
        _messages(body),
        tools,
        tool_choice,
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
        template_variables=body.chat_template_kwargs or {},
    )
    return body.generation_request(
        "resp_",
        input=chat,
        sampling=sampling,
        output_format=_output_format(body),
        prompt_field="input",
        output_format_field="text.format",
        warnings=left_out_warnings([tool.type for tool, _ in offered if tool.type not in ("function", "custom")]),
    )


def _prompt_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _validated(item_type: type[ItemT], item: dict[str, Any], index: int) -> ItemT:
    try:
        return item_type.model_validate(item)
    except ValidationError as error:
        raise as_request_error(error, "input", index) from None


def _definition(offered: OfferedTool) -> ToolDefinition:
    tool, namespace = offered
    preface = namespace.description if namespace and tool is namespace.tools[0] else None  # shown once
    description = "\n\n".join(filter(None, (preface, tool.description)))
    if tool.type == "function":
        return ToolDefinition(offered.prompt_name, description, tool.parameters, bool(tool.strict))
    argument = {"type": "string", "description": "The tool's whole input, as plain text."}
    if grammar := (tool.format or {}).get("definition"):
        argument["description"] += f" It must match this grammar:\n{grammar}"
    parameters = {"type": "object", "properties": {FREE_FORM_ARGUMENT: argument}, "required": [FREE_FORM_ARGUMENT]}
    return ToolDefinition(offered.prompt_name, description, parameters)


def _tool_choice(body: ResponsesBody, usable: list[OfferedTool]) -> ToolChoice:
    choice = body.tool_choice
    single = not body.parallel_tool_calls
    if isinstance(choice, str):
        return ToolChoice.from_mode(choice, single)
    if choice.type == "allowed_tools":
        names = [name for each in choice.tools for name in _chosen_names(each, usable)]
        return ToolChoice(names, required=choice.mode == "required", single=single)
    if choice.type not in ("function", "custom"):
        raise RequestError("tool_choice", f"this server doesn't run {choice.type!r:.40} tools")
    return ToolChoice(list(_chosen_names(choice, usable)), required=True, single=True)


def _chosen_names(choice: schemas.ToolName, usable: list[OfferedTool]) -> Iterator[str]:
    if choice.type == "namespace":
        yield from (each.prompt_name for each in usable if each.namespace and each.namespace.name == choice.name)
    elif choice.type in ("function", "custom"):
        yield _prompt_name(choice.name, choice.namespace)


def _messages(body: ResponsesBody) -> list[TemplateMessage]:
    conversation = Conversation()
    if body.instructions:
        conversation.add_text("system", body.instructions)
    for index, item in enumerate(body.items):
        item_type = str(item.get("type") or "message")
        if item_type == "message":
            message = _validated(schemas.MessageItem, item, index)
            conversation.add_text(message.role, content_text(message.content, f"input.{index}.content"))
        elif item_type == "reasoning":
            conversation.add_reasoning(_reasoning_text(_validated(schemas.ReasoningItem, item, index)))
        elif item_type in ("function_call", "custom_tool_call"):
            call = _validated(schemas.CallItem, item, index)
            arguments = call.arguments if item_type == "function_call" else {FREE_FORM_ARGUMENT: call.input}
            conversation.add_tool_call(call.call_id, _prompt_name(call.name, call.namespace), arguments)
        elif item_type in ("function_call_output", "custom_tool_call_output"):
            result = _validated(schemas.CallOutputItem, item, index)
            output = json.dumps(result.output, ensure_ascii=False) if isinstance(result.output, dict) else result.output
            conversation.add_tool_result(result.call_id, content_text(output, f"input.{index}.output"))
        elif item_type != "additional_tools" and not item_type.endswith(_HOSTED_ITEM_SUFFIXES):
            raise RequestError(f"input.{index}.type", f"{item_type!r:.40} items are not supported")
    if not conversation.messages:
        raise RequestError("input", "is empty")
    return conversation.messages


def _reasoning_text(item: schemas.ReasoningItem) -> str:
    """Clients differ in which of the three they send back. Another server's encrypted content can't be read."""
    if item.encrypted_content.startswith(_REASONING_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(item.encrypted_content.removeprefix(_REASONING_PREFIX)).decode()
    return "\n\n".join(str(part.get("text") or "") for part in item.content or item.summary)


def _output_format(body: ResponsesBody) -> OutputFormat | None:
    requested = body.text.format if body.text else None
    if requested is None or requested.type == "text":
        return None
    if requested.type == "json_object":
        return OutputFormat(schema={"type": "object"})
    if requested.schema_ is None:
        raise RequestError("text.format.schema", "is missing")
    check_schema_size(requested.schema_, "text.format")
    return OutputFormat(schema=requested.schema_, strict=requested.strict)
