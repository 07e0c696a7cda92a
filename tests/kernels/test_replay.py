"""Checks that a recorded function gives what it would give eagerly, on inputs that change between replays."""

import pytest
import torch

from raydec_kernels.cpu import replay, threads
from raydec_kernels.cpu.jit import ENTRY_POINTS, argument_types
from raydec_kernels.cpu.kernels import CpuKernels
from tests.kernels.comparison import CPU, pack_one, random_weights


def test_kernels_and_the_torch_operations_between_them_are_replayed_in_order():
    weight = pack_one(CPU, random_weights(24, 24))
    norm_weight = torch.randn(12)
    x = torch.zeros(3, 24)

    def forward():
        counter = x.new_zeros(1)
        y = CPU.matmul(x, weight)
        before = y.clone()
        CPU.add_rms_norm(y[:, 12:], y[:, :12], 0.5, norm_weight, 1e-3)  # changes a strided view in place
        counter += 1
        y[0] = 2 * y[1]
        for _ in range(5):  # these outputs reuse each other's memory
            y = CPU.matmul(y, weight)
        return torch.cat([before, y], dim=1) + counter

    replayed = CPU.capture(forward)
    for _ in range(3):
        x.normal_()
        CPU.matmul(torch.randn(500, 24), weight)  # replaces the scratch memory
        assert torch.equal(replayed(), forward())


def test_recording_runs_no_kernel_and_reuses_memory():
    weight = pack_one(CPU, random_weights(24, 24))
    residual = torch.ones(1, 24)
    norm_weight = torch.ones(24)
    addresses = set()

    def forward():
        for _ in range(50):
            normed = CPU.add_rms_norm(residual, norm_weight[None], 1.0, norm_weight, 0.0)
            addresses.add(CPU.matmul(torch.cat([normed, normed]), weight).neg().data_ptr())

    replayed = CPU.capture(forward)
    assert residual.eq(1).all() and len(addresses) <= 3
    replayed()
    assert residual.eq(51).all()


def test_a_kernels_exception_is_raised_by_the_replay():
    table = pack_one(CPU, random_weights(8, 8))
    tokens = torch.tensor([8])
    replayed = CPU.capture(lambda: CPU.embed(tokens, table, 1.0))
    with pytest.raises(IndexError, match="outside the vocabulary"):
        replayed()
    tokens[0] = 7
    assert torch.equal(replayed(), CPU.embed(tokens, table, 1.0))


def test_a_function_that_reads_values_cannot_be_recorded_and_eager_calls_still_work():
    weight = pack_one(CPU, torch.eye(8))
    x = torch.ones(1, 8)
    with pytest.raises(RuntimeError, match="can't call tolist"):
        CPU.capture(lambda: CPU.matmul(x, weight).tolist())
    assert torch.equal(CPU.matmul(x, weight), x)


def test_every_kernels_arguments_fit_a_recorded_call():
    for entry_point in ENTRY_POINTS:
        kinds = argument_types(entry_point)
        assert kinds.count(int) <= replay._MAX_INTEGERS and kinds.count(float) <= replay._MAX_DOUBLES
        assert set(kinds) <= {int, float}


def test_a_parked_pool_goes_back_to_work_at_the_next_kernel():
    kernels = CpuKernels(2)
    weight = pack_one(kernels, random_weights(512, 256))
    x = torch.randn(4, 256)
    expected = kernels.matmul(x, weight)
    for _ in range(100):
        kernels.park()
        assert kernels.matmul(x, weight).equal(expected)
        assert not kernels._pool._state[threads._IS_PARKED]
