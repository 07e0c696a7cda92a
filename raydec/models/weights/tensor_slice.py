"""The slice of a parameter that one rank loads, and the tensors that a checkpoint stores that parameter as."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from raydec.core.errors import SetupError
from raydec.models.weights.quantization_config import QuantScheme

INT4_PER_WORD = 8  # 4-bit values in an int32, and so the multiple at which a 4-bit matrix can be cut
# By `QuantScheme.kind`: the quantised weights in one stored element, and that element's safetensors type.
WEIGHTS_PER_ELEMENT = {"int4": INT4_PER_WORD, "int8": 4, "fp4": 2, "fp8": 1}
_CODE_TYPES = {"int4": "I32", "int8": "I32", "fp4": "U8", "fp8": "F8_E4M3"}
_FLOAT_TYPES = ("BF16", "F16", "F32")
_MXFP4_BLOCK_SIZE = 32  # weights


@dataclass(frozen=True)
class TensorSlice:
    """The rows and columns that a rank reads of a matrix [outputs, inputs], or the rows of a vector.

    For routed experts it describes the same slice of each expert in `experts`, and `shape` is one expert's.
    """

    name: str  # in the checkpoint; `{}` stands for the index where each expert has its own tensor
    shape: tuple[int, ...]  # of the whole parameter, unquantised
    rows: range
    columns: range  # all axes after the first count as one
    linear: bool = False  # it is a projection's matrix, so it may be quantised
    needs_8_bits: bool = False  # `--quantize int4` gives it 8 bits
    dequantized: bool = False  # the layer computes other matrices from it, so it is never kept quantised
    experts: range | None = None  # the local experts
    num_stacked: int = 0  # the size of the leading axis, if the checkpoint stacks all experts in one tensor
    transposed: bool = False  # the checkpoint stores it as [inputs, outputs], unless it is quantised

    @property
    def num_matrices(self) -> int:
        return 1 if self.experts is None else len(self.experts)

    @property
    def elements(self) -> int:
        return self.num_matrices * len(self.rows) * len(self.columns)

    def name_of(self, expert: int | None) -> str:
        """The name of the tensor that holds this expert. A parameter with a single tensor ignores the argument."""
        return self.name.format(expert)

    def group_size(self, scheme: QuantScheme) -> int:
        """The inputs that share a scale in this slice: fewer than in the checkpoint if the slice cuts its groups."""
        stored_group_size = scheme.block[1]
        if stored_group_size:
            group_size = math.gcd(stored_group_size, self.columns.start, len(self.columns))
        else:
            group_size = len(self.columns)
        if scheme.kind != "fp8" and (group_size % INT4_PER_WORD or self.columns.start % INT4_PER_WORD):
            raise SetupError(
                f"the quantised tensor {self.name_of(0)} can't be cut into slices of {len(self.columns)} inputs, "
                f"only into multiples of {INT4_PER_WORD}; use another tp, or expert_parallel"
            )
        return group_size

    def packed_bytes(self, scheme: QuantScheme, float_bytes: int) -> int:
        """The memory that the quantised slice takes once loaded: codes, scales, zero points and a float32 per row."""
        is_fp8 = scheme.kind == "fp8"
        if scheme.scale_type:
            bytes_per_group = 1
        elif is_fp8 or scheme.is_input_major:
            bytes_per_group = 4
        else:
            bytes_per_group = float_bytes
        if scheme.zero_points_suffix:
            bytes_per_group += 1
        code_bytes = len(self.columns) if scheme.kind in ("fp8", "int8") else len(self.columns) // 2
        num_groups = len(self.columns) // self.group_size(scheme)
        row_bytes = code_bytes + num_groups * bytes_per_group + 4
        return self.num_matrices * len(self.rows) * row_bytes


def slice_of(
    name: str, *shape: int, rows: range | None = None, columns: range | None = None, linear: bool = False
) -> TensorSlice:
    """A slice of the named tensor, which by default has all of its rows and columns."""
    return TensorSlice(
        name=name,
        shape=shape,
        rows=rows or range(shape[0]),
        columns=columns or range(math.prod(shape[1:])),
        linear=linear,
    )


def stored_name(parameter_name: str, suffix: str) -> str:
    """A suffix that starts with a dot takes the place of the name's `.weight`."""
    return (parameter_name.removesuffix(".weight") if suffix.startswith(".") else parameter_name) + suffix


class StoredTensor(NamedTuple):
    """A tensor that a checkpoint must have, under its parameter's name plus `suffix`."""

    suffix: str
    shape: tuple[int, ...]
    types: tuple[str, ...]  # the safetensors types that it may have


def _input_major_tensors(outputs: int, inputs: int, scheme: QuantScheme) -> list[StoredTensor]:
    per_word = WEIGHTS_PER_ELEMENT[scheme.kind]
    num_groups = -(-inputs // scheme.block[1]) if scheme.block[1] else 1
    codes_shape = (inputs, outputs // per_word) if scheme.layout == "awq" else (inputs // per_word, outputs)
    return [
        StoredTensor(scheme.codes_suffix, codes_shape, ("I32",)),
        StoredTensor(scheme.scales_suffix, (num_groups, outputs), _FLOAT_TYPES),
        StoredTensor(".qzeros", (num_groups, outputs // per_word), ("I32",)),  # even a symmetric matrix has them
    ]


def stored_tensors_of(tensor: TensorSlice, scheme: QuantScheme | None) -> list[StoredTensor]:
    """The tensors that store the slice's whole parameter: one if it is unquantised, or else its codes and scales."""
    stack = (tensor.num_stacked,) if tensor.num_stacked else ()
    if scheme is None:
        shape = tensor.shape[::-1] if tensor.transposed else tensor.shape
        return [StoredTensor("", (*stack, *shape), _FLOAT_TYPES)]
    outputs, inputs = tensor.shape
    if scheme.is_input_major:
        return _input_major_tensors(outputs, inputs, scheme)
    row_shape: tuple[int, ...] = (inputs // WEIGHTS_PER_ELEMENT[scheme.kind],)
    if scheme.layout == "signed bytes":
        row_shape = (inputs,)
    if scheme.codes_suffix == "_blocks":  # gpt-oss gives each block's bytes an axis of their own
        row_shape = (inputs // _MXFP4_BLOCK_SIZE, _MXFP4_BLOCK_SIZE // 2)
    scale_shape = [-(-size // block) if block else 1 for size, block in zip(tensor.shape, scheme.block, strict=True)]
    scale_types = (scheme.scale_type,) if scheme.scale_type else _FLOAT_TYPES
    code_type = "I8" if scheme.layout == "signed bytes" else _CODE_TYPES[scheme.kind]
    stored = [
        StoredTensor(scheme.codes_suffix, (*stack, outputs, *row_shape), (code_type,)),
        StoredTensor(scheme.scales_suffix, (*stack, *scale_shape), scale_types),
    ]
    if scheme.global_scale_suffix:
        stored.append(StoredTensor(scheme.global_scale_suffix, (*stack, 1, 1), _FLOAT_TYPES))
    if scheme.zero_points_suffix:
        stored.append(
            StoredTensor(scheme.zero_points_suffix, (*stack, -(-outputs // INT4_PER_WORD), scale_shape[1]), ("I32",))
        )
    return stored
