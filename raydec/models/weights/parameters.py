"""Reads the parameters that a weight map names, and packs them for the kernels."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from raydec.core.errors import SetupError
from raydec.models.layers.linear import Linear
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.on_load import on_load_format
from raydec.models.weights.tensor_slice import TensorSlice
from raydec.models.weights.weight_map import WeightMap
from raydec_kernels import Kernels, PackedWeight, WeightMatrix
from raydec_kernels.interface import SwigluClamp
from raydec_kernels.quantized import Matrix, concat_rows, dequantize, format_of

T = TypeVar("T")

_READER_THREADS = 4
_MAX_READS_AHEAD = 16  # experts in memory that have yet to be packed


def _read_in_threads(read: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """Yields `read(item)` for each item, in order, while other threads read the next few."""
    with ThreadPoolExecutor(_READER_THREADS) as pool:
        pending: deque[Future[T]] = deque()
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) > _MAX_READS_AHEAD:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


class ParameterLoader:
    """Loads a checkpoint's parameters by their keys in one weight map. Nothing is cached: each call reads the files.

    With `quantize`, the projections that the checkpoint stores as floats are quantised before they are packed.
    """

    def __init__(
        self, checkpoint: Checkpoint, weight_map: WeightMap, kernels: Kernels, quantize: str | None = None
    ) -> None:
        self._checkpoint = checkpoint
        self._weight_map = weight_map
        self._kernels = kernels
        self._quantize = quantize

    def __contains__(self, key: str) -> bool:
        return key in self._weight_map

    def _quantized(self, key: str, tensor: TensorSlice, matrix: Matrix) -> Matrix:
        on_load = on_load_format(self._quantize, key, tensor)
        if on_load and isinstance(matrix, Tensor):
            return self._kernels.quantize(matrix, on_load.kind, on_load.group_size)
        return matrix

    def read_floats(self, key: str, expert: int | None = None) -> Tensor:
        """Reads a parameter as [rows, columns], in the checkpoint's float type. A quantised one is dequantised."""
        matrices = [self._checkpoint.read(tensor, expert) for tensor in self._weight_map[key]]
        floats = [matrix if isinstance(matrix, Tensor) else dequantize(matrix) for matrix in matrices]
        return floats[0] if len(floats) == 1 else torch.cat(floats)

    def read_vector(self, key: str, expert: int | None = None) -> Tensor:
        """Reads a parameter as a flat float32 tensor on the kernels' device."""
        return self.read_floats(key, expert).to(self._kernels.device, torch.float32).flatten()

    def read_optional_vector(self, key: str, expert: int | None = None) -> Tensor | None:
        """Reads a vector, or returns None if the weight map doesn't have the key."""
        return self.read_vector(key, expert) if key in self else None

    def read_norm_weight(self, key: str) -> Tensor:
        """Reads an RMS norm's weight, and adds the family's `norm_weight_offset`."""
        return self.read_vector(key) + self._checkpoint.spec.norm_weight_offset

    def pack_embedding(self, key: str) -> PackedWeight:
        """Packs an embedding table for `Kernels.embed`, which needs it unquantised."""
        return self._kernels.pack([WeightMatrix(self.read_floats(key))])

    def pack_derived(self, key: str, derive: Callable[[Tensor], list[list[Tensor]]]) -> list[PackedWeight]:
        """Packs each stack of matrices that `derive` computes from a parameter's floats."""
        return [self._kernels.pack(map(WeightMatrix, stack), len(stack)) for stack in derive(self.read_floats(key))]

    def pack_linear(self, key: str) -> Linear:
        """Packs a projection with its bias, if it has one. The result is empty if the weight map doesn't have the key.

        Consecutive slices in the same format are fused into one weight.
        """
        matrices = (
            self._quantized(key, tensor, self._checkpoint.read(tensor)) for tensor in self._weight_map.get(key, [])
        )
        fused = [concat_rows(list(same_format)) for _, same_format in itertools.groupby(matrices, format_of)]
        whole_bias = self.read_optional_vector(f"{key}_bias")
        biases = [None] * len(fused) if whole_bias is None else whole_bias.split([each.shape[0] for each in fused])
        return [self._kernels.pack([WeightMatrix(each, None, bias)]) for each, bias in zip(fused, biases, strict=True)]

    def pack_weight(self, key: str, up: str | None = None, clamp: SwigluClamp | None = None) -> PackedWeight:
        """Packs a parameter that has a single slice, with its bias. Routed experts are packed one at a time.

        If `up` names an up projection, `key` is its gate projection, and the two are packed as a SwiGLU pair.
        """
        (tensor,) = self._weight_map[key]
        slices = [tensor, *self._weight_map[up]] if up else [tensor]

        def read(expert: int | None) -> list[Matrix]:
            return [self._checkpoint.read(each, expert) for each in slices]

        def prepare(expert: int | None, stored: list[Matrix]) -> WeightMatrix:
            matrix, *up_matrix = map(partial(self._quantized, key), slices, stored)
            return WeightMatrix(matrix, up_matrix[0] if up else None, self.read_optional_vector(f"{key}_bias", expert))

        experts = tensor.experts or [None]
        # A GPU packs while the host's cores read. On a CPU, packing already uses every core.
        reads = _read_in_threads(read, experts) if self._kernels.device.type == "cuda" else map(read, experts)
        matrices = map(prepare, experts, reads)
        try:
            return self._kernels.pack(matrices, tensor.num_matrices, clamp)
        except ValueError as error:
            raise SetupError(f"{tensor.name_of(0)}: {error}") from error
