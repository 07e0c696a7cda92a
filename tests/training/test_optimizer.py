import pytest
import torch

from raydec.training.optimizer import OneSidedSoap


@pytest.mark.parametrize("rotation_dtype", [torch.float32, torch.bfloat16])
def test_the_optimizer_fits_inputs_that_vary_mostly_along_a_few_directions_twice_as_well_as_adam(rotation_dtype):
    torch.manual_seed(0)
    directions = torch.linalg.qr(torch.randn(32, 32)).Q
    inputs = (torch.randn(256, 32) * torch.logspace(0, -2, 32)) @ directions
    true_weight = torch.randn(8, 32) * 0.1

    def error_after_training(make_optimizer):
        weight = torch.zeros(8, 32, requires_grad=True)
        optimizer = make_optimizer([weight])
        for _ in range(60):
            (inputs @ (weight - true_weight).T).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return (weight - true_weight).norm()

    soap = error_after_training(lambda weights: OneSidedSoap(weights, 0.01, rotation_dtype))
    assert soap < 0.5 * error_after_training(lambda weights: torch.optim.Adam(weights, 0.01))
