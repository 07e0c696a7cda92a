"""The body of /v1/messages, which /v1/messages/count_tokens takes too."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from raydec.api.body import FailFastList, JsonObject
from raydec.api.conversation import Content
from raydec.api.generation_body import GenerationBody
from raydec.inputs.request import MAX_MESSAGES
from raydec.inputs.tools import MAX_TOOLS

# The fields that are read from a content block, by its type.
_BLOCK_FIELDS = {
    "text": ("text",),
    "thinking": ("thinking",),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id", "content", "is_error"),
    "tool_reference": ("tool_name",),
    "document": ("title", "source"),
    "search_result": ("title", "passages"),
}


class ResultBlock(JsonObject):
    """A block that may be in a tool's result, or in a message."""

    type: str = "text"
    text: str = ""
    tool_name: str = ""
    title: str = ""
    source: dict[str, Any] = Field(default_factory=dict)
    passages: Content = ""  # a search result's `content`

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Other blocks use the same names for values of other types."""
        read = _BLOCK_FIELDS.get(str(values.get("type", "text")), ())
        values["passages"] = values.get("content", "")
        return {key: value for key, value in values.items() if key == "type" or key in read}


class ContentBlock(ResultBlock):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] | None = None
    tool_use_id: str = ""
    is_error: bool = False
    content: FailFastList[ResultBlock] | str = ""


class Message(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: FailFastList[ContentBlock] | str


class Tool(JsonObject):
    type: str = "custom"  # any other is one that Anthropic runs or defines
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False


class ToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(JsonObject):
    type: str = "enabled"


class JsonFormat(JsonObject):
    type: Literal["json_schema"] = "json_schema"
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(JsonObject):
    effort: str | None = None
    format: JsonFormat | None = None


class MessagesBody(GenerationBody):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"container": (), "mcp_servers": ()}

    messages: FailFastList[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Content = ""
    max_tokens: int | None = None
    stop_sequences: FailFastList[str] | None = None
    tools: FailFastList[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: JsonFormat | None = None  # the older name of `output_config.format`
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def thinks(self) -> bool:
        return self.thinking is not None and self.thinking.type != "disabled"
