"""The bodies that hold a conversation: messages, tools and the choice among them."""

from typing import Any, Literal

from pydantic import AliasChoices, Field

from raydec.api.openai.schemas import (
    Body,
    Content,
    GenerationBody,
    Items,
    Strict,
    check_schema_size,
    read_object,
    text_of,
)
from raydec.core.errors import RequestError
from raydec.core.sampling import SamplingParams
from raydec.text.parsers.chat_format import Tool

MAX_TOOLS = 512


class Function(Strict):
    name: str = Field(pattern=r"^[a-zA-Z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ToolEntry(Strict):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        """With every key, since some templates assume them."""
        own = self.function
        parameters = own.parameters or {"type": "object", "properties": {}}
        return {
            "type": "function",
            "function": {"name": own.name, "description": own.description or "", "parameters": parameters},
        }

    def tool(self) -> Tool:
        none = {"type": "object", "properties": {}, "additionalProperties": False}
        return Tool(self.function.name, self.function.parameters or none, bool(self.function.strict))


class AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: Items[ToolEntry]


class ToolChoice(Strict):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class FunctionCall(Strict):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Strict):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall

    def for_template(self) -> dict[str, Any]:
        """Arguments that a length limit cut short are kept as text, so that the conversation can go on."""
        arguments = self.function.arguments or {}
        if isinstance(arguments, str):
            parsed = read_object(arguments.strip() or "{}")
            arguments = {"arguments": arguments} if parsed is None else parsed
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    def for_template(self, index: int) -> dict[str, Any]:
        field = f"messages.{index}"
        if self.content is None and self.role != "assistant":
            raise RequestError(f"{field}.content", "is missing")
        if self.tool_calls and self.role != "assistant":
            raise RequestError(f"{field}.tool_calls", "only an assistant makes calls")
        content = text_of(self.content or self.refusal or "", f"{field}.content", "\n")
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": [call.for_template() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
        }
        message = {"role": "system" if self.role == "developer" else self.role, "content": content}
        return message | {key: value for key, value in optional.items() if value}


class Conversation(Body):
    messages: Items[Message]
    tools: Items[ToolEntry] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: ToolChoice | Literal["none", "auto", "required"] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def shown_tools(self) -> list[dict[str, Any]]:
        """A model that may call none isn't told of any."""
        shown = [] if self.tool_choice == "none" else [entry.for_template() for entry in self.tools or ()]
        check_schema_size(shown, "tools")
        return shown

    def callable_tools(self) -> tuple[dict[str, Tool], bool]:
        """By name, and whether one must be called."""
        tools, choice = {entry.function.name: entry.tool() for entry in self.tools or ()}, self.tool_choice
        if len(tools) < len(self.tools or ()):
            raise RequestError("tools", "two have the same name")
        names, must = list(tools if choice != "none" else ()), choice == "required"
        if isinstance(choice, ToolChoice):
            if choice.type == "function" and choice.function:
                names, must = [choice.function.name], True
            elif choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
                names, must = [entry.function.name for entry in allowed.tools], allowed.mode == "required"
            else:
                raise RequestError(f"tool_choice.{choice.type}", "is missing")
        if unknown := [name for name in names if name not in tools]:
            raise RequestError("tool_choice", f"{unknown[0]} is not among the tools")
        if must and not names:
            raise RequestError("tool_choice", "asks for a call, but there are no tools")
        return {name: tools[name] for name in names}, must


class TokenizeBody(Conversation):
    messages: Items[Message] = Field(default_factory=list)
    prompt: str | None = None
    add_special_tokens: bool = True
    add_generation_prompt: bool = True


class ChatBody(GenerationBody, Conversation):
    messages: Items[Message] = Field(min_length=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    parallel_tool_calls: bool | None = None

    @property
    def one_call(self) -> bool:
        named = isinstance(self.tool_choice, ToolChoice) and self.tool_choice.type == "function"
        return named or self.parallel_tool_calls is False

    def sampling(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return self._sampling(max_tokens=self.max_completion_tokens or self.max_tokens, logprobs=logprobs)
