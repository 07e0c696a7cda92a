"""Puts earlier reasoning, tool calls and their results into the shape that a model's template expects."""

import json
import re
from typing import Any

from raydec.text.parsers.chat_format import END_THINK, GRANITE_CALLS, THINK, ChatFormat, ToolCallFormat

Message = dict[str, Any]  # OpenAI's, with text content, and with each call's arguments as an object
_THOUGHT = re.compile(rf"\s*{THINK}(.*?){END_THINK}\n*", re.DOTALL)


class Control(str):
    """A tag of our own in a message's content, which is then a tuple of parts."""


def _with_thought_apart(message: Message) -> Message:
    """Templates would split it off themselves, but they never see a message's tags as tags."""
    if message.get("role") != "assistant" or not (thought := _THOUGHT.match(str(message.get("content")))):
        return message
    return {"reasoning_content": thought[1].strip()} | message | {"content": message["content"][thought.end() :]}


def _with_calls_in_content(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = json.dumps([call["function"] for call in message["tool_calls"]], ensure_ascii=False)
    return message | {"content": (message["content"], Control(GRANITE_CALLS), calls)}


def _with_kimi_ids(messages: list[Message]) -> list[Message]:
    """Kimi's template prints a call's id where the model writes the function's name."""
    ids, count, renamed = dict[str, str](), 0, []
    for message in map(dict, messages):
        if calls := message.get("tool_calls"):
            labels = [f"functions.{call['function']['name']}:{count + at}" for at, call in enumerate(calls)]
            ids |= {call["id"]: label for call, label in zip(calls, labels, strict=True)}
            message["tool_calls"] = [call | {"id": label} for call, label in zip(calls, labels, strict=True)]
            count += len(calls)
        if message.get("tool_call_id") in ids:
            message["tool_call_id"] = ids[message["tool_call_id"]]
        renamed.append(message)
    return renamed


def _one_call_a_message(messages: list[Message]) -> list[Message]:
    """gpt-oss's template shows only a message's first call, and credits a result to the latest."""
    ordered, later = list[Message](), list[Message]()
    for message in messages:
        if message["role"] == "tool" and later:
            ids = [own["tool_calls"][0]["id"] for own in later]
            ordered += [later.pop(ids.index(own) if (own := message.get("tool_call_id")) in ids else 0), message]
            continue
        calls = message.get("tool_calls") or []
        ordered += later if calls else [*later, message]
        thought = "\n\n".join(filter(None, (message.get("reasoning_content"), message["content"]))) if calls else ""
        later = [
            {"role": "assistant", "content": "", "thinking": "" if at else thought, "tool_calls": [call]}
            for at, call in enumerate(calls)
        ]
    return ordered + later


def with_one_system(messages: list[Message]) -> list[Message]:
    system = "\n\n".join(str(message["content"]) for message in messages if message["role"] == "system")
    return [{"role": "system", "content": system}, *(message for message in messages if message["role"] != "system")]


def _with_text_defaults(node: Any) -> Any:
    if not isinstance(node, dict):
        return list(map(_with_text_defaults, node)) if isinstance(node, list) else node
    node = {key: _with_text_defaults(value) for key, value in node.items()}
    listed = isinstance(node.get("enum", node.get("oneOf")), list) and not isinstance(node.get("default", ""), str)
    return node | {"default": json.dumps(node["default"])} if listed else node


def tools_for_template(chat_format: ChatFormat, variables: dict[str, Any]) -> dict[str, Any]:
    """gpt-oss's template adds the default of an `enum` or a `oneOf` to a string."""
    if chat_format.dialect is ToolCallFormat.HARMONY and "tools" in variables:
        return variables | {"tools": _with_text_defaults(variables["tools"])}
    return variables


def for_template(chat_format: ChatFormat, messages: list[Message]) -> list[Message]:
    if chat_format.thinks:
        messages = list(map(_with_thought_apart, messages))
    if chat_format.dialect is ToolCallFormat.GRANITE and not chat_format.replays_calls:
        return list(map(_with_calls_in_content, messages))
    if chat_format.dialect is ToolCallFormat.KIMI:
        return _with_kimi_ids(messages)
    return _one_call_a_message(messages) if chat_format.dialect is ToolCallFormat.HARMONY else messages
