"""Logs: one JSON object a line, on standard error. They hold ids and counts, never text or keys."""

import json
import os
from datetime import UTC, datetime
from typing import Any


def log(event: str, level: str = "info", /, **fields: Any) -> None:
    record = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "level": level, "event": event}
    line = json.dumps(record | {key: value for key, value in fields.items() if value is not None})
    os.write(2, f"{line}\n".encode())  # Serve diverts sys.stderr into its own files
