"""Lays weights out in the order that the matmul reads them.

A matrix becomes strips of 32 columns: 32 outputs, or 16 gate outputs and their 16 up outputs. A strip
is 16 / LANES panels, and a panel holds, for each input in turn, LANES columns of each half of the strip.
"""

import contextlib
import math
import mmap

import torch
from torch import Tensor
from torch.nn.functional import pad

from raydec_kernels.cpu.jit import helper, kernel
from raydec_kernels.cpu.memory import halves, words
from raydec_kernels.cpu.simd import WIDTH
from raydec_kernels.cpu.target import LANES, WIDENS_FLOAT16
from raydec_kernels.cpu.threads import parallel
from raydec_kernels.cpu.tiles import BFLOAT16, FLOAT16, FLOAT32, STRIP
from raydec_kernels.interface import Weight

PRECISIONS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32}
PANELS = WIDTH // LANES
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


@helper
def first_element(strip: int, column: int, inputs: int, precision: int) -> int:
    """Where a column's first weight is. Its later ones follow every 2 * LANES elements."""
    half, panel, lane = column // WIDTH, column % WIDTH // LANES, column % LANES
    within = 2 * lane + half if precision == BFLOAT16 else half * LANES + lane
    return (strip * PANELS + panel) * inputs * 2 * LANES + within


@parallel
def _pack_strip(
    task: int, first: int, second: int, out: int, strips: int, outputs: int, inputs: int, precision: int
) -> None:
    matrix, strip = divmod(task, strips)
    for column in range(STRIP):
        half, place = divmod(column, WIDTH)
        output = strip * WIDTH + place if second else strip * STRIP + column
        if output >= outputs:
            continue
        source = second if second and half else first
        read = (matrix * outputs + output) * inputs
        write = first_element(task, column, inputs, precision)
        if precision == FLOAT32:
            for index in range(inputs):
                words(out)[write + index * 2 * LANES] = words(source)[read + index]
        else:
            for index in range(inputs):
                halves(out)[write + index * 2 * LANES] = halves(source)[read + index]


@kernel
def _pack(
    pool: int, first: int, second: int, out: int, count: int, strips: int, outputs: int, inputs: int, precision: int
) -> None:
    _pack_strip(pool, count * strips, (first, second, out, strips, outputs, inputs, precision))


def pack(pool: int, arena: Arena, matrix: Tensor, up: Tensor | None, bias: Tensor | None) -> Weight:
    """The result's data is [matrices, strips, inputs * STRIP], and its bias [strips, STRIP]."""
    if up is not None and up.shape != matrix.shape:
        raise ValueError(f"gate and up differ in shape: {list(matrix.shape)} and {list(up.shape)}")
    dtype = matrix.dtype if up is None else torch.promote_types(matrix.dtype, up.dtype)
    if dtype not in PRECISIONS or (dtype == torch.float16 and not WIDENS_FLOAT16):
        dtype = torch.float32
    first = matrix.to(dtype).contiguous()
    second = None if up is None else up.to(dtype).contiguous()
    *stack, outputs, inputs = matrix.shape
    columns = STRIP if up is None else WIDTH
    count, strips = math.prod(stack), -(-outputs // columns)
    data = arena.zeros((count, strips, inputs * STRIP), dtype)
    second_address = 0 if second is None else second.data_ptr()
    _pack(pool, first.data_ptr(), second_address, data.data_ptr(), count, strips, outputs, inputs, PRECISIONS[dtype])
    if bias is not None:
        padded = pad(bias.float().view(-1, outputs), (0, -outputs % columns))
        bias = padded.view(-1, strips, columns).transpose(0, 1).reshape(strips, STRIP).clone()
    return Weight(data, outputs, inputs, up is not None, bias)
