"""Lays weights out in the order that the matmul reads them.

A matrix becomes strips of 32 columns: 32 outputs, or 16 gate outputs and their 16 up outputs. A strip of floats
is 16 / LANES panels, and a panel holds, for each input in turn, LANES columns of each half of the strip.
A quantised strip holds its columns' factors, and then each group's scales, zeros and codes.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from raydec_kernels.cpu import quantized_tiles
from raydec_kernels.cpu.arena import Arena
from raydec_kernels.cpu.isa import LANES, WIDENS_FLOAT16
from raydec_kernels.cpu.jit import helper, kernel
from raydec_kernels.cpu.memory import halves, words
from raydec_kernels.cpu.simd import WIDTH
from raydec_kernels.cpu.threads import parallel
from raydec_kernels.cpu.tiles import BFLOAT16, FLOAT16, FLOAT32, PANELS, STRIP
from raydec_kernels.interface import Clamp, PackedWeight, WeightMatrix
from raydec_kernels.quantized import Quantized, form_of

_PRECISIONS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32}


@dataclass(frozen=True, slots=True)
class CpuWeightData:
    quantized: bool
    header: int  # the address of the words that matmul.py names
    strips: Tensor  # uint8 [pieces, strips, bytes]
    precision: int
    owned: tuple[Tensor | None, ...]


@helper
def first_element(strip: int, column: int, inputs: int, precision: int) -> int:
    """Where a column's first weight is. Its later ones follow every 2 * LANES elements."""
    half, panel, lane = column // WIDTH, column % WIDTH // LANES, column % LANES
    within = 2 * lane + half if precision == BFLOAT16 else half * LANES + lane
    return (strip * PANELS + panel) * inputs * 2 * LANES + within


@parallel
def _pack_strip(strip: int, first: int, second: int, out: int, outputs: int, inputs: int, precision: int) -> None:
    for column in range(STRIP):
        half, place = divmod(column, WIDTH)
        output = strip * WIDTH + place if second else strip * STRIP + column
        if output >= outputs:
            continue
        source = second if second and half else first
        read, write = output * inputs, first_element(strip, column, inputs, precision)
        if precision == FLOAT32:
            for index in range(inputs):
                words(out)[write + index * 2 * LANES] = words(source)[read + index]
        else:
            for index in range(inputs):
                halves(out)[write + index * 2 * LANES] = halves(source)[read + index]


@kernel
def _pack(pool: int, first: int, second: int, out: int, strips: int, outputs: int, inputs: int, precision: int) -> None:
    _pack_strip(pool, strips, (first, second, out, outputs, inputs, precision))


def _by_strip(pair: list[Tensor]) -> Tensor:
    """A matrix [outputs, N], or a gate and an up one, as [strips, N, STRIP]."""
    columns = STRIP // len(pair)
    padded = [pad(matrix, (0, 0, 0, -len(matrix) % columns)).view(-1, columns, matrix.shape[1]) for matrix in pair]
    return torch.cat(padded, dim=1).transpose(1, 2)


def _fill_quantized(out: Tensor, pair: list[Quantized], precision: int) -> None:
    codec, groups = quantized_tiles.CODECS[precision], pair[0].scales.shape[1]

    def laid_out(tensors: list[Any], unit: int) -> Tensor:
        integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[unit]
        strips = _by_strip([tensor.contiguous().flatten().view(integers).view(len(tensor), -1) for tensor in tensors])
        return strips.contiguous().view(torch.uint8).flatten(1)

    out[:, : 4 * STRIP] = laid_out([matrix.factors / codec.excess for matrix in pair], 4)
    sections = [laid_out([matrix.scales for matrix in pair], pair[0].scales.itemsize)]
    if pair[0].zeros is not None:
        sections.append(laid_out([matrix.zeros for matrix in pair], 1))
    sections.append(laid_out([matrix.codes for matrix in pair], codec.word_bytes) ^ codec.flipped_bits)
    out[:, 4 * STRIP :] = torch.cat([section.view(len(out), groups, -1) for section in sections], dim=2).flatten(1)


def _pair(piece: WeightMatrix) -> list[Any]:
    return [piece.matrix] if piece.up is None else [piece.matrix, piece.up]


def pack(pool: int, arena: Arena, pieces: Iterable[WeightMatrix], count: int, clamp: Clamp | None) -> PackedWeight:
    pieces = iter(pieces)
    first = next(pieces)
    sample, gated = first.matrix, first.up is not None
    outputs, inputs = sample.shape
    strips = -(-outputs // (WIDTH if gated else STRIP))
    if isinstance(sample, Quantized):
        precision, groups = quantized_tiles.precision_of(sample), sample.scales.shape[1]
        strip_bytes = STRIP * sample.nbytes // outputs
        layout = [groups, inputs // groups, quantized_tiles.SCALE_TYPES.index(sample.scales.dtype)]
    else:
        dtype = torch.promote_types(sample.dtype, _pair(first)[-1].dtype)
        if dtype not in _PRECISIONS or (dtype == torch.float16 and not WIDENS_FLOAT16):
            dtype = torch.float32
        precision, strip_bytes, layout = _PRECISIONS[dtype], STRIP * inputs * dtype.itemsize, [0, 0, 0]
    data = arena.zeros((count, strips, strip_bytes), torch.uint8)
    biases = None if first.bias is None else torch.zeros(count, strips, STRIP)
    for index, piece in zip(range(count), itertools.chain([first], pieces), strict=True):
        pair = _pair(piece)
        if any((matrix.shape, form_of(matrix)) != (sample.shape, form_of(sample)) for matrix in pair):
            raise ValueError("matrices that are packed together differ in shape or in format")
        if isinstance(sample, Quantized):
            _fill_quantized(data[index], pair, precision)
        else:
            pair = [matrix.to(dtype).contiguous() for matrix in pair]
            second = pair[1].data_ptr() if gated else 0
            _pack(pool, pair[0].data_ptr(), second, data[index].data_ptr(), strips, outputs, inputs, precision)
        if biases is not None and piece.bias is not None:
            biases[index] = _by_strip(list(piece.bias.float().view(-1, outputs, 1)))[:, 0]
    limits = None if clamp is None else torch.tensor(clamp, dtype=torch.float32)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (data, biases, limits)]
    header = torch.tensor([*addresses, count, outputs, inputs, strips, strip_bytes, gated, precision, *layout])
    packed = CpuWeightData(isinstance(sample, Quantized), header.data_ptr(), data, precision, (header, biases, limits))
    return PackedWeight(packed, count, outputs, inputs, data.nbytes)
