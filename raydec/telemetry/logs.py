"""Logs: one JSON object a line, on standard error. They hold ids and counts, never text or keys."""

import functools
import json
import os
from datetime import UTC, datetime
from typing import Any


@functools.cache
def _descriptor() -> int:
    """Ray keeps an actor's standard error in its own files, so a node may name a better place in RAYDEC_LOG_FILE."""
    if path := os.environ.get("RAYDEC_LOG_FILE"):
        try:
            return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)
        except OSError as error:
            os.write(2, f"can't open RAYDEC_LOG_FILE, so logging here: {error}\n".encode())
    return 2  # Serve diverts sys.stderr


def log(event: str, level: str = "info", /, **fields: Any) -> None:
    record = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "level": level, "event": event}
    line = json.dumps(record | {key: value for key, value in fields.items() if value is not None})
    os.write(_descriptor(), f"{line}\n".encode())
