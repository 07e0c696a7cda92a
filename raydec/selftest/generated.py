"""A checkpoint that exists only as its config: random bytes are made as they are read."""

import math
import zlib
from pathlib import Path

import torch
from torch import Tensor

from raydec.models.decoder import Decoder
from raydec.models.sharding import Shard
from raydec.models.spec import ModelSpec
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.loader import load_decoder
from raydec.models.weights.tensor_files import DTYPES, Entry
from raydec.models.weights.tensor_slice import stored_as
from raydec.models.weights.weight_map import all_slices
from raydec_kernels import Kernels


class GeneratedTensors:
    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self.entries: dict[str, Entry] = {}
        self.largest_read, self._device, self._spread = 0, device, spec.hidden_size**-0.5
        for part in all_slices(spec, Shard()):
            scheme = spec.quantization.scheme_of(part.name_of(0)) if part.linear else None
            for stored in stored_as(part, scheme):
                entry = Entry(Path(), 0, stored.shape, stored.types[0])
                self.entries |= {part.name_of(expert) + stored.suffix: entry for expert in part.experts or [0]}

    def read(self, name: str, index: int | None, rows: range, columns: range | None = None) -> Tensor:
        entry = self.entries[name]
        width = len(columns) if columns else math.prod(entry.shape[1 if index is None else 2 :])
        tensor = torch.empty(len(rows), width, dtype=DTYPES[entry.type], device=self._device)
        self.largest_read = max(self.largest_read, tensor.nbytes)
        if tensor.is_meta:
            return tensor
        chance = torch.Generator(self._device).manual_seed(zlib.crc32(f"{name} {index} {rows}".encode()))
        if "scale" in name:  # sized so that activations stay near 1
            return tensor.fill_({"U8": 120, "F8_E4M3": 1.0}.get(entry.type, self._spread / 4))
        if entry.type == "F8_E4M3":
            return tensor.copy_(torch.empty_like(tensor, dtype=torch.float32).normal_(0, 4, generator=chance))
        if not tensor.is_floating_point():
            return tensor.view(torch.uint8).random_(generator=chance).view(tensor.dtype)
        return tensor.normal_(float("norm" in name), self._spread, generator=chance)


def generated_decoder(spec: ModelSpec, kernels: Kernels, positions: int, shard: Shard) -> Decoder:
    """One rank's slice, on its own: it adds up nobody else's."""
    return load_decoder(
        Checkpoint(spec.family, spec, GeneratedTensors(spec, kernels.device)), kernels, positions, shard
    )
