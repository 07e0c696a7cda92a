"""A checkpoint with no files: its weights are random, and are generated as the loader reads them."""

import math
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from raydec.models.decoder import Decoder
from raydec.models.process_group import ProcessGroup
from raydec.models.sharding import Shard
from raydec.models.spec import ModelSpec
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.loader import load_decoder
from raydec.models.weights.source import ModelSource
from raydec.models.weights.tensor_files import DTYPES, TensorEntry
from raydec.models.weights.tensor_slice import TensorSlice, stored_tensors_of
from raydec.models.weights.weight_map import all_slices
from raydec_kernels import Kernels

# Quantisation scales are constants, sized so that activations stay near 1. These are the ones with 8-bit types.
_BYTE_SCALES = {"U8": 120, "F8_E4M3": 1.0}  # 120 is 2^-7 in E8M0
_FP8_WEIGHT_STD = 4


class GeneratedTensors:
    """Stands in for a checkpoint's tensor files. The same read always returns the same values."""

    def __init__(self, spec: ModelSpec, device: torch.device, slices: list[TensorSlice] | None = None) -> None:
        """`slices` are the checkpoint's parameters, by default those of the whole model."""
        self.entries: dict[str, TensorEntry] = {}
        self.largest_read = 0  # in bytes
        self._device = device
        self._weight_std = spec.hidden_size**-0.5
        for tensor_slice in slices or all_slices(spec, Shard()):
            scheme = spec.quantization.scheme_of(tensor_slice.name_of(0)) if tensor_slice.linear else None
            for stored in stored_tensors_of(tensor_slice, scheme):
                entry = TensorEntry(Path(), 0, stored.shape, stored.types[0])
                for expert in tensor_slice.experts or [0]:
                    self.entries[tensor_slice.name_of(expert) + stored.suffix] = entry

    def read(self, name: str, index: int | None, rows: range, columns: range | None = None) -> Tensor:
        """Returns some rows and columns of the tensor `name` or, if it is a stack, of its matrix `index`."""
        entry = self.entries[name]
        row_shape = entry.shape[1:] if index is None else entry.shape[2:]
        width = len(columns) if columns else math.prod(row_shape)
        tensor = torch.empty(len(rows), width, dtype=DTYPES[entry.type], device=self._device)
        self.largest_read = max(self.largest_read, tensor.nbytes)
        if tensor.is_meta:
            return tensor
        rng = torch.Generator(self._device).manual_seed(zlib.crc32(f"{name} {index} {rows}".encode()))
        if "scale" in name:
            return tensor.fill_(_BYTE_SCALES.get(entry.type, self._weight_std / 4))
        if entry.type == "F8_E4M3":
            values = torch.empty_like(tensor, dtype=torch.float32).normal_(0, _FP8_WEIGHT_STD, generator=rng)
            return tensor.copy_(values)
        if not tensor.is_floating_point():  # packed quantisation codes
            return tensor.view(torch.uint8).random_(generator=rng).view(tensor.dtype)
        mean = 1.0 if "norm" in name else 0.0
        return tensor.normal_(mean, self._weight_std, generator=rng)


@dataclass(frozen=True)
class GeneratedSource(ModelSource):
    """Stands in for a model's folder, wherever start-up opens its weights."""

    tensors: GeneratedTensors

    @classmethod
    def of(cls, tensors: GeneratedTensors) -> "GeneratedSource":
        return cls("generated weights", location="", commit=None, tensors=tensors)

    def has_packed_shards(self) -> bool:
        return False

    def open_tensors(self) -> GeneratedTensors:
        return self.tensors


def generated_decoder(
    spec: ModelSpec, kernels: Kernels, max_positions: int, shard: Shard, group: ProcessGroup | None = None
) -> Decoder:
    """Loads one rank's shard with random weights. Without a process group, it skips the collectives."""
    checkpoint = Checkpoint(spec.family, spec, GeneratedTensors(spec, kernels.device))
    return load_decoder(checkpoint, kernels, max_positions, shard, group)
