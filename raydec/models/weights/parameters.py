"""Reads the parameters that a weight map names, and packs them for the kernels."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from raydec.core.errors import SetupError
from raydec.models.layers.linear import Linear
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.on_load import on_load_format
from raydec.models.weights.slice_reader import SliceReader
from raydec.models.weights.tensor_slice import TensorSlice
from raydec.models.weights.weight_map import WeightMap
from raydec_kernels import Kernels, PackedWeight, WeightMatrix
from raydec_kernels.interface import SwigluClamp
from raydec_kernels.quantized import Matrix, concat_rows, dequantize, format_of

Parameter = TypeVar("Parameter", Tensor, list[PackedWeight])


class ParameterStore(Protocol):
    """Stands between a layer and its checkpoint: see `packed_shard.py`."""

    def __call__(self, key: str, load: Callable[[], Parameter]) -> Parameter:
        """Returns what `load` would."""


def _from_checkpoint(key: str, load: Callable[[], Any]) -> Any:
    return load()


class ParameterLoader:
    """Loads a checkpoint's parameters by their keys in one weight map. Nothing is cached: each call reads the files.

    With `quantize`, the projections that the checkpoint stores as floats are quantised before they are packed.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        weight_map: WeightMap,
        kernels: Kernels,
        quantize: str | None = None,
        reader: SliceReader | None = None,
        store: ParameterStore | None = None,
    ) -> None:
        self._checkpoint = checkpoint
        self._weight_map = weight_map
        self._kernels = kernels
        self._quantize = quantize
        self._read = (reader or checkpoint).read
        self._store: ParameterStore = store or _from_checkpoint

    def __contains__(self, key: str) -> bool:
        return key in self._weight_map

    def _quantized(self, key: str, tensor: TensorSlice, matrix: Matrix) -> Matrix:
        on_load = on_load_format(self._quantize, key, tensor)
        if on_load and isinstance(matrix, Tensor):
            return self._kernels.quantize(matrix, on_load.kind, on_load.group_size)
        return matrix

    def read_floats(self, key: str, expert: int | None = None) -> Tensor:
        """Reads a parameter as [rows, columns], in the checkpoint's float type. A quantised one is dequantised.

        This passes by any store, so a decoder's layers use only the other methods.
        """
        matrices = [self._read(tensor, expert) for tensor in self._weight_map[key]]
        floats = [matrix if isinstance(matrix, Tensor) else dequantize(matrix) for matrix in matrices]
        return floats[0] if len(floats) == 1 else torch.cat(floats)

    def _read_vector(self, key: str, expert: int | None = None) -> Tensor:
        return self.read_floats(key, expert).to(self._kernels.device, torch.float32).flatten()

    def _read_bias(self, key: str, expert: int | None = None) -> Tensor | None:
        return self._read_vector(f"{key}_bias", expert) if f"{key}_bias" in self else None

    def read_vector(self, key: str) -> Tensor:
        """Reads a parameter as a flat float32 tensor on the kernels' device."""
        return self._store(key, partial(self._read_vector, key))

    def read_optional_vector(self, key: str) -> Tensor | None:
        """Reads a vector, or returns None if the weight map doesn't have the key."""
        return self.read_vector(key) if key in self else None

    def read_norm_weight(self, key: str) -> Tensor:
        """Reads an RMS norm's weight, and adds the family's `norm_weight_offset`."""
        return self.read_vector(key) + self._checkpoint.spec.norm_weight_offset

    def pack_embedding(self, key: str) -> PackedWeight:
        """Packs an embedding table for `Kernels.embed`, which needs it unquantised."""
        return self.pack_derived(key, lambda table: [[table]])[0]

    def pack_derived(self, key: str, derive: Callable[[Tensor], list[list[Tensor]]]) -> list[PackedWeight]:
        """Packs each stack of matrices that `derive` computes from a parameter's floats."""

        def pack() -> list[PackedWeight]:
            return [self._kernels.pack(map(WeightMatrix, stack), len(stack)) for stack in derive(self.read_floats(key))]

        return self._store(key, pack)

    def pack_linear(self, key: str) -> Linear:
        """Packs a projection with its bias, if it has one. The result is empty if the weight map doesn't have the key.

        Consecutive slices in the same format are fused into one weight.
        """
        return self._store(key, partial(self._pack_linear, key)) if key in self else []

    def _pack_linear(self, key: str) -> Linear:
        matrices = (self._quantized(key, tensor, self._read(tensor)) for tensor in self._weight_map[key])
        fused = [concat_rows(list(same_format)) for _, same_format in itertools.groupby(matrices, format_of)]
        whole_bias = self._read_bias(key)
        biases = [None] * len(fused) if whole_bias is None else whole_bias.split([each.shape[0] for each in fused])
        return [self._kernels.pack([WeightMatrix(each, None, bias)]) for each, bias in zip(fused, biases, strict=True)]

    def pack_weight(self, key: str, up: str | None = None, clamp: SwigluClamp | None = None) -> PackedWeight:
        """Packs a parameter that has a single slice, with its bias. Routed experts are packed one at a time.

        If `up` names an up projection, `key` is its gate projection, and the two are packed as a SwiGLU pair.
        """
        (tensor,) = self._weight_map[key]
        slices = [tensor, *self._weight_map[up]] if up else [tensor]

        def prepare(expert: int | None) -> WeightMatrix:
            matrix, *up_matrix = (self._quantized(key, each, self._read(each, expert)) for each in slices)
            return WeightMatrix(matrix, up_matrix[0] if up else None, self._read_bias(key, expert))

        def pack() -> list[PackedWeight]:
            try:
                return [self._kernels.pack(map(prepare, tensor.experts or [None]), tensor.num_matrices, clamp)]
            except ValueError as error:
                raise SetupError(f"{tensor.name_of(0)}: {error}") from error

        return self._store(key, pack)[0]
