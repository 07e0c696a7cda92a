"""The interpreter can't run the assembly that unpacks weights, so this does, on every 16-bit word."""

import re

import pytest
import torch

from raydec_kernels.gpu.unpacking import _assembly
from raydec_kernels.quantized import FP4, Quantized, dequantize

OPERATIONS = {
    "shr.b32": lambda a, b: a >> b,
    "shl.b32": lambda a, b: a << b,
    "and.b32": lambda a, b: a & b,
    "mul.lo.u32": lambda a, b: a * b,
    "lop3.b32": lambda a, b, c, table: {0xEA: a & b | c}[table],
}


def run(code, register):
    values = {"$1": register}
    for name, target, operands in re.findall(r"([a-z][\w.]+) (\S+), ([^;]+);", code.partition(";")[2]):
        values[target] = OPERATIONS[name](*(values[x] if x in values else int(x, 0) for x in operands.split(", ")))
        values[target] &= 0xFFFFFFFF
    return values["$0"]


@pytest.mark.parametrize(("kind", "bits"), [("int4", 4), ("fp4", 4), ("fp8", 8)])
def test_each_field_of_both_words_in_a_register(kind, bits):
    words = torch.stack([torch.arange(1 << 16), torch.randperm(1 << 16)], dim=1)
    for field in range(16 // bits):
        result = run(_assembly(kind, field), words[:, 0] | words[:, 1] << 16)
        ours = torch.stack([result, result >> 16], dim=1).to(torch.int16).view(torch.bfloat16).double()
        codes = (words >> bits * field & (1 << bits) - 1).to(torch.uint8)
        if kind == "int4":
            assert torch.equal(ours - 128, codes.double())
        elif kind == "fp4":
            ones = torch.ones(len(codes))
            theirs = dequantize(Quantized(FP4, codes[:, :1] | codes[:, 1:] << 4, ones[:, None], ones))
            assert torch.equal(ours * 2.0**126, theirs.double())
        else:
            theirs = codes.view(torch.float8_e4m3fn).double()
            assert torch.equal((ours * 2.0**120)[~theirs.isnan()], theirs[~theirs.isnan()])
