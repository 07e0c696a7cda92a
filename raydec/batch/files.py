"""Reads a batch's input file, and keeps its output file, which is also the record of what has been done."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from raydec.core.errors import SetupError
from raydec.text.prompt_files import read_rows

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_ID_PREFIX = "batch_req_"
_LINE_START = f'{{"id": "{_ID_PREFIX}'.encode()


@dataclass(frozen=True)
class BatchRow:
    id: str  # a digest of the row, so that an answer is reused only for the very same request
    problem: str | None  # why it can't be sent
    custom_id: Any = None
    url: Any = None
    body: Any = None


def _problem(row: Any, custom_ids: set[str | int]) -> str | None:
    if isinstance(row, ValueError):
        return str(row)
    if not isinstance(row, dict) or not isinstance(row.get("body"), dict):
        return "a row must be a JSON object with a custom_id, a url and a body"
    if not isinstance(row.get("custom_id"), str | int):
        return "it has no custom_id"
    if row["custom_id"] in custom_ids:
        return "an earlier row has the same custom_id"
    custom_ids.add(row["custom_id"])
    row["url"] = str(row.get("url")).strip()
    if str(row.get("method") or "POST").strip().upper() != "POST" or row["url"] not in ROUTES:
        return f"it must POST to one of {', '.join(ROUTES)}"
    return None


def read_batch(path: Path) -> list[BatchRow]:
    """A bad row comes back with its problem. Raises SetupError only if no row is good."""
    rows: list[BatchRow] = []
    custom_ids: set[str | int] = set()
    for line, row in read_rows(path):
        problem = _problem(row, custom_ids)
        fields = {key: row.get(key) for key in ("custom_id", "url", "body")} if isinstance(row, dict) else {}
        digest = hashlib.sha256(json.dumps([fields, problem and len(rows)], sort_keys=True).encode()).hexdigest()
        rows.append(BatchRow(_ID_PREFIX + digest[:24], problem and f"line {line}: {problem}", **fields))
    if all(row.problem for row in rows):
        raise SetupError(f"{path} has no request to send" + (f"; {rows[0].problem}" if rows else ""))
    return rows


def _succeeded(result: dict[str, Any]) -> bool:
    return bool(result["response"] and result["response"]["status_code"] == 200)


class BatchOutput:
    """Appends one line for each row as it ends."""

    def __init__(self, file: IO[bytes], answered: set[str]) -> None:
        self.answered = answered  # the ids of the rows that have succeeded, in this run or an earlier one
        self.num_failed = 0
        self._file = file

    def write(self, row: BatchRow, response: dict[str, Any] | None, error: dict[str, Any] | None = None) -> None:
        result = {"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}
        unwritten = memoryview(f"{json.dumps(result)}\n".encode())
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError as failure:
            raise SetupError(f"can't write the output: {failure.strerror}; the same command goes on") from failure
        if _succeeded(result):
            self.answered.add(row.id)
        else:
            self.num_failed += 1


def _answers_in(path: Path, content: bytes, ids: set[str]) -> dict[str, bytes]:
    """Returns the lines of the rows that succeeded, by id. Raises SetupError rather than drop anything else's."""
    answers = {}
    lines = content.splitlines()
    for number, line in enumerate(lines, 1):
        try:
            result = json.loads(line)
            if _succeeded(result):
                answers[result["id"]] = line + b"\n"
        except (ValueError, KeyError, TypeError):
            was_cut_short = number == len(lines) and _LINE_START.startswith(line[: len(_LINE_START)])
            if line.strip() and not was_cut_short:
                raise SetupError(f"{path}, line {number}: not a batch's output; name another file") from None
    if answers.keys() - ids:
        raise SetupError(f"{path} has answers to requests that the input doesn't have; name another file")
    return answers


def _open_locked(path: Path) -> IO[bytes]:
    file = path.open("a+b", buffering=0)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise SetupError(f"another batch is writing {path}") from None
    return file


@contextmanager
def open_output(path: Path, rows: list[BatchRow]) -> Iterator[BatchOutput]:
    """Keeps an earlier run's answers. Its failures are removed, so that those rows are tried again."""
    path = path.expanduser().resolve()
    if path.exists() and not path.is_file():
        raise SetupError(f"the output must be a file, and {path} is not")
    with _open_locked(path) as earlier:
        answers = _answers_in(path, path.read_bytes(), {row.id for row in rows})
        temporary = path.with_name(f"{path.name}.partial")
        with _open_locked(temporary) as file:
            file.truncate(0)
            os.chmod(temporary, os.fstat(earlier.fileno()).st_mode)
            temporary.write_bytes(b"".join(answers.values()))
            os.fsync(file.fileno())
            temporary.replace(path)
            yield BatchOutput(file, set(answers))
