"""Brings weights into the page cache while the process is busy importing. Loading alone reads a page at a time."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from raydec.engine.startup.machine import available_memory
from raydec.engine.startup.resolved_config import ResolvedModel

_PIECE_BYTES = 128 << 10  # Linux cuts a longer request down to the device's read-ahead


def _advise(files: list[Path]) -> None:
    for path in files:
        with suppress(OSError), path.open("rb") as file:  # loading will name the fault
            for offset in range(0, path.stat().st_size, _PIECE_BYTES):
                os.posix_fadvise(file.fileno(), offset, _PIECE_BYTES, os.POSIX_FADV_WILLNEED)


def read_ahead(model: ResolvedModel) -> None:
    """Only where the files fit in memory beside their packed copy."""
    files = model.source.weight_files()
    if hasattr(os, "posix_fadvise") and 2 * sum(path.stat().st_size for path in files) < available_memory():
        threading.Thread(target=_advise, args=(files,), name="raydec-read-ahead", daemon=True).start()
