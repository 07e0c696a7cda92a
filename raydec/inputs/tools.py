"""The tools that a request offers, and its rules for calling them."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

from raydec.core.errors import RequestError
from raydec.text.parsers.chat_format import Tool

MAX_TOOLS = 512
TOOL_NAME_PATTERN = r"^[a-zA-Z0-9_.:/-]{1,128}$"
# The largest size, as compact JSON, of an output format, and of all of a request's tools together.
MAX_SCHEMA_BYTES = 1 << 20


@dataclass(frozen=True)
class ToolDefinition:
    """A function as the client describes it."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema; without one, the function takes no arguments
    strict: bool = False  # whether a grammar holds the arguments to that schema

    def for_template(self) -> dict[str, Any]:
        """Returns the tool as chat templates take it. Every key is present, because some templates assume so."""
        function = {
            "name": self.name,
            "description": self.description or "",
            "parameters": self.parameters or {"type": "object", "properties": {}},
        }
        return {"type": "function", "function": function}

    def for_parser(self) -> Tool:
        no_arguments = {"type": "object", "properties": {}, "additionalProperties": False}
        return Tool(self.name, self.parameters or no_arguments, self.strict)


@dataclass(frozen=True)
class ToolChoice:
    """Which tools the answer may call, and how many calls it makes. The default leaves both to the model."""

    names: list[str] | None = None  # None allows every tool
    required: bool = False  # the answer makes at least one call
    single: bool = False  # the answer makes at most one call

    @classmethod
    def from_mode(cls, mode: str | None, single: bool = False) -> Self:
        """Reads OpenAI's "auto", "none" or "required"."""
        return cls([] if mode == "none" else None, required=mode == "required", single=single)

    def check(self, tools: list[ToolDefinition]) -> None:
        """Raises RequestError unless the choice can be met with these tools."""
        offered = {tool.name for tool in tools}
        for name in self.names or ():
            if name not in offered:
                raise RequestError("tool_choice", f"{name:.200} is not among the tools")
        allowed = offered if self.names is None else self.names
        if self.required and not allowed:
            raise RequestError("tool_choice", "requires a tool call, but there are no tools")


def check_tools(tools: list[ToolDefinition], choice: ToolChoice) -> None:
    if len(tools) > MAX_TOOLS:
        raise RequestError("tools", f"may hold up to {MAX_TOOLS}")
    for tool in tools:
        if not re.fullmatch(TOOL_NAME_PATTERN, tool.name):
            raise RequestError("tools", f"{tool.name!r:.40} is not a name of up to 128 letters, digits and _.:/-")
    if len({tool.name for tool in tools}) < len(tools):
        raise RequestError("tools", "two of them have the same name")
    choice.check(tools)


def check_schema_size(value: Any, field: str) -> None:
    if len(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()) > MAX_SCHEMA_BYTES:
        raise RequestError(field, f"is over the limit of {MAX_SCHEMA_BYTES >> 20} MiB")
