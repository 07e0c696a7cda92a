"""The kernels' own tests again, compiled for vector units other than this machine's best."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from raydec_kernels.cpu.isa import ISA


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 targets")
@pytest.mark.parametrize(
    ("isa", "name", "features"),
    [("avx2", "haswell", "+avx,+avx2,+fma,+f16c"), ("generic", "x86-64", "+sse2")],  # generic has NEON's 4 lanes
    ids=["avx2", "generic"],
)
def test_another_target(isa, name, features):
    if ISA in (isa, "generic"):
        pytest.skip("this machine's own target, or beyond it")
    check = f"from raydec_kernels.cpu.target import ISA; assert ISA == {isa!r}; import pytest, sys"
    twins = [str(path) for path in Path(__file__).parent.glob("test_*twins.py")]
    command = [
        sys.executable,
        "-c",
        f"{check}; sys.exit(pytest.main(['-q', '-n0', '-k', 'not reference', *{twins!r}]))",
    ]
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
