"""Memory for weights and caches."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_REGION_BYTES = 256 << 20


class Arena:
    """Zeroed memory on huge pages, which spare a stream of weights its TLB misses.

    Pages take no memory until they are written. A region is freed with its last tensor.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            region = mmap.mmap(-1, max(size, _REGION_BYTES), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # a hint that only Linux takes
                region.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(region, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken.view(dtype).view(shape)
