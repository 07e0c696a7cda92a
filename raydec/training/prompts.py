"""Reads the prompts to train on, as conversations that want an answer."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from raydec.core.errors import SetupError
from raydec.text.prompt_files import FIELDS, by_name, read_rows

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "developer": "system"}
_FAULTS_SHOWN = 5


class Prompt(NamedTuple):
    line: int
    messages: list[dict[str, Any]]


def _message(turn: Any) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise ValueError("a message is not an object")
    turn = by_name(turn)
    role, content = str(turn.get("role", turn.get("from"))).strip().lower(), turn.get("content", turn.get("value"))
    if (role := _ROLES.get(role, role)) not in ("system", "user", "assistant", "tool"):
        raise ValueError(f"a message's role is {role!r:.40}")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    calls = {key: turn[key] for key in ("tool_calls", "tool_call_id") if turn.get(key)}
    if not isinstance(content, str) and not (content is None and calls):
        raise ValueError("a message's content is not text")
    return {"role": role, "content": content or ""} | calls


def _messages(value: Any) -> list[dict[str, Any]]:
    """Up to the last turn that wants an answer, since the target writes its own."""
    if isinstance(value, Exception):
        raise value
    if isinstance(value, dict):
        row = by_name(value)
        if (name := next((name for name in FIELDS if row.get(name) not in (None, "", [])), None)) is None:
            raise ValueError(f"it has none of these fields, or an empty one: {', '.join(FIELDS)}")
        value = row[name]
        if name == "instruction" and isinstance(value, str) and row.get("input"):
            value = f"{value}\n\n{row['input']}"
    if isinstance(value, list) and value and isinstance(value[0], str):
        value = value[0]  # later turns follow answers that we don't have
    if isinstance(value, str):
        value = [{"role": "user", "content": value.strip()}]
    if not isinstance(value, list):
        raise ValueError("its prompt is neither text nor a list of messages")
    messages = list(map(_message, value))
    while messages and messages[-1]["role"] not in ("user", "tool"):
        messages.pop()
    if not messages or not messages[-1]["content"].strip():
        raise ValueError("it has no message from a user")
    return messages


def read_prompts(path: Path) -> list[Prompt]:
    """Without repeats, which would leak into the held-out ones."""
    prompts, faults = dict[str, Prompt](), []
    for line, value in read_rows(path):
        try:
            messages = _messages(value)
            prompts.setdefault(json.dumps(messages), Prompt(line, messages))
        except ValueError as error:
            faults.append(f"{path}, line {line}: {error}")
        if len(faults) > _FAULTS_SHOWN:
            raise SetupError("\n".join([*faults[:-1], "and more"]))
    if faults:
        raise SetupError("\n".join(faults))
    return list(prompts.values())
