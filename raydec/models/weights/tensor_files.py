"""Reads slices of tensors from safetensors files.

No file stays mapped, so a rank's memory holds only the slices that it asks for. Several threads may read at once.
"""

import json
import math
import mmap
import os
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raydec.core.errors import SetupError, StorageError

# The safetensors types that we read.
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_HEADER_LENGTH_BYTES = 8  # a file starts with the length of its JSON header, and the tensors' data follow that header
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_WINDOW_BYTES = 8 << 20  # a slice is read through windows of about this much of its file


class TensorEntry(NamedTuple):
    """Where a tensor is, as its file's header gives it."""

    path: Path
    offset: int  # in bytes, from the start of the file
    shape: tuple[int, ...]
    type: str  # safetensors' name for it, such as "BF16"


def _entry_of(path: Path, info: dict[str, Any], data_start: int, file_size: int) -> TensorEntry:
    start, end = (data_start + offset for offset in info["data_offsets"])
    entry = TensorEntry(path, start, tuple(info["shape"]), info["dtype"])
    if not data_start <= start <= end <= file_size:
        raise ValueError("a tensor lies outside it")
    if entry.type in DTYPES and end - start != math.prod(entry.shape) * DTYPES[entry.type].itemsize:
        raise ValueError("a tensor's size doesn't fit its shape")
    return entry


def _read_header(path: Path, descriptor: int) -> dict[str, TensorEntry]:
    file_size = os.fstat(descriptor).st_size
    header_bytes = int.from_bytes(os.pread(descriptor, _HEADER_LENGTH_BYTES, 0), "little")
    if header_bytes > min(file_size, _MAX_HEADER_BYTES):
        raise ValueError("it doesn't start with the length of a header")
    header = json.loads(os.pread(descriptor, header_bytes, _HEADER_LENGTH_BYTES))
    header.pop("__metadata__", None)
    data_start = _HEADER_LENGTH_BYTES + header_bytes
    return {name: _entry_of(path, info, data_start, file_size) for name, info in header.items()}


def _close_all(descriptors: dict[Path, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)


class TensorFiles:
    """The tensors in all of a checkpoint's files. Creating it opens each once, and reads only its header."""

    def __init__(self, files: list[Path]) -> None:
        self.entries: dict[str, TensorEntry] = {}
        self._descriptors: dict[Path, int] = {}
        weakref.finalize(self, _close_all, self._descriptors)
        for path in files:
            try:
                self._descriptors[path] = os.open(path, os.O_RDONLY)
                self.entries |= _read_header(path, self._descriptors[path])
            except OSError as error:
                raise StorageError(f"can't read {path}: {error.strerror}") from error
            except (ValueError, LookupError, TypeError, AttributeError) as error:  # the header may be any JSON
                raise SetupError(f"{path} is cut off or is not a safetensors file: {error}") from error

    def read(self, name: str, index: int | None, rows: range, columns: range | None = None) -> Tensor:
        """Reads `tensor[rows, columns]`, or `tensor[index, rows, columns]` from a stack, as a 2-D tensor on the CPU.

        All axes after the rows count as one, so a vector is a single column. By default all columns are read.
        """
        entry = self.entries[name]
        shape = entry.shape if index is None else entry.shape[1:]
        num_rows = shape[0] if shape else 1
        num_columns = math.prod(shape[1:])
        columns = columns or range(num_columns)
        dtype = DTYPES[entry.type]
        row_bytes = num_columns * dtype.itemsize
        matrix_start = entry.offset + (index or 0) * num_rows * row_bytes

        result = torch.empty(len(rows), len(columns), dtype=dtype)
        result_bytes = result.view(torch.uint8).numpy().reshape(len(rows), len(columns), dtype.itemsize)
        is_contiguous = rows.step == 1 and len(columns) == num_columns
        rows_per_read = max(_WINDOW_BYTES // (row_bytes * rows.step), 1)
        descriptor = self._descriptors[entry.path]
        if matrix_start + (rows[-1] + 1) * row_bytes > os.fstat(descriptor).st_size:
            raise SetupError(f"{entry.path} was cut off while it was being read")
        for first in range(0, len(rows), rows_per_read):
            chunk = rows[first : first + rows_per_read]
            start = matrix_start + chunk[0] * row_bytes
            destination = result_bytes[first : first + rows_per_read]
            if not is_contiguous:
                _copy_columns(
                    descriptor, start, (chunk[-1] + 1 - chunk[0], num_columns), rows.step, columns, destination
                )
            elif os.preadv(descriptor, [destination.reshape(-1).data], start) != destination.nbytes:
                raise SetupError(f"{entry.path} was cut off while it was being read")
        return result


def _copy_columns(
    descriptor: int, start: int, shape: tuple[int, int], row_step: int, columns: range, destination: np.ndarray
) -> None:
    """Copies part of the matrix at byte `start` of a file. It maps the matrix, so that the rest is never copied."""
    padding = start % mmap.ALLOCATIONGRANULARITY
    element_bytes = destination.shape[2]
    length = padding + math.prod(shape) * element_bytes
    with mmap.mmap(descriptor, length, offset=start - padding, access=mmap.ACCESS_READ) as window:
        matrix = np.ndarray((*shape, element_bytes), np.uint8, window, padding)
        destination[:] = matrix[::row_step, columns.start : columns.stop : columns.step]
        del matrix  # a mapping can't be closed while an array refers to it
