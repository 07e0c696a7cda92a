"""Translates a Messages body into a `GenerationRequest`."""

import re
from collections.abc import Sequence

from raydec.api.anthropic.schemas import Message, MessagesBody, ResultBlock
from raydec.api.conversation import Conversation, content_text, left_out_warnings
from raydec.core.errors import RequestError
from raydec.inputs.reasoning import REASONING_ON
from raydec.inputs.request import ChatInput, GenerationRequest
from raydec.inputs.tools import ToolChoice, ToolDefinition, check_schema_size, check_tools
from raydec.text.parsers.grammar import OutputFormat

# Claude Code starts its system prompt with a line that changes in each request, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
# The blocks that only Anthropic's own servers write or read.
_SKIPPED_BLOCK = re.compile(r"redacted_thinking|(server|mcp)_tool_use|\w+_tool_result")


def parse_chat(body: MessagesBody) -> ChatInput:
    tools = [
        ToolDefinition(tool.name, tool.description, tool.input_schema, tool.strict)
        for tool in body.tools
        if tool.type == "custom"
    ]
    choice = body.tool_choice
    tool_choice = ToolChoice(
        names={"none": [], "tool": [choice.name]}.get(choice.type),
        required=choice.type in ("any", "tool"),
        single=choice.disable_parallel_tool_use or choice.type == "tool",
    )
    check_tools(tools, tool_choice)

    conversation = Conversation()
    if system := _BILLING_LINE.sub("", content_text(body.system, "system")):
        conversation.add_text("system", system)
    for index, message in enumerate(body.messages):
        _add_message(conversation, message, f"messages.{index}.content")
    messages = conversation.messages
    if messages and messages[-1] == {"role": "assistant", "content": ""}:
        messages.pop()
    return ChatInput(
        messages,
        tools,
        tool_choice,
        reasoning_effort=body.output_config.effort or REASONING_ON if body.thinks else "none",
        template_variables=body.chat_template_kwargs or {},
        continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
    )


def parse_messages(body: MessagesBody) -> GenerationRequest:
    max_tokens = 1 if body.max_tokens == 0 else body.max_tokens  # 0 asks only for the prompt to be cached
    sampling = body.sampling_params(max_tokens=max_tokens, stop=body.stop_sequences or body.stop)
    requested = body.output_config.format or body.output_format
    if requested:
        check_schema_size(requested.schema_, "output_config.format")
    return body.generation_request(
        "msg_",
        input=parse_chat(body),
        sampling=sampling,
        output_format=OutputFormat(schema=requested.schema_) if requested else None,
        prompt_field="messages",
        output_format_field="output_config.format",
        warnings=left_out_warnings([tool.type for tool in body.tools if tool.type != "custom"]),
    )


def _add_message(conversation: Conversation, message: Message, field: str) -> None:
    """A message's tool results come before its text, directly after the calls that they answer."""
    if isinstance(message.content, str):
        conversation.add_text(message.role, message.content)
        return
    texts = []
    for block in message.content:
        if block.type in ("thinking", "tool_use") and message.role != "assistant":
            raise RequestError(field, f"only an assistant message may have a {block.type} block")
        if block.type == "thinking":
            conversation.add_reasoning(block.thinking)
        elif block.type == "tool_use":
            conversation.add_tool_call(block.id, block.name, block.input)
        elif block.type == "tool_result":
            text = _text(block.content, field)
            conversation.add_tool_result(block.tool_use_id, f"Error: {text}" if block.is_error else text)
        elif not _SKIPPED_BLOCK.fullmatch(block.type):
            texts.append(block)
    if texts:
        conversation.add_text(message.role, _text(texts, field))


def _text(content: Sequence[ResultBlock] | str, field: str) -> str:
    return content if isinstance(content, str) else "\n".join(_block_text(block, field) for block in content)


def _block_text(block: ResultBlock, field: str) -> str:
    if block.type in ("text", "tool_reference"):
        return block.text or block.tool_name
    if block.type == "search_result":
        return "\n".join(filter(None, (block.title, content_text(block.passages, field))))
    if block.source.get("type") == "text" and isinstance(block.source.get("data"), str):
        return "\n".join(filter(None, (block.title, block.source["data"])))
    raise RequestError(field, f"only blocks with text are supported, not this {block.type[:40]!r} one")
