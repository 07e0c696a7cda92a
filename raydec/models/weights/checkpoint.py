"""Checks a checkpoint against its config, and reads slices of its matrices in the form that the kernels pack."""

import hashlib
from typing import Protocol

import torch
from torch import Tensor

from raydec.core.errors import SetupError
from raydec.models.sharding import Shard
from raydec.models.spec import ModelSpec
from raydec.models.weights.gptq_awq import read_input_major
from raydec.models.weights.quantization_config import QuantScheme
from raydec.models.weights.tensor_files import DTYPES, TensorEntry
from raydec.models.weights.tensor_slice import (
    INT4_PER_WORD,
    WEIGHTS_PER_ELEMENT,
    StoredTensor,
    TensorSlice,
    stored_name,
    stored_tensors_of,
)
from raydec.models.weights.weight_map import all_slices
from raydec_kernels.quantized import Matrix, QuantizedMatrix

# The endings of tensor names that a checkpoint may have and that we never read.
_IGNORED_SUFFIXES = (
    "rotary_emb.inv_freq",  # a buffer that old versions of transformers saved
    "_shape",  # a packed matrix's shape, which the config implies
    ".g_idx",  # GPTQ's group of each input, which is in order unless the config says otherwise
    # Scales for quantised activations and KV caches. We scale activations as they come, and FP8 caches not at all.
    "input_scale",
    "input_global_scale",
    "activation_scale",
    "k_scale",
    "v_scale",
)
# Trained drafters store their target's fingerprint, so changing either of these would make them stop matching it.
_FINGERPRINT_MAX_TENSORS = 64
_FINGERPRINT_HEX_DIGITS = 32


class TensorReader(Protocol):
    """Where a checkpoint's tensors come from: `TensorFiles`, or the self-test's generated weights."""

    entries: dict[str, TensorEntry]  # by tensor name

    def read(self, name: str, index: int | None, rows: range, columns: range | None = None) -> Tensor: ...


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


