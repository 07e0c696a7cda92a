"""Puts earlier reasoning, tool calls and their results into the shape that a model's template expects."""

import json
import re
from typing import Any

from raydec.text.markup.dialect import END_THINK, GRANITE_CALLS, THINK, Dialect, Markup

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
    ordered, later = list[Message](), dict[str, Message]()
    for message in messages:
        if calls := message.get("tool_calls"):
            thought = "\n\n".join(filter(None, (message.get("reasoning_content"), message["content"])))
            for at, call in enumerate(calls):
                own = {"role": "assistant", "content": "", "thinking": "" if at else thought, "tool_calls": [call]}
                later[call["id"]] = own
        elif message.get("tool_call_id") in later:
            ordered += [later.pop(message["tool_call_id"]), message]
        else:
            ordered += [*later.values(), message]
            later = {}
    return ordered + list(later.values())


def for_template(markup: Markup, messages: list[Message]) -> list[Message]:
    if markup.thinks:
        messages = list(map(_with_thought_apart, messages))
    if markup.dialect is Dialect.GRANITE and not markup.replays_calls:
        return list(map(_with_calls_in_content, messages))
    if markup.dialect is Dialect.KIMI:
        return _with_kimi_ids(messages)
    return _one_call_a_message(messages) if markup.dialect is Dialect.HARMONY else messages
