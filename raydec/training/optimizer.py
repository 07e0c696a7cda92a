"""One-sided SOAP (Vyas et al., 2024): Adam in the eigenbasis of each matrix's gradients, on the side of its inputs.

A target's hidden states vary mostly along a few directions, and plain Adam spends nearly all of a short run on those.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_BETA1 = 0.9
_BETA2 = 0.97
_EPS = 1e-10
_WEIGHT_DECAY = 0.1  # on matrices only
_MAX_ROTATED_INPUTS = 4096  # a wider matrix gets plain Adam, since its eigenbasis would take too long to find

# The gradients' covariance is updated at every step at first, and then at intervals.
_COVARIANCE_WARM_UP_STEPS = 8
_COVARIANCE_EVERY_STEPS = 8
_COVARIANCE_DECAY = 0.9
# The eigenbasis is recomputed at these early steps, and then at intervals.
_EARLY_BASIS_STEPS = (1, 8)
_BASIS_EVERY_STEPS = 40


class OneSidedSoap(torch.optim.Optimizer):
    """The optimizer. The keys of its state are stored in training checkpoints, so they must not change.

    "mean" and "square" are Adam's first and second moments, expressed in the eigenvectors that "basis" holds.
    The rotations into and out of that basis are most of a step's arithmetic, and are done in `rotation_dtype`.
    """

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, rotation_dtype: torch.dtype) -> None:
        super().__init__(parameters, {"lr": learning_rate})
        self._rotation_dtype = rotation_dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                self._update(parameter, group["lr"])

    def _update(self, parameter: Tensor, learning_rate: float) -> None:
        state = self.state[parameter]
        if not state:
            state.update(steps=0, mean=torch.zeros_like(parameter), square=torch.zeros_like(parameter))
        state["steps"] += 1
        is_matrix = parameter.dim() == 2
        is_rotated = is_matrix and parameter.shape[1] <= _MAX_ROTATED_INPUTS

        gradient = parameter.grad
        assert gradient is not None
        if is_rotated:
            _update_basis(state, gradient)
            basis = state["basis"].to(self._rotation_dtype)
            gradient = (gradient.to(basis) @ basis).to(parameter)
        state["mean"].lerp_(gradient, 1 - _BETA1)
        state["square"].mul_(_BETA2).addcmul_(gradient, gradient, value=1 - _BETA2)
        update = state["mean"] / state["square"].sqrt().add_(_EPS)
        if is_rotated:
            update = update.to(basis) @ basis.T

        if is_matrix:
            parameter.mul_(1 - learning_rate * _WEIGHT_DECAY)
        step = state["steps"]
        bias_corrected_rate = learning_rate * (1 - _BETA2**step) ** 0.5 / (1 - _BETA1**step)
        parameter.sub_(update, alpha=bias_corrected_rate)


def _update_basis(state: dict[str, Any], gradient: Tensor) -> None:
    """Updates the covariance and the eigenbasis when they are due, and carries the moments over to a new basis."""
    step = state["steps"]
    if step < _COVARIANCE_WARM_UP_STEPS or step % _COVARIANCE_EVERY_STEPS == 0:
        state["covariance"] = state.get("covariance", 0.0) * _COVARIANCE_DECAY + gradient.T @ gradient
    if step in _EARLY_BASIS_STEPS or step % _BASIS_EVERY_STEPS == 0:
        basis = torch.linalg.eigh(state["covariance"]).eigenvectors
        if "basis" in state:
            old_to_new = state["basis"].T @ basis
            state["mean"] = state["mean"] @ old_to_new
            state["square"] = state["square"] @ old_to_new.square()
        state["basis"] = basis
