"""`raydec selftest`, as a user runs it."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest

from raydec.selftest.findings import run_together


def selftest(tmp_path, *flags, **environment):
    command = [sys.executable, "-m", "raydec", "selftest", "--json", str(tmp_path / "report.json"), *flags]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return {
        finding["name"]: finding["figures"]
        for finding in json.loads((tmp_path / "report.json").read_text())["findings"]
    }


def test_on_the_cpu(tmp_path):
    found = selftest(tmp_path, "--kernels", "cpu", "--tp", "2", "--shape", "qwen3.5")
    assert {"kernel: delta", "collectives: rank 1 of 2", "speed: int4"} <= found.keys()
    assert found["same tokens: qwen3.5"]["accepted"] > 0


@pytest.mark.timeout(1200)
def test_every_kernel_compiles_for_each_architecture(tmp_path):
    found = selftest(tmp_path, "--compile-only", TRITON_CACHE_DIR=str(tmp_path / "cache"))
    assert any((tmp_path / "cache").glob("*/multiply.cubin"))
    for architecture, instruction in (("sm_86", "mma.sync"), ("sm_90", "wgmma.mma_async"), ("sm_100", "tcgen05.mma")):
        for operation in ("matmul", "int4 experts", "fp8 experts", "nvfp4 experts", "mxfp4 experts"):
            assert found[f"{architecture} {operation}"]["tensor cores"] == instruction  # one, whatever the batch
        for operation in ("attention", "mla"):
            assert found[f"{architecture} {operation}"]["tensor cores"] != "none"
    assert {name for name, figures in found.items() if figures["spills"]} <= {"sm_86 attention"}


def test_a_failure_or_a_death_stops_nothing_else():
    checks = [("fails", partial(int, "x")), ("passes", dict), ("dies", partial(os._exit, 1))]
    found = list(run_together([partial(iter, checks), partial(iter, [("beside", dict)])]))
    assert {f.name: f.passed for f in found} == {"fails": False, "passes": True, "dies": False, "beside": True}
