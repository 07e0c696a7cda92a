"""Adam in the eigenbasis of each matrix's gradients, on the side of its inputs: one-sided SOAP (Vyas et al., 2024).

A target's states lie mostly along a few directions, where plain Adam spends nearly all of a short run.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_BETAS, _EPS, _DECAY = (0.9, 0.97), 1e-10, 0.1
_STEPS_A_BASIS = 32
_WIDEST = 4096  # inputs; a wider matrix's basis would take too long to find


class RotatedAdam(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor], rate: float) -> None:
        super().__init__(parameters, {"lr": rate})

    @staticmethod
    def _turn(state: dict[str, Any], gradient: Tensor) -> Tensor:
        """Keeps the basis up to date, and returns the gradient in it."""
        step = state["steps"]
        if step < 8 or step % 4 == 0:
            state["covariance"] = state.get("covariance", 0.0) * 0.9 + gradient.T @ gradient
        if step in (1, 4, 16) or step % _STEPS_A_BASIS == 0:
            basis = torch.linalg.eigh(state["covariance"]).eigenvectors
            if "basis" in state:
                change = state["basis"].T @ basis
                state["mean"], state["square"] = state["mean"] @ change, state["square"] @ change.square()
            state["basis"] = basis
        return gradient @ state["basis"]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if not (state := self.state[parameter]):
                    state.update(steps=0, mean=torch.zeros_like(parameter), square=torch.zeros_like(parameter))
                step = state["steps"] = state["steps"] + 1
                turned = parameter.dim() == 2 and parameter.shape[1] <= _WIDEST
                gradient = self._turn(state, parameter.grad) if turned else parameter.grad
                state["mean"].lerp_(gradient, 1 - _BETAS[0])
                state["square"].lerp_(gradient.square(), 1 - _BETAS[1])
                update = state["mean"] / state["square"].sqrt().add_(_EPS)
                size = group["lr"] * (1 - _BETAS[1] ** step) ** 0.5 / (1 - _BETAS[0] ** step)
                parameter.mul_(1 - group["lr"] * _DECAY * (parameter.dim() == 2))
                parameter.sub_(update @ state["basis"].T if turned else update, alpha=size)
