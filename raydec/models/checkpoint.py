"""Reads slices of tensors from safetensors files."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from raydec.core.errors import SetupError
from raydec.models.layout import Part, all_parts
from raydec.models.sharding import Shard
from raydec.models.spec import ModelSpec

_FLOATS = ("BF16", "F16", "F32")


class Checkpoint:
    def __init__(self, name: str, files: list[Path]) -> None:
        self._name = name
        self.tensors: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        header = file.get_slice(key)
                        self.tensors[key] = (path, tuple(header.get_shape()), header.get_dtype())
            except (SafetensorError, OSError) as error:
                raise SetupError(f"{path} is cut off or is not a safetensors file: {error}") from error

    def check(self, spec: ModelSpec) -> None:
        """From the headers alone: a missing, misshapen or extra tensor is an error."""
        wanted = {part.name: part.shape for part in all_parts(spec, Shard(), self.tensors)}
        for name, shape in wanted.items():
            if name not in self.tensors:
                raise SetupError(f"{self._name}: tensor {name} is missing")
            _, found, dtype = self.tensors[name]
            if found != shape:
                raise SetupError(
                    f"{self._name}: tensor {name} has shape {list(found)}; the config implies {list(shape)}"
                )
            if dtype not in _FLOATS:
                raise SetupError(f"{self._name}: tensor {name} is {dtype}; supported are {', '.join(_FLOATS)}")
        for name in self.tensors:
            if name not in wanted and not name.endswith("rotary_emb.inv_freq"):  # old files saved this buffer
                raise SetupError(f"{self._name}: tensor {name} is not part of the {spec.family} model in its config")

    def read(self, parts: list[Part]) -> torch.Tensor:
        pieces = [self._read(part) for part in parts]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _read(self, part: Part) -> torch.Tensor:
        # A mapping that stayed open would keep the whole file resident beside its packed copy.
        with safe_open(self.tensors[part.name][0], "pt") as file:
            if part.span is None:
                return file.get_tensor(part.name)
            return file.get_slice(part.name)[(*[slice(None)] * part.axis, slice(part.span.start, part.span.stop))]
