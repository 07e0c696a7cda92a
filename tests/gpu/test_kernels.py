"""The Triton kernels against their twins: in Triton's interpreter, unless there is a GPU."""

import pytest
import torch

from raydec_kernels import WeightMatrix, load_kernels
from raydec_kernels.checks import CASES, KernelMismatch, check, random_matrix
from raydec_kernels.gpu.tiles import NARROW, TileTable, tuning_file


@pytest.mark.parametrize("case", CASES)
def test_against_its_twin_and_from_batch_to_batch(case):
    check(load_kernels("gpu", 1), case)


@pytest.mark.parametrize("case", ["matmul", "int4", "nvfp4", "mxfp4", "fp8", "attention", "mla over fp8"])
def test_in_float16(case):
    kernels = load_kernels("gpu", 1)
    kernels.dtype = torch.float16
    assert check(kernels, case) > 1e-5


@pytest.mark.parametrize(
    ("fault", "words"),
    [(lambda x, y: y * 1.1, "are off by"), (lambda x, y: y + 1e-6 * len(x) / 19, "round differently")],
)
def test_a_faulty_kernel_is_caught(fault, words):
    kernels = load_kernels("cpu", 1)
    right = kernels.matmul
    kernels.matmul = lambda x, weight: fault(x, right(x, weight))
    with pytest.raises(KernelMismatch, match=f"{words} .* in: matmul"):
        check(kernels, "matmul")


def test_tuned_tiles_are_kept_and_a_spoilt_table_is_named(tmp_path, monkeypatch):
    from raydec.selftest.tuning import tune

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    kernels = load_kernels("gpu", 1)
    weight, x = kernels.pack([WeightMatrix(random_matrix("matmul", 9, 9))]), torch.randn(1, 9, device=kernels.device)
    best = tune(kernels, weight, NARROW, lambda: kernels.matmul(x, weight))
    saved = TileTable(kernels.tiles.architecture, tuning_file())
    assert list(saved.tuned.values()) == [saved.tile(weight, NARROW)] == [tuple(best.values())[:4]]
    tuning_file().write_text(tuning_file().read_text()[:-3])
    with pytest.raises(ValueError, match="is not a table of tiles"):
        TileTable(100, tuning_file())