class Checkpoint:
    """A model's tensors together with its spec. `name` is the model's, for error messages."""

    def __init__(self, name: str, spec: ModelSpec, tensors: TensorReader) -> None:
        self._name = name
        self.spec = spec
        self.tensors = tensors
        self.entries = tensors.entries
        self._schemes: dict[TensorSlice, QuantScheme | None] = {}

    def _mismatch(self, parameter_name: str, expected: StoredTensor) -> str | None:
        """Says how the checkpoint's tensor differs from the expected one, or returns None if it doesn't."""
        name = stored_name(parameter_name, expected.suffix)
        entry = self.entries.get(name)
        if entry is None:
            return f"tensor {name} is missing"
        if entry.type not in expected.types:
            return f"tensor {name} is {entry.type}; the config implies {' or '.join(expected.types)}"
        is_scalar = not _squeezed(expected.shape[-2:])  # libraries save a scalar with the shape [], [1] or [1, 1]
        if entry.shape != expected.shape and not (is_scalar and _squeezed(entry.shape) == _squeezed(expected.shape)):
            return f"tensor {name} has shape {list(entry.shape)}; the config implies {list(expected.shape)}"
        return None

    def _stored_scheme(self, tensor: TensorSlice) -> QuantScheme | None:
        if tensor not in self._schemes:
            self._schemes[tensor] = self._find_scheme(tensor)
        return self._schemes[tensor]

    def stored_bytes(self, tensor: TensorSlice) -> int:
        """About how much memory one `read` of the slice gives."""
        scheme = self._stored_scheme(tensor)
        float_bytes = self.spec.float_bytes
        nbytes = tensor.packed_bytes(scheme, float_bytes) if scheme else tensor.elements * float_bytes
        return nbytes // tensor.num_matrices

    def _find_scheme(self, tensor: TensorSlice) -> QuantScheme | None:
        """The scheme that a parameter is really stored in, or None if it is unquantised.

        The config alone can't tell, since a quantisation tool doesn't list as excluded the modules that it never
        quantises. So this tries the config's scheme, then none, then the config's other schemes. If the tensors match
        none of them, it returns the config's, against which `check` reports the mismatch.
        """
        name = tensor.name_of(tensor.experts[0] if tensor.experts else None)
        quantization = self.spec.quantization
        configured = quantization.scheme_of(name) if tensor.linear else None
        others = quantization.schemes if len(tensor.shape) == 2 else []
        for scheme in [configured, None, *others]:
            if not any(self._mismatch(name, expected) for expected in stored_tensors_of(tensor, scheme)):
                return scheme
        return configured

    def check(self, slices: list[TensorSlice] | None = None, ignored: tuple[str, ...] = ()) -> None:
        """Raises SetupError if a tensor is missing, has the wrong shape or type, or is unexpected. Reads only headers.

        `slices` are the expected parameters, by default the whole model's. A tensor whose name starts with a prefix in
        `ignored` is never unexpected.
        """
        expected_names = set()
        for tensor in slices or all_slices(self.spec, Shard(), self.entries):
            stored_tensors = stored_tensors_of(tensor, self._stored_scheme(tensor))
            for name in dict.fromkeys(map(tensor.name_of, tensor.experts or [0])):
                for expected in stored_tensors:
                    if mismatch := self._mismatch(name, expected):
                        raise SetupError(f"{self._name}: {mismatch}")
                    expected_names.add(stored_name(name, expected.suffix))
        ignored_prefixes = self.spec.names.ignored_prefixes + ignored
        for name in self.entries:
            is_ignored = name.endswith(_IGNORED_SUFFIXES) or name.startswith(ignored_prefixes)
            is_ignored |= f"{name.removesuffix('.bias')}.qweight" in expected_names  # AutoGPTQ saves zeros for none
            if name not in expected_names and not is_ignored:
                raise SetupError(
                    f"{self._name}: tensor {name} is not part of the {self.spec.family} model in its config"
                )

    def fingerprint(self) -> str:
        """Hashes the first row of a sample of the matrices, which tells a fine-tune or quantised copy from its base."""
        names = sorted(name for name, entry in self.entries.items() if len(entry.shape) == 2 and entry.type in DTYPES)
        stride = -(-len(names) // _FINGERPRINT_MAX_TENSORS)
        first_rows = (self.tensors.read(name, None, range(1)) for name in names[::stride])
        content = b"".join(row.view(torch.uint8).numpy().tobytes() for row in first_rows)
        return hashlib.sha256(content).hexdigest()[:_FINGERPRINT_HEX_DIGITS]

    def read(self, tensor: TensorSlice, expert: int | None = None) -> Matrix:
        """Reads a slice as [rows, columns], in the checkpoint's own precision. Routed experts are read one by one."""
        name = tensor.name_of(expert)
        index = expert if tensor.num_stacked else None
        scheme = self._stored_scheme(tensor)
        if scheme is not None and scheme.is_input_major:
            return read_input_major(
                lambda it, *part: self.tensors.read(stored_name(name, it), None, *part), tensor, scheme
            )
        if scheme is not None:
            return self._read_quantized(tensor, scheme, name, index)
        if tensor.transposed:
            return self.tensors.read(name, index, tensor.columns, tensor.rows).T
        return self.tensors.read(name, index, tensor.rows, tensor.columns)

    def _read_quantized(
        self, tensor: TensorSlice, scheme: QuantScheme, name: str, index: int | None
    ) -> QuantizedMatrix:
        """Reads the slice's codes, and converts its scales and zero points to one per row and group of inputs."""
        read = self.tensors.read
        rows = tensor.rows
        columns = tensor.columns
        group_size = tensor.group_size(scheme)
        per_element = 1 if scheme.layout == "signed bytes" else WEIGHTS_PER_ELEMENT[scheme.kind]
        code_columns = range(columns.start // per_element, columns.stop // per_element)
        codes = read(name + scheme.codes_suffix, index, rows, code_columns)
        block_rows = scheme.block[0] or tensor.shape[0]
        block_columns = scheme.block[1] or tensor.shape[1]

        def read_per_group(suffix: str, rows_per_cell: int) -> Tensor:
            """Expands a grid, each of whose cells covers `rows_per_cell` by `block_columns`, to [rows, groups]."""
            if rows_per_cell == 1 and block_columns == group_size:
                return read(name + suffix, index, rows, range(columns.start // group_size, columns.stop // group_size))
            first_grid_row = rows[0] // rows_per_cell
            grid = read(name + suffix, index, range(first_grid_row, rows[-1] // rows_per_cell + 1))
            grid_rows = torch.arange(rows.start, rows.stop, rows.step) // rows_per_cell - first_grid_row
            grid_columns = torch.arange(columns.start, columns.stop, group_size) // block_columns
            return grid[grid_rows[:, None], grid_columns]

        scales = read_per_group(scheme.scales_suffix, block_rows)
        if scales.dtype == torch.float16 or scheme.kind == "fp8":
            scales = scales.float()
        row_scales = torch.ones(len(rows), device=codes.device)
        if scheme.global_scale_suffix:
            global_scale = read(name + scheme.global_scale_suffix, index, range(1)).float()[0]
            row_scales = row_scales / global_scale if scheme.divides_by_global_scale else row_scales * global_scale
        zero_points = None
        if scheme.zero_points_suffix:  # each int32 packs the 4-bit zero points of eight consecutive rows
            words = read_per_group(scheme.zero_points_suffix, INT4_PER_WORD)
            shifts = torch.arange(rows.start, rows.stop, rows.step) % INT4_PER_WORD * 4
            zero_points = ((words >> shifts[:, None]) & 0xF).to(torch.uint8)
        codes = codes.view(torch.uint8)
        if scheme.layout == "signed bytes":
            codes ^= 0x80  # which adds the zero point of 128
        return QuantizedMatrix(scheme.kind, codes, scales, row_scales, zero_points, scheme.quantized_inputs)
