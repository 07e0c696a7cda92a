"""A tensor that another process on this host can read without a copy."""

import mmap
import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import IO

import torch
from torch import Tensor

Opener = Callable[[], Tensor]  # it can be pickled, and is good for one call


def _map(path: str, width: int, dtype: torch.dtype) -> Tensor:
    with open(path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype).view(-1, width)


def _memory_file() -> tuple[IO[bytes], str]:
    """Not in /dev/shm, which a container may keep at 64 MB. On Linux it goes when its last process does."""
    if not hasattr(os, "memfd_create"):
        file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        return file, file.name
    descriptor = os.memfd_create("raydec-states")
    return os.fdopen(descriptor, "r+b"), f"/proc/{os.getpid()}/fd/{descriptor}"


class SharedTable:
    def __init__(self, height: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        if device.type == "cuda":
            self.rows = torch.zeros(height, width, dtype=dtype, device=device)
        else:
            self._file, path = _memory_file()
            self._file.truncate(height * width * dtype.itemsize)
            self._open = partial(_map, path, width, dtype)
            self.rows = self._open()

    def opener(self) -> Opener:
        if not self.rows.is_cuda:
            return self._open
        from torch.multiprocessing.reductions import reduce_tensor

        rebuild, arguments = reduce_tensor(self.rows)
        return partial(rebuild, *arguments)
