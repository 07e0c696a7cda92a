"""Reads slices of tensors from safetensors files, and nothing else of them: no file is mapped."""

import json
import math
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from raydec.core.errors import SetupError

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
}
_BUFFER_BYTES = 8 << 20


class Entry(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]
    type: str


def _entries(path: Path) -> dict[str, Entry]:
    try:
        with safe_open(path, "np"), path.open("rb") as file:  # the library checks the header against the file
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{path} is cut off or is not a safetensors file: {error}") from error
    header.pop("__metadata__", None)
    return {
        name: Entry(path, 8 + size + e["data_offsets"][0], tuple(e["shape"]), e["dtype"]) for name, e in header.items()
    }


def _slice(span: range) -> slice:
    return slice(span.start, span.stop, span.step)


class TensorFiles:
    def __init__(self, files: list[Path]) -> None:
        self.entries = {name: entry for path in files for name, entry in _entries(path).items()}

    def read(self, name: str, index: int | None, rows: range, columns: range | None = None) -> Tensor:
        """[rows, columns] of a tensor, or of its `index`th. Axes after the rows count as one."""
        path, offset, shape, kind = self.entries[name]
        height, *rest = (shape if index is None else shape[1:]) or (1,)
        dtype, width = DTYPES[kind], math.prod(rest)
        columns, row_bytes = columns or range(width), width * dtype.itemsize
        out = torch.empty(len(rows), len(columns), dtype=dtype)
        whole_rows = rows.step == 1 and len(columns) == width
        at_once = len(rows) if whole_rows else max(_BUFFER_BYTES // (row_bytes * rows.step), 1)
        with path.open("rb") as file:
            for first in range(0, len(rows), at_once):
                some = rows[first : first + at_once]
                buffer = out if whole_rows else torch.empty(some[-1] + 1 - some[0], width, dtype=dtype)
                file.seek(offset + ((index or 0) * height + some[0]) * row_bytes)
                if file.readinto(buffer.flatten().view(torch.uint8).numpy().data) != buffer.nbytes:
                    raise SetupError(f"{path} was cut off while it was being read")
                if not whole_rows:
                    out[first : first + at_once] = buffer[:: rows.step, _slice(columns)]
        return out
