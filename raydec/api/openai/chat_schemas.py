"""The bodies that hold a conversation: those of /v1/chat/completions and /tokenize."""

from typing import Any, Literal

from pydantic import AliasChoices, Field

from raydec.api.body import FailFastList, StrictModel
from raydec.api.openai.schemas import Content, GenerationBody, OpenAIBody
from raydec.core.sampling import MAX_LOGPROBS
from raydec.inputs.request import MAX_MESSAGES
from raydec.inputs.tools import MAX_TOOLS


class Function(StrictModel):
    name: str = Field(pattern=r"^[a-zA-Z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(StrictModel):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(StrictModel):
    mode: Literal["auto", "required"]
    tools: FailFastList[FunctionTool]


class NamedToolChoice(StrictModel):
    """Names the one function that the model must call, or the subset of the tools that it may call."""

    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class FunctionCall(StrictModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(StrictModel):
    """A tool call in an earlier assistant message."""

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(StrictModel):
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


class ConversationBody(OpenAIBody):
    """The fields that determine a chat's prompt."""

    messages: FailFastList[Message]
    tools: FailFastList[FunctionTool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: NamedToolChoice | Literal["none", "auto", "required"] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class TokenizeBody(ConversationBody):
    """The body of /tokenize. It has either a prompt or messages."""

    messages: FailFastList[Message] = Field(default_factory=list, max_length=MAX_MESSAGES)
    prompt: str | None = None
    add_special_tokens: bool = True  # applies to a prompt
    add_generation_prompt: bool = True  # applies to messages


class ChatBody(GenerationBody, ConversationBody):
    """The body of /v1/chat/completions."""

    messages: FailFastList[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    parallel_tool_calls: bool | None = None
