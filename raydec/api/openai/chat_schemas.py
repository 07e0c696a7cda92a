"""The bodies that hold a conversation: those of /v1/chat/completions and /tokenize."""

import json
from typing import Any, Literal

from pydantic import AliasChoices, Field

from raydec.api.body import FailFastList, JsonObject
from raydec.api.conversation import Content
from raydec.api.openai.schemas import ChoicesBody, OpenAIBody
from raydec.core.sampling import MAX_LOGPROBS
from raydec.inputs.request import MAX_MESSAGES
from raydec.inputs.tools import MAX_TOOLS, TOOL_NAME_PATTERN


class Function(JsonObject):
    name: str = Field(pattern=TOOL_NAME_PATTERN)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(JsonObject):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(JsonObject):
    mode: Literal["auto", "required"]
    tools: FailFastList[FunctionTool]


class NamedToolChoice(JsonObject):
    """Names the one function that the model must call, or the subset of the tools that it may call."""

    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class FunctionCall(JsonObject):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(JsonObject):
    """A tool call in an earlier assistant message."""

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(JsonObject):
    may_be_empty = ("content",)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: FailFastList[ToolCall] | None = None
    tool_call_id: str | None = None
    # Not supported. Null is accepted, because clients send it when they return an earlier response.
    audio: None = None
    function_call: None = None

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A content may be one bare part, and a tool's may be any JSON value."""
        content = values.get("content")
        parts = content if isinstance(content, list) else [content]
        if all(isinstance(part, dict) and "type" in part for part in parts):
            values["content"] = parts
        elif values.get("role") == "tool" and content is not None and not isinstance(content, str):
            values["content"] = json.dumps(content, ensure_ascii=False)
        return values


class ConversationBody(OpenAIBody):
    """The fields that determine a chat's prompt."""

    messages: FailFastList[Message]
    tools: FailFastList[FunctionTool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: NamedToolChoice | Literal["none", "auto", "required"] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: FailFastList[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        choice = values.get("tool_choice")
        if isinstance(choice, dict) and choice.get("type") in ("none", "auto", "required", "any"):
            choice = values["tool_choice"] = choice["type"]
        if choice == "any":
            values["tool_choice"] = "required"
        return super().translate(values)


class TokenizeBody(ConversationBody):
    """The body of /tokenize. It has either a prompt or messages."""

    may_be_empty = ("prompt",)

    messages: FailFastList[Message] = Field(default_factory=list, max_length=MAX_MESSAGES)
    prompt: str | None = None
    add_special_tokens: bool = True  # applies to a prompt


class ChatBody(ChoicesBody, ConversationBody):
    """The body of /v1/chat/completions."""

    messages: FailFastList[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    parallel_tool_calls: bool | None = None
    include_reasoning: bool = True

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        if type(values.get("logprobs")) is int:  # as a completion takes it
            values = {"top_logprobs": values["logprobs"]} | values | {"logprobs": True}
        return super().translate(values)
