"""Checks a checkpoint against its config, and reads a rank's parts of it in the form that kernels pack."""

import hashlib
from typing import Protocol

import torch
from torch import Tensor

from raydec.core.errors import SetupError
from raydec.models.sharding import Shard
from raydec.models.spec import ModelSpec
from raydec.models.weights.quantization_config import QuantScheme
from raydec.models.weights.tensor_files import DTYPES, Entry
from raydec.models.weights.tensor_slice import Stored, TensorSlice, stored_as
from raydec.models.weights.weight_map import all_slices
from raydec_kernels.quantized import Matrix, Quantized

# A buffer that old files saved, a packed matrix's shape, and scales for rounding activations, which stay float32.
_UNUSED = (
    "rotary_emb.inv_freq",
    "_shape",
    "input_scale",
    "input_global_scale",
    "activation_scale",
    "k_scale",
    "v_scale",
)


class Tensors(Protocol):
    entries: dict[str, Entry]

    def read(self, name: str, index: int | None, rows: range, columns: range | None = None) -> Tensor: ...


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


class Checkpoint:
    def __init__(self, name: str, spec: ModelSpec, tensors: Tensors) -> None:
        self._name, self.spec, self.tensors, self.entries = name, spec, tensors, tensors.entries

    def _fault(self, name: str, stored: Stored) -> str | None:
        name += stored.suffix
        if (entry := self.entries.get(name)) is None:
            return f"tensor {name} is missing"
        if entry.type not in stored.types:
            return f"tensor {name} is {entry.type}; the config implies {' or '.join(stored.types)}"
        scalar = not _squeezed(stored.shape[-2:])  # libraries save one as [], [1] or [1, 1]
        if entry.shape != stored.shape and not (scalar and _squeezed(entry.shape) == _squeezed(stored.shape)):
            return f"tensor {name} has shape {list(entry.shape)}; the config implies {list(stored.shape)}"
        return None

    def _scheme(self, part: TensorSlice) -> QuantScheme | None:
        """The config's choice if the tensors bear it out. Exclusion lists leave out what their tools never touch."""
        name, quantization = part.name_of(part.experts[0] if part.experts else None), self.spec.quantization
        expected = quantization.scheme_of(name) if part.linear else None
        for scheme in [expected, None, *(quantization.schemes if len(part.shape) == 2 else ())]:
            if not any(self._fault(name, stored) for stored in stored_as(part, scheme)):
                return scheme
        return expected

    def check(self, parts: list[TensorSlice] | None = None, ignored: tuple[str, ...] = ()) -> None:
        """From the headers alone: a missing, misshapen or extra tensor is an error. By default, of the whole model."""
        wanted, skipped = set(), self.spec.names.skipped + ignored
        for part in parts or all_slices(self.spec, Shard(), self.entries):
            forms = stored_as(part, self._scheme(part))
            for name in dict.fromkeys(map(part.name_of, part.experts or [0])):
                for stored in forms:
                    if fault := self._fault(name, stored):
                        raise SetupError(f"{self._name}: {fault}")
                    wanted.add(name + stored.suffix)
        for name in self.entries:
            if name not in wanted and not name.endswith(_UNUSED) and not name.startswith(skipped):
                raise SetupError(
                    f"{self._name}: tensor {name} is not part of the {self.spec.family} model in its config"
                )

    def fingerprint(self) -> str:
        """Of the first row of up to 64 tensors, which tells a fine-tune or a quantised copy from its base."""
        names = sorted(name for name, entry in self.entries.items() if len(entry.shape) == 2 and entry.type in DTYPES)
        rows = (self.tensors.read(name, None, range(1)) for name in names[:: -(-len(names) // 64)])
        return hashlib.sha256(b"".join(row.view(torch.uint8).numpy().tobytes() for row in rows)).hexdigest()[:32]

    def read(self, part: TensorSlice, expert: int | None = None) -> Matrix:
        name, index, scheme = part.name_of(expert), expert if part.stacked else None, self._scheme(part)
        if scheme is not None:
            return self._read_quantized(part, scheme, name, index)
        if part.transposed:
            return self.tensors.read(name, index, part.columns, part.rows).T
        return self.tensors.read(name, index, part.rows, part.columns)

    def _read_quantized(self, part: TensorSlice, scheme: QuantScheme, name: str, index: int | None) -> Quantized:
        read, rows, columns, group = self.tensors.read, part.rows, part.columns, part.group(scheme)
        packed = {"int4": 8, "fp4": 2, "fp8": 1}[scheme.kind]
        codes = read(name + scheme.codes, index, rows, range(columns.start // packed, columns.stop // packed))
        height, width = (block or size for block, size in zip(scheme.block, part.shape, strict=True))

        def by_group(suffix: str, height: int) -> Tensor:
            """[rows, groups], from a grid whose cells cover `height` rows."""
            if height == 1 and width == group:
                return read(name + suffix, index, rows, range(columns.start // group, columns.stop // group))
            grid = read(name + suffix, index, range(rows[0] // height, rows[-1] // height + 1))
            down = torch.arange(rows.start, rows.stop, rows.step) // height - rows[0] // height
            return grid[down[:, None], torch.arange(columns.start, columns.stop, group) // width]

        scales = by_group(scheme.scales, height)
        if scales.dtype == torch.float16 or scheme.kind == "fp8":
            scales = scales.float()
        factors = torch.ones(len(rows), device=codes.device)
        if scheme.factor:
            factor = read(name + scheme.factor, index, range(1)).float()[0]
            factors = factors / factor if scheme.divides else factors * factor
        zeros = None
        if scheme.zeros:  # eight rows to a word
            shifts = torch.arange(rows.start, rows.stop, rows.step) % 8 * 4
            zeros = (by_group(scheme.zeros, 8) >> shifts[:, None] & 15).to(torch.uint8)
        return Quantized(scheme.kind, codes.view(torch.uint8), scales, factors, zeros)
