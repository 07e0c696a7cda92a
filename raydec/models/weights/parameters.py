"""Reads the parameters that a layout names, and packs them for the kernels. Experts pass through one at a time."""

import itertools

import torch
from torch import Tensor

from raydec.core.errors import SetupError
from raydec.models.layers.attention import Linear
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.int4 import quantize
from raydec.models.weights.tensor_slice import TensorSlice
from raydec.models.weights.weight_map import WeightMap
from raydec_kernels import Kernels, PackedWeight, WeightMatrix
from raydec_kernels.interface import Clamp
from raydec_kernels.quantized import Matrix, dequantize, form_of, join


class Parameters:
    def __init__(self, checkpoint: Checkpoint, layout: WeightMap, kernels: Kernels, to_int4: bool = False) -> None:
        self._checkpoint, self._layout, self._kernels, self._to_int4 = checkpoint, layout, kernels, to_int4

    def __contains__(self, key: str) -> bool:
        return key in self._layout

    def _matrix(self, part: TensorSlice, expert: int | None = None) -> Matrix:
        matrix = self._checkpoint.read(part, expert)
        return quantize(matrix) if self._to_int4 and part.linear and isinstance(matrix, Tensor) else matrix

    def floats(self, key: str, expert: int | None = None) -> Tensor:
        """[rows, columns], in the checkpoint's precision unless that is quantised."""
        matrices = [self._checkpoint.read(part, expert) for part in self._layout[key]]
        floats = [matrix if isinstance(matrix, Tensor) else dequantize(matrix) for matrix in matrices]
        return floats[0] if len(floats) == 1 else torch.cat(floats)

    def vector(self, key: str, expert: int | None = None) -> Tensor:
        return self.floats(key, expert).to(self._kernels.device, torch.float32).flatten()

    def optional(self, key: str, expert: int | None = None) -> Tensor | None:
        return self.vector(key, expert) if key in self else None

    def norm_weight(self, key: str) -> Tensor:
        return self.vector(key) + self._checkpoint.spec.norm_weight_offset

    def table(self, key: str) -> PackedWeight:
        """For `embed`."""
        return self._kernels.pack([WeightMatrix(self.floats(key))])

    def linear(self, key: str) -> Linear:
        """Neighbouring parts of one form become one weight."""
        runs = [join(list(run)) for _, run in itertools.groupby(map(self._matrix, self._layout.get(key, [])), form_of)]
        bias = self.optional(f"{key}_bias")
        biases = [None] * len(runs) if bias is None else bias.split([run.shape[0] for run in runs])
        return [self._kernels.pack([WeightMatrix(run, None, bias)]) for run, bias in zip(runs, biases, strict=True)]

    def weight(self, key: str, up: str | None = None, clamp: Clamp | None = None) -> PackedWeight:
        """Of one part, or a gate and an up part, for each expert if they have any."""
        (first,), second = self._layout[key], self._layout[up][0] if up else None
        pieces = (
            WeightMatrix(
                self._matrix(first, e), self._matrix(second, e) if second else None, self.optional(f"{key}_bias", e)
            )
            for e in first.experts or [None]
        )
        try:
            return self._kernels.pack(pieces, first.copies, clamp)
        except ValueError as error:
            raise SetupError(f"{first.name_of(0)}: {error}") from error
