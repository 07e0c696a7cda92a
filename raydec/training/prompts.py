"""Reads prompts from JSONL, JSON, CSV or plain lines."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from raydec.core.errors import SetupError
from raydec.text.files import MAX_FILE_BYTES, read_text

_TEXT_FIELDS = ("prompt", "question", "turns", "instruction", "text")
_CHAT_FIELDS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "developer": "system"}
_FIELDS = _CHAT_FIELDS + _TEXT_FIELDS
_FAULTS_SHOWN = 5
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have a mark inside


class Prompt(NamedTuple):
    line: int
    messages: list[dict[str, Any]]


Row = tuple[int, Any]  # a line number, and a value or the error in reading it


def _by_name(row: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in row.items()}


def _message(turn: Any) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise ValueError("a message is not an object")
    turn = _by_name(turn)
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
        row = _by_name(value)
        if (name := next((name for name in _FIELDS if row.get(name) not in (None, "", [])), None)) is None:
            raise ValueError(f"it has none of these fields, or an empty one: {', '.join(_FIELDS)}")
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


def _json_rows(text: str) -> Iterator[Row]:
    """Values one after another, on one line each or on several. A lone array holds rows, unless it is a chat."""
    decoder, at, line, counted, in_array = json.JSONDecoder(strict=False), 0, 1, 0, False
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if text[at] == "," or (in_array and text[at] == "]"):
            at, in_array = at + 1, in_array and text[at] == ","
        elif text[at] == "[" and not in_array and not re.match(r'\[\s*\{\s*"(role|from|content)"', text[at : at + 200]):
            at, in_array = at + 1, True
        else:
            try:
                value, at = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                yield line, ValueError(f"it is not valid JSON ({getattr(error, 'msg', 'nested too deeply')})")
                if in_array:
                    return
                at = text.find("\n", at) + 1 or len(text)
                continue
            lists = [v for v in value.values() if isinstance(v, list)] if isinstance(value, dict) else []
            wrapper = len(lists) == 1 and not in_array and not _by_name(value).keys() & {*_FIELDS}  # {"data": [...]}
            yield from ((line, row) for row in (lists[0] if wrapper and not text[at:].strip() else [value]))
    if in_array:
        yield line, ValueError("the file ends inside an array")


def _csv_rows(text: str) -> Iterator[Row]:
    skipped = len(re.match(r"(\s*\n)?(sep=.\n)?(\s*\n)?", text)[0])  # type: ignore[index]
    body, first = text[skipped:], 1 + text.count("\n", 0, skipped)
    csv.field_size_limit(MAX_FILE_BYTES)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            header = [name.strip().lower() for name in next(reader, [])]
        except csv.Error:
            continue
        if {*header} & {*_TEXT_FIELDS}:
            break
    else:
        yield first, ValueError(f"its first row must name a column: {', '.join(_TEXT_FIELDS)}")
        return
    while True:
        line = first + reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield line, ValueError(f"its quotes don't match ({error})")
            continue
        if any(map(str.strip, cells[len(header) :])):
            yield (
                line,
                ValueError(f"it has {len(cells)} cells under {len(header)} headings; quote text with a {delimiter}"),
            )
        elif any(map(str.strip, cells)):
            yield line, dict(zip(header, cells, strict=False))


def _rows(path: Path, text: str) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)*\{\s*"|\s*\[\s*"', text):
        return _json_rows(text)
    if suffix in (".csv", ".tsv"):
        return _csv_rows(text)
    return ((line, row) for line, row in enumerate(text.split("\n"), 1) if row.strip())


def read_prompts(path: Path) -> list[Prompt]:
    """Without repeats, which would leak into the held-out ones."""
    prompts, faults = dict[str, Prompt](), []
    for line, value in _rows(path, read_text(path)):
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
