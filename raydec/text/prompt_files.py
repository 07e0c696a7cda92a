"""Splits a file of prompts into rows, whether it is JSONL, JSON, CSV or plain lines.

A row that can't be parsed is yielded as a ValueError instead of being raised, so that a caller can report several.
"""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raydec.text.files import MAX_FILE_BYTES, read_text

# The names under which common datasets keep a prompt. `TEXT_FIELDS` hold text, and the rest may hold messages.
TEXT_FIELDS = ("prompt", "question", "turns", "instruction", "text")
PROMPT_FIELDS = ("messages", "conversations", "conversation", *TEXT_FIELDS)

Row = tuple[int, Any]  # the line that the row starts on, counted from 1, and its value or a ValueError

_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"|\s*\[\s*"')
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # concatenated files may have byte-order marks between their values
_MESSAGE_LIST_START = re.compile(r'\[\s*\{\s*"(role|from|content)"')
_MESSAGE_LIST_LOOKAHEAD_CHARS = 200  # how far past a "[" to look for the key of a chat message
_MAX_CSV_HEADER_LINE = 100
_CSV_DELIMITERS = ",;\t|"


def normalize_keys(row: dict[Any, Any]) -> dict[str, Any]:
    """The row with its keys stripped and in lower case."""
    return {str(key).strip().lower(): value for key, value in row.items()}


def _wrapped_rows(value: Any) -> list[Any] | None:
    """The list in an object such as {"data": [...]}, which has exactly one list and no prompt field of its own."""
    if not isinstance(value, dict) or normalize_keys(value).keys() & set(PROMPT_FIELDS):
        return None
    lists = [each for each in value.values() if isinstance(each, list)]
    return lists[0] if len(lists) == 1 else None


def _starts_message_list(text: str, position: int) -> bool:
    return bool(_MESSAGE_LIST_START.match(text, position, position + _MESSAGE_LIST_LOOKAHEAD_CHARS))


def _json_rows(text: str) -> Iterator[Row]:
    """Yields consecutive JSON values, each of which may span lines.

    A top-level array is a list of rows, unless it is a list of chat messages, which is one row. An object that ends
    the file may wrap the list of rows. After invalid JSON, parsing resumes on the next line, unless it was in an array.
    """
    decoder = json.JSONDecoder()
    position = 0
    line = 1
    lines_counted_to = 0
    in_array = False
    while next_character := _NOT_SPACE.search(text, position):
        position = next_character.start()
        line += text.count("\n", lines_counted_to, position)
        lines_counted_to = position
        if text[position] == ",":
            position += 1
        elif text[position] == "]" and in_array:
            in_array = False
            position += 1
        elif text[position] == "[" and not in_array and not _starts_message_list(text, position):
            in_array = True
            position += 1
        else:
            try:
                value, position = decoder.raw_decode(text, position)
            except (ValueError, RecursionError) as error:
                yield line, ValueError(f"not valid JSON ({getattr(error, 'msg', 'nested too deeply')})")
                line_end = text.find("\n", position)
                if in_array or line_end < 0:
                    return
                position = line_end + 1
                continue
            rows = None if in_array else _wrapped_rows(value)
            if rows is None or text[position:].strip():
                rows = [value]
            for row in rows:
                yield line, row
    if in_array:
        yield line, ValueError("the file ends inside an array")


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    """Returns the index of the first line that names a prompt column, and the delimiter that reveals it."""
    for (index, line), delimiter in itertools.product(enumerate(lines), _CSV_DELIMITERS):
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if {name.strip().lower() for name in names} & set(TEXT_FIELDS):
            return index, delimiter
    return None


def _csv_rows(text: str) -> Iterator[Row]:
    """Yields each non-empty record as a dict. Whatever is above the header, such as a title, is skipped."""
    csv.field_size_limit(MAX_FILE_BYTES)
    lines = text.split("\n", _MAX_CSV_HEADER_LINE)
    found = _find_header(lines[:_MAX_CSV_HEADER_LINE])
    if not found:
        yield 1, ValueError(f"one of its first rows must name a column: {', '.join(TEXT_FIELDS)}")
        return
    header_index, delimiter = found
    header_line = header_index + 1
    body = io.StringIO("\n".join(lines[header_index:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = [name.strip().lower() for name in next(reader)]
    except csv.Error as error:
        yield header_line, ValueError(f"its quotes don't match ({error})")
        return
    while True:
        line = header_line + reader.line_num
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            yield line, ValueError(f"its quotes don't match ({error})")
            continue
        if any(cells[len(header) :]):
            problem = f"it has {len(cells)} cells under {len(header)} headings; quote text with a {delimiter}"
            yield line, ValueError(problem)
        elif any(cells):
            yield line, dict(zip(header, cells, strict=False))


def read_rows(path: Path) -> Iterator[Row]:
    """Yields a file's rows. JSON is recognised by suffix or content, and CSV by suffix. Else each line is a row."""
    text = read_text(path)
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        return _json_rows(text)
    if suffix in (".csv", ".tsv"):
        return _csv_rows(text)
    return ((line, row.strip()) for line, row in enumerate(text.split("\n"), 1) if row.strip())
