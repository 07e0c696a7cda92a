"""Reads GPTQ's and AWQ's matrices, which are stored as [inputs, outputs] with several codes in each int32.

GPTQ packs codes along the inputs, and AWQ along the outputs. Both pack zero points along the outputs.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from raydec.models.weights.quantization_config import QuantScheme
from raydec.models.weights.tensor_slice import INT4_PER_WORD, WEIGHTS_PER_ELEMENT, TensorSlice
from raydec_kernels.quantized import QuantizedMatrix

ReadPart = Callable[[str, range, range], Tensor]  # takes a tensor's suffix, and its rows and columns
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of its eight outputs is


def _read_along_outputs(read: ReadPart, suffix: str, rows: range, outputs: range, layout: str) -> Tensor:
    """Returns 4-bit values as uint8 [outputs, rows], from a tensor [rows, all outputs / 8]."""
    first_word = outputs[0] // INT4_PER_WORD
    packed = read(suffix, rows, range(first_word, outputs[-1] // INT4_PER_WORD + 1)).view(torch.uint8)
    nibbles = torch.stack([packed & 0xF, packed >> 4], dim=-1).view(len(rows), -1, INT4_PER_WORD)
    in_order = nibbles[..., _AWQ_NIBBLES] if layout == "awq" else nibbles
    start = outputs.start - first_word * INT4_PER_WORD
    return in_order.flatten(1)[:, start :: outputs.step][:, : len(outputs)].T


def read_input_major(read: ReadPart, tensor: TensorSlice, scheme: QuantScheme) -> QuantizedMatrix:
    outputs = tensor.rows
    inputs = tensor.columns
    if scheme.layout == "awq":
        values = _read_along_outputs(read, scheme.codes_suffix, inputs, outputs, scheme.layout)
        codes = (values[:, 0::2] | values[:, 1::2] << 4).contiguous()
    else:
        per_word = WEIGHTS_PER_ELEMENT[scheme.kind]
        words = read(scheme.codes_suffix, range(inputs.start // per_word, inputs.stop // per_word), outputs)
        codes = words.T.clone(memory_format=torch.contiguous_format).view(torch.uint8)

    stored_group_size = scheme.block[1] or tensor.shape[1]
    stored_groups = range(inputs.start // stored_group_size, inputs[-1] // stored_group_size + 1)
    groups = torch.arange(inputs.start, inputs.stop, tensor.group_size(scheme)) // stored_group_size - stored_groups[0]
    scales = read(scheme.scales_suffix, stored_groups, outputs).T[:, groups].float().contiguous()
    zero_points = None
    if scheme.zero_points_suffix:
        stored = _read_along_outputs(read, scheme.zero_points_suffix, stored_groups, outputs, scheme.layout)
        offset = 1 if scheme.layout == "gptq" else 0  # the first version of GPTQ's format stores one less
        zero_points = ((stored[:, groups] + offset) & 0xF).contiguous()
    return QuantizedMatrix(scheme.kind, codes, scales, torch.ones(len(outputs)), zero_points)
