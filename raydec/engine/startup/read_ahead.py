"""Prefetches weight files into the operating system's file cache, while the process is still importing modules.

Without this, loading would wait for the disk one slice at a time.
"""

import os
import threading
from contextlib import suppress
from pathlib import Path

from raydec.engine.startup.machine import available_memory
from raydec.engine.startup.resolved_config import ResolvedModel

_CHUNK_BYTES = 128 << 10  # Linux cuts a longer prefetch down to the device's read-ahead size


def _prefetch(files: list[Path]) -> None:
    for path in files:
        with suppress(OSError), path.open("rb") as file:  # the loader reports a file that can't be read
            for offset in range(0, path.stat().st_size, _CHUNK_BYTES):
                os.posix_fadvise(file.fileno(), offset, _CHUNK_BYTES, os.POSIX_FADV_WILLNEED)


def read_ahead(model: ResolvedModel) -> None:
    """Starts prefetching in the background, if memory holds the files and, on a CPU, the weights packed from them."""
    files = model.source.weight_files()
    if not hasattr(os, "posix_fadvise") or model.source.has_packed_shards():
        return
    file_bytes = sum(path.stat().st_size for path in files)
    num_copies = 1 if model.cache_config.on_gpu else 2
    if num_copies * file_bytes < available_memory():
        threading.Thread(target=_prefetch, args=(files,), name="raydec-read-ahead", daemon=True).start()
