"""Splits a file of prompts into rows, whether it is JSONL, JSON, CSV or plain lines."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raydec.text.files import MAX_FILE_BYTES, read_text

TEXT_FIELDS = ("prompt", "question", "turns", "instruction", "text")
FIELDS = ("messages", "conversations", "conversation", *TEXT_FIELDS)
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have a mark inside
Row = tuple[int, Any]  # a line number, and a value or the ValueError in reading it


def by_name(row: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in row.items()}


def _json_rows(text: str) -> Iterator[Row]:
    """Values one after another, on one line each or on several. A lone array holds rows, unless it is a chat."""
    decoder, at, line, counted, in_array = json.JSONDecoder(), 0, 1, 0, False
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
                yield line, ValueError(f"not valid JSON ({getattr(error, 'msg', 'nested too deeply')})")
                if in_array:
                    return
                at = text.find("\n", at) + 1 or len(text)
                continue
            lists = [v for v in value.values() if isinstance(v, list)] if isinstance(value, dict) else []
            wrapper = len(lists) == 1 and not in_array and not by_name(value).keys() & {*FIELDS}  # {"data": [...]}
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
        if {*header} & {*TEXT_FIELDS}:
            break
    else:
        yield first, ValueError(f"its first row must name a column: {', '.join(TEXT_FIELDS)}")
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
            yield line, dict(zip(header, map(str.strip, cells), strict=False))


def read_rows(path: Path) -> Iterator[Row]:
    text, suffix = read_text(path), path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)*\{\s*"|\s*\[\s*"', text):
        return _json_rows(text)
    if suffix in (".csv", ".tsv"):
        return _csv_rows(text)
    return ((line, row.strip()) for line, row in enumerate(text.split("\n"), 1) if row.strip())
