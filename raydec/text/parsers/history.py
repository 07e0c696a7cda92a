"""Rewrites a conversation's earlier reasoning, tool calls and tool results into the shape that a template expects."""

import hashlib
import json
import re
from typing import Any

from raydec.text.parsers.chat_format import DEEPSEEK_TAGS, END_THINK, GRANITE_CALLS, THINK, ChatFormat, ToolCallFormat
from raydec.text.parsers.typescript import declare_tools

# A message as Hugging Face chat templates take it: `role` and `content`, and perhaps `name`, `reasoning_content`,
# `tool_calls` and `tool_call_id`. The content is text, and each tool call's arguments are a dictionary.
TemplateMessage = dict[str, Any]

_LEADING_REASONING = re.compile(rf"\s*{THINK}(.*?){END_THINK}\n*", re.DOTALL)


class ControlTag(str):
    """A tag that this module puts into a message, and that must become a control token, unlike a client's text.

    The content of such a message is a tuple of strings, which the tokenizer joins.
    """


def adapt_messages(
    chat_format: ChatFormat, messages: list[TemplateMessage], tools: list[dict[str, Any]] | None = None
) -> list[TemplateMessage]:
    """Applies the rewrites that this model's chat template needs. The given messages are not modified."""
    if chat_format.has_think_tags:
        messages = [_split_off_reasoning(message) for message in messages]
    match chat_format.tool_call_format:
        case ToolCallFormat.GRANITE if not chat_format.renders_tool_calls:
            return [_move_tool_calls_into_content(message) for message in messages]
        case ToolCallFormat.KIMI:
            return _use_kimi_call_ids(messages)
        case ToolCallFormat.HARMONY | ToolCallFormat.LLAMA:
            return _interleave_calls_and_results(messages)
        case ToolCallFormat.MISTRAL | ToolCallFormat.MISTRAL_JSON:
            return _join_user_messages(list(map(_use_mistral_call_ids, messages)))
        case ToolCallFormat.DEEPSEEK:
            if chat_format.takes_arguments_as_text:
                messages = list(map(_with_arguments_as_text, messages))
            return [*messages, _deepseek_tools_message(tools)] if tools and not chat_format.reads_tools else messages
        case _:
            return messages


def adapt_variables(chat_format: ChatFormat, variables: dict[str, Any]) -> dict[str, Any]:
    """Applies the rewrites that this model's chat template needs to its other variables."""
    if chat_format.tool_call_format is ToolCallFormat.HARMONY and "tools" in variables:
        return variables | {"tools": _stringify_defaults(variables["tools"])}
    if chat_format.takes_typescript_tools and variables.get("tools"):
        return {"tools_ts_str": declare_tools(variables["tools"])} | variables
    return variables


def split_unfinished(chat_format: ChatFormat, message: TemplateMessage) -> tuple[TemplateMessage, str]:
    """Returns a message that the model is to continue, and the key of the text that it ends in."""
    if chat_format.has_think_tags:
        message = _split_off_reasoning(message)
        content = str(message.get("content") or "")
        if content.lstrip().startswith(THINK):
            message = message | {"reasoning_content": content.partition(THINK)[2].lstrip("\n"), "content": ""}
            return message, "reasoning_content"
    in_reasoning = chat_format.has_think_tags and message.get("reasoning_content") and not message.get("content")
    return message, "reasoning_content" if in_reasoning else "content"


