"""Structured logs: one JSON object per line, on standard error. They hold ids and counts, never text or keys."""

import functools
import json
import os
from datetime import UTC, datetime
from typing import Any

_STDERR = 2  # the file descriptor is used directly, because Serve redirects sys.stderr


@functools.cache
def _log_descriptor() -> int:
    """Opens the file that RAYDEC_LOG_FILE names, or falls back to standard error.

    The variable exists because Ray keeps an actor's standard error in its own files, where `kubectl logs` can't see it.
    """
    path = os.environ.get("RAYDEC_LOG_FILE")
    if path:
        try:
            return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)
        except OSError as error:
            os.write(_STDERR, f"can't open RAYDEC_LOG_FILE, so logs go to standard error: {error}\n".encode())
    return _STDERR


def log(event: str, level: str = "info", /, **fields: Any) -> None:
    """Writes one log line, leaving out any field whose value is None."""
    record = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "level": level, "event": event}
    record |= {key: value for key, value in fields.items() if value is not None}
    os.write(_log_descriptor(), f"{json.dumps(record)}\n".encode())
