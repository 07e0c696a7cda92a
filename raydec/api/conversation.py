"""Builds the messages that a chat template takes, from the pieces in which wire formats send a conversation."""

from typing import Any

from raydec.api.body import FailFastList, parse_json_object
from raydec.core.errors import RequestError
from raydec.text.parsers.history import TemplateMessage

# Text, or a list of typed parts such as {"type": "text", "text": "..."}.
Content = str | FailFastList[dict[str, Any] | str]
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # by a part's type
_MAX_NAMED_TOOLS = 8


def content_text(content: Content, field: str, separator: str = "\n") -> str:
    """Joins the parts of a content. Each must be text."""
    if isinstance(content, str):
        return content
    texts = []
    for part in content:
        part_type = "text" if isinstance(part, str) else str(part.get("type", "text"))
        text = part if isinstance(part, str) else part.get(_TEXT_KEYS.get(part_type, ""))
        if part_type not in _TEXT_KEYS or not isinstance(text, str):
            raise RequestError(field, f"only parts with text are supported, not this {part_type[:40]!r} one")
        texts.append(text)
    return separator.join(texts)


def decode_arguments(arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    """A length limit may have cut a call's arguments short. They are then kept as text, so that nothing is lost."""
    if not isinstance(arguments, str):
        return arguments or {}
    parsed = parse_json_object(arguments.strip() or "{}")
    return {"arguments": arguments} if parsed is None else parsed


def template_tool_call(call_id: str, name: str, arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": decode_arguments(arguments)}}


def left_out_warnings(tool_types: list[str]) -> tuple[str, ...]:
    """Returns the warning for tools that their API's maker runs or defines, and that a client may send by default."""
    named = [tool_type[:40] for tool_type in dict.fromkeys(tool_types)][:_MAX_NAMED_TOOLS]
    return (f"tools: left out of the prompt: {', '.join(named)}",) if named else ()


class Conversation:
    """Gathers the reasoning, the text and the tool calls of one assistant's turn into one message."""

    def __init__(self) -> None:
        self.messages: list[TemplateMessage] = []

    def add_text(self, role: str, text: str) -> None:
        if role == "assistant":
            self._extend("content", text)
        else:
            self.messages.append({"role": "system" if role == "developer" else role, "content": text})

    def add_reasoning(self, text: str) -> None:
        if text:
            self._extend("reasoning_content", text)

    def add_tool_call(self, call_id: str, name: str, arguments: str | dict[str, Any] | None) -> None:
        self._turn().setdefault("tool_calls", []).append(template_tool_call(call_id, name, arguments))

    def add_tool_result(self, call_id: str, text: str) -> None:
        self.messages.append({"role": "tool", "content": text, "tool_call_id": call_id})

    def _extend(self, key: str, text: str) -> None:
        turn = self._turn()
        turn[key] = "\n".join(filter(None, (turn.get(key), text)))

    def _turn(self) -> TemplateMessage:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]