def merge_system_messages(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Joins all system messages into one, at the start of the conversation."""
    system = "\n\n".join(str(message["content"]) for message in messages if message["role"] == "system")
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": system}, *others]


def _split_off_reasoning(message: TemplateMessage) -> TemplateMessage:
    """Moves a leading `<think>` section from an assistant's content to `reasoning_content`.

    Templates try to do this themselves, but the tokenizer escapes the tags in a message before they see it.
    """
    if message.get("role") != "assistant":
        return message
    reasoning = _LEADING_REASONING.match(str(message.get("content")))
    if not reasoning:
        return message
    return {"reasoning_content": reasoning[1].strip()} | message | {"content": message["content"][reasoning.end() :]}


def _move_tool_calls_into_content(message: TemplateMessage) -> TemplateMessage:
    """Writes a message's tool calls as granite would have, for a template that ignores `tool_calls`."""
    if not message.get("tool_calls"):
        return message
    calls = json.dumps([call["function"] for call in message["tool_calls"]], ensure_ascii=False)
    return message | {"content": (message["content"], ControlTag(GRANITE_CALLS), calls)}


def _use_kimi_call_ids(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Replaces each tool call's id with `functions.NAME:INDEX`.

    Kimi's template prints the id in the place where the model writes the function's name.
    """
    kimi_ids: dict[str, str] = {}  # by the client's id
    num_calls = 0
    rewritten = []
    for original in messages:
        message = dict(original)
        if original.get("tool_calls"):
            message["tool_calls"] = []
            for call in original["tool_calls"]:
                kimi_id = f"functions.{call['function']['name']}:{num_calls}"
                kimi_ids[call["id"]] = kimi_id
                message["tool_calls"].append(call | {"id": kimi_id})
                num_calls += 1
        if message.get("tool_call_id") in kimi_ids:
            message["tool_call_id"] = kimi_ids[message["tool_call_id"]]
        rewritten.append(message)
    return rewritten


def _use_mistral_call_ids(message: TemplateMessage) -> TemplateMessage:
    """Mistral's templates refuse an id that isn't nine letters and digits."""

    def short_id(call_id: str) -> str:
        return call_id if re.fullmatch("[a-zA-Z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if message.get("role") == "tool":
        return message | {"tool_call_id": short_id(message.get("tool_call_id", ""))}
    calls = [call | {"id": short_id(call.get("id", ""))} for call in message.get("tool_calls") or ()]
    return message | {"tool_calls": calls} if calls else message


def _join_user_messages(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Agents send several in a row, and Mistral's templates need the roles to alternate."""
    joined: list[TemplateMessage] = []
    for message in messages:
        if joined and message.get("role") == joined[-1].get("role") == "user":
            joined[-1] = message | {"content": f"{joined[-1]['content']}\n\n{message['content']}"}
        else:
            joined.append(message)
    return joined


def _with_arguments_as_text(message: TemplateMessage) -> TemplateMessage:
    calls = []
    for call in message.get("tool_calls") or ():
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def _deepseek_tools_message(tools: list[dict[str, Any]]) -> TemplateMessage:
    """The template gathers every system message at the prompt's start. The headings are those of the model's card."""
    text = "## Tools\nYou have access to the following tools:\n"
    for function in (tool["function"] for tool in tools):
        parameters = json.dumps(function["parameters"], ensure_ascii=False)
        text += f"\n### {function['name']}\nDescription: {function['description']}\n\nParameters: {parameters}\n"
    section, end_section, call, separator, end_call = map(ControlTag, DEEPSEEK_TAGS)
    example = (section, call, "tool_call_name", separator, "tool_call_arguments", end_call, end_section)
    return {
        "role": "system",
        "content": (text, "\nCall tools in exactly this form, with arguments in JSON:\n", *example),
    }


def _interleave_calls_and_results(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Gives each tool call a message of its own, directly before its result.

    gpt-oss's template shows only a message's first call, and gives a result to the latest call. Llama's takes one.
    """
    ordered: list[TemplateMessage] = []
    unanswered: list[TemplateMessage] = []  # one message for each call that has had no result yet
    for message in messages:
        if message["role"] == "tool" and unanswered:
            call_ids = [each["tool_calls"][0]["id"] for each in unanswered]
            call_id = message.get("tool_call_id")
            index = call_ids.index(call_id) if call_id in call_ids else 0
            ordered += [unanswered.pop(index), message]
            continue
        ordered += unanswered
        unanswered = []
        if message.get("tool_calls"):
            unanswered = _one_message_per_call(message)
        else:
            ordered.append(message)
    return ordered + unanswered


def _one_message_per_call(message: TemplateMessage) -> list[TemplateMessage]:
    """The original's reasoning and content both become the `thinking` of the first new message."""
    thinking = "\n\n".join(filter(None, (message.get("reasoning_content"), message["content"])))
    return [
        {"role": "assistant", "content": "", "thinking": thinking if index == 0 else "", "tool_calls": [call]}
        for index, call in enumerate(message["tool_calls"])
    ]


def _stringify_defaults(node: Any) -> Any:
    """Turns the `default` of each `enum` or `oneOf` into text, because gpt-oss's template appends it to a string."""
    if isinstance(node, list):
        return [_stringify_defaults(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _stringify_defaults(value) for key, value in node.items()}
    has_alternatives = isinstance(node.get("enum", node.get("oneOf")), list)
    if has_alternatives and not isinstance(node.get("default", ""), str):
        node["default"] = json.dumps(node["default"])
    return node
