"""Reads the prompts to train on, from any of the common data set formats, as conversations that await an answer."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from raydec.core.errors import SetupError
from raydec.text.prompt_files import PROMPT_FIELDS, normalize_keys, read_rows

_ROLES = ("system", "user", "assistant", "tool")
_ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "developer": "system",
}
_MAX_ERRORS_SHOWN = 5


class Prompt(NamedTuple):
    """One conversation, with messages in OpenAI's form, and the line of the file on which it starts."""

    line: int
    messages: list[dict[str, Any]]


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _read_message(turn: Any) -> dict[str, Any]:
    """Takes OpenAI's keys, `role` and `content`, or ShareGPT's, `from` and `value`."""
    if not isinstance(turn, dict):
        raise ValueError("a message is not an object")
    turn = normalize_keys(turn)
    role = str(turn.get("role", turn.get("from"))).strip().lower()
    role = _ROLE_ALIASES.get(role, role)
    if role not in _ROLES:
        raise ValueError(f"a message's role is {role!r:.40}")
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    tool_fields = {key: turn[key] for key in ("tool_calls", "tool_call_id") if turn.get(key)}
    may_be_empty = content is None and tool_fields
    if not isinstance(content, str) and not may_be_empty:
        raise ValueError("a message's content is not text")
    return {"role": role, "content": content or ""} | tool_fields


def _prompt_field(row: dict[Any, Any]) -> Any:
    """The value of the first of `PROMPT_FIELDS` that the row has. An Alpaca `instruction` is joined to its `input`."""
    row = normalize_keys(row)
    for name in PROMPT_FIELDS:
        value = row.get(name)
        if name == "instruction" and isinstance(value, str) and value and row.get("input"):
            return f"{value}\n\n{row['input']}"
        if value not in (None, "", []):
            return value
    raise ValueError(f"it has none of these fields, or an empty one: {', '.join(PROMPT_FIELDS)}")


def _read_conversation(row: Any) -> list[dict[str, Any]]:
    """Returns the row's messages up to the last one from a user or a tool, since the target writes its own answer."""
    if isinstance(row, Exception):  # the row could not be parsed
        raise row
    prompt = _prompt_field(row) if isinstance(row, dict) else row
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str):
        prompt = prompt[0]  # a list of user turns, of which the later ones follow answers that the file lacks
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt.strip()}]
    if not isinstance(prompt, list):
        raise ValueError("its prompt is neither text nor a list of messages")
    messages = [_read_message(turn) for turn in prompt]
    while messages and messages[-1]["role"] not in ("user", "tool"):
        messages.pop()
    if not messages or not messages[-1]["content"].strip():
        raise ValueError("it has no message from a user")
    return messages


def read_prompts(path: Path) -> list[Prompt]:
    """Reads a file's prompts, or raises `SetupError` listing its first bad rows.

    Duplicates are dropped, since one copy might be trained on and another held out.
    """
    prompts: dict[str, Prompt] = {}
    errors: list[str] = []
    for line, row in read_rows(path):
        try:
            messages = _read_conversation(row)
            prompts.setdefault(json.dumps(messages), Prompt(line, messages))
        except ValueError as error:
            if len(errors) == _MAX_ERRORS_SHOWN:
                errors.append("and more")
                break
            errors.append(f"{path}, line {line}: {error}")
    if errors:
        raise SetupError("\n".join(errors))
    return list(prompts.values())
