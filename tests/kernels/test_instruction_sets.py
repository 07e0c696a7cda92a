"""Runs the CPU kernels' tests on instruction sets older than this machine's, and compiles them for newer ones."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from raydec_kernels.cpu.isa import ISA, has_sdot

# Takes the expected instruction set, and then pytest's arguments.
RUN_PYTEST = """
import sys
import pytest
from raydec_kernels.cpu.isa import ISA

assert ISA == sys.argv[1], ISA
sys.exit(pytest.main(sys.argv[2:]))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
@pytest.mark.parametrize(
    ("isa", "cpu_name", "cpu_features"),
    [("avx2", "haswell", "+avx,+avx2,+fma,+f16c"), ("generic", "x86-64", "+sse2")],  # generic has 4 lanes, like NEON
    ids=["avx2", "generic"],
)
def test_the_kernels_pass_on_an_older_instruction_set(isa, cpu_name, cpu_features):
    if ISA in (isa, "generic"):
        pytest.skip("it is not older than this machine's own instruction set")
    test_files = [str(path) for path in Path(__file__).parent.glob("test_*against_reference.py")]
    assert test_files
    pytest_arguments = ["-q", "-n0", "-m", "", "-k", "not ReferenceKernels", *test_files]
    environment = os.environ | {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": cpu_features}
    command = [sys.executable, "-c", RUN_PYTEST, isa, *pytest_arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


AVX2_FEATURES = "+avx,+avx2,+fma,+f16c"
AVX512_FEATURES = f"{AVX2_FEATURES},+avx512f,+avx512bw,+avx512dq,+avx512vl"
# Takes the name of a matmul kernel, and prints its assembly. Nothing runs, so this machine needn't have the features.
PRINT_ASSEMBLY = """
import sys
from raydec_kernels.cpu import matmul
from raydec_kernels.cpu.jit import compile_entry_point

print(compile_entry_point(getattr(matmul, sys.argv[1])).library.get_asm_str())
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
@pytest.mark.parametrize(
    ("cpu_name", "cpu_features", "kernel", "instruction"),
    [
        ("cascadelake", f"{AVX512_FEATURES},+avx512vnni", "matmul_integer", r"vpdpbusd\s.*zmm"),
        ("alderlake", f"{AVX2_FEATURES},+avxvnni", "matmul_integer", r"vpdpbusd\s.*ymm"),
        ("znver4", f"{AVX512_FEATURES},+avx512bf16", "matmul_float", r"vdpbf16ps\s.*zmm"),
    ],
    ids=["avx512-vnni", "avx-vnni", "avx512-bf16"],
)
def test_the_matmul_compiles_to_each_dot_instruction(tmp_path, cpu_name, cpu_features, kernel, instruction):
    target = {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": cpu_features, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", PRINT_ASSEMBLY, kernel]
    result = subprocess.run(command, env=os.environ | target, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert re.search(instruction, result.stdout)


def test_arms_dot_instruction_is_found_by_the_cpus_name_or_by_its_features():
    assert has_sdot("neoverse-n1", ["+neon"]) and has_sdot("apple-m1", [""]) and has_sdot("generic", ["+dotprod"])
    assert not has_sdot("cortex-a72", ["+neon"])
